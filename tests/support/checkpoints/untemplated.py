"""Tiny models with no chat template, whose processors word the prompt."""

import tokenizers
import transformers as hf

from tests.support.checkpoints.parts import (
    LLAVA_NAMES,
    VISION,
    byte_tokenizer,
    publish,
    sentencepiece_tokenizer,
    text_config,
)
from tests.support.checkpoints.text import OPT


def blip2(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_bos_token = True
    processor = hf.Blip2Processor(hf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer, 11)
    text = text_config(tokenizer, model_type="opt", **OPT)
    del text["num_key_value_heads"]
    published = {
        "model_type": "blip-2",
        "num_query_tokens": 11,
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "qformer_config": VISION | {"hidden_size": 24, "num_attention_heads": 3},
        "text_config": text,
        "vision_config": VISION | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1},
    }
    publish(folder, hf.Blip2ForConditionalGeneration, published, processor)


def fuyu(folder):
    """As on the hub, the image's tokens are ordinary pieces of a unigram model."""
    pieces = ["<unk>", "<s>", "|ENDOFTEXT|", "|SPEAKER|", "|NEWLINE|", "▁", *map(chr, range(33, 127))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    core.post_processor = tokenizers.processors.TemplateProcessing("|ENDOFTEXT| $A", None, [("|ENDOFTEXT|", 2)])
    steps = tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()
    core.decoder = tokenizers.decoders.Sequence([*steps, tokenizers.decoders.Strip(" ", 1)])
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, bos_token="|ENDOFTEXT|", eos_token="|ENDOFTEXT|")
    images = hf.FuyuImageProcessor(size={"height": 60, "width": 90}, patch_size={"height": 10, "width": 10})
    text = text_config(tokenizer, model_type="persimmon", rope_theta=25000.0)
    del text["num_key_value_heads"]
    published = {"model_type": "fuyu", "patch_size": 10, "image_token_id": 3, "text_config": text}
    publish(folder, hf.FuyuForCausalLM, published, hf.FuyuProcessor(images, tokenizer), LLAVA_NAMES)


def chameleon(folder, **more):
    """The codes' tokens are in no order."""
    codes = ["IMGIMG" + "".join("ABCDEFGHIJ"[int(digit)] for digit in str(n * 7 % 40)) + "Z" for n in range(40)]
    tokenizer = sentencepiece_tokenizer("<image>", "<racm3:break>", "<eoss>", *codes)
    tokenizer.add_special_tokens({"sep_token": "<reserved08706>"})
    images = hf.ChameleonImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    vq = {"resolution": 8, "base_channels": 32, "channel_multiplier": [1, 2], "num_res_blocks": 1}
    vq |= {"num_embeddings": 40, "embed_dim": 8, "latent_channels": 12, "attn_resolutions": [8]}
    published = text_config(
        tokenizer, model_type="chameleon", vocabulary_map=tokenizer.get_vocab(), vq_config=vq, **more
    )
    publish(folder, hf.ChameleonForConditionalGeneration, published, hf.ChameleonProcessor(images, tokenizer, 16))
