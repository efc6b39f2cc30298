"""Tiny models whose prompts attend in both directions, in part."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints.parts import (
    SIGLIP,
    TEXT,
    TOWER_NAMES,
    VISION,
    byte_tokenizer,
    publish,
    random_weights,
    renamed,
    template,
    text_config,
)
from tests.support.checkpoints.text import GEMMA2, GEMMA3

MOLMO_TOKENS = [f"<im_{name}>" for name in ("start", "end", "patch", "col", "low")]
MOLMO_TOKENS += ["<low_res_im_start>", "<frame_start>", "<frame_end>", "<|image|>", "<|video|>"]
MOLMO_NAMES = {
    r"language_model\.layers": "transformer.blocks",
    r"language_model\.norm": "transformer.ln_f",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ff_norm",
    r"(blocks.*)o_proj": r"\1attn_out",
    r"mlp\.down_proj": "mlp.ff_out",
    r"vision_tower\.layers": "vision_tower.transformer.resblocks",
    r"vision_tower": "vision_backbone.image_vit",
    r"multi_modal_projector": "vision_backbone",
    r"(resblocks.*)self_attn": r"\1attention",
    r"(backbone.*)\.([qkvo])_proj": r"\1.w\2",
    r"mlp\.fc": "feed_forward.w",
    r"layer_norm1": "attention_norm",
    r"layer_norm2": "ffn_norm",
    **{rf"projector\.{name}_proj": f"projector.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}


def gemma_tokenizer(**tokens):
    """As in Gemma's, a run of newlines is one added token."""
    vocab = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    newlines = ["\n" * count for count in range(1, 6)]
    vocab += [*map(chr, range(33, 127)), *newlines]
    numbers = {token: number for number, token in enumerate(vocab)}
    tokenizer = hf.GemmaTokenizer(numbers, [], add_bos_token=True, extra_special_tokens=tokens or None)
    tokenizer.add_tokens(newlines)
    return tokenizer


def paligemma(folder, **text):
    images = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = hf.PaliGemmaProcessor(images, gemma_tokenizer())
    published = {
        "model_type": "paligemma",
        "image_token_index": processor.image_token_id,
        "projection_dim": 96,
        "text_config": text_config(processor.tokenizer, **{"model_type": "gemma", "head_dim": 24} | text),
        "vision_config": SIGLIP,
    }
    publish(folder, hf.PaliGemmaForConditionalGeneration, published, processor, TOWER_NAMES)


def paligemma2(folder):
    paligemma(folder, model_type="gemma2", **GEMMA2 | {"sliding_window": 90})


def gemma3(folder):
    """An image has more tokens than the window."""
    tokenizer = gemma_tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft>")
    chat = "{{ bos_token }}" + template("\n", "<start_of_image>", "\n")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 48, "width": 48}), tokenizer, chat, 9)
    published = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    published |= {
        "model_type": "gemma3",
        "mm_tokens_per_image": 9,
        "text_config": text_config(tokenizer, model_type="gemma3_text", **GEMMA3 | {"sliding_window": 6}),
        "vision_config": SIGLIP | {"image_size": 48},
    }
    publish(folder, hf.Gemma3ForConditionalGeneration, published, processor, TOWER_NAMES)


def molmo2(folder, **text):
    """With the hub's config and fused tensors. Crops overlap by one patch, so a pooled square may span four."""
    tokenizer = byte_tokenizer(*MOLMO_TOKENS)
    size = {"size": {"height": 40, "width": 40}, "patch_size": 8}
    images = hf.Molmo2ImageProcessor(max_crops=4, overlap_margins=[1, 1], **size)
    chat = template("", "<|image|>", "", "<|video|>")
    videos = hf.Molmo2VideoProcessor(do_rescale=True, do_normalize=True, **size)
    processor = hf.Molmo2Processor(images, videos, tokenizer, chat, use_frame_special_tokens=False)
    vocab = len(tokenizer) - len(MOLMO_TOKENS)
    heads = {"head_dim": 16, "num_key_value_heads": 2}
    vision = VISION | heads | {"model_type": "molmo2", "image_default_input_size": [40, 40], "image_patch_size": 8}
    adapter = VISION | heads | {"model_type": "molmo2", "text_hidden_size": 96, "vit_layers": [-1, -3]}
    own = {"model_type": "molmo2_text", "vocab_size": vocab, "additional_vocab_size": 12, "head_dim": 24}
    published = {
        "architectures": ["Molmo2ForConditionalGeneration"],
        "auto_map": {"AutoConfig": "configuration_molmo2.Molmo2Config"},
        "model_type": "molmo2",
        "image_patch_id": tokenizer.convert_tokens_to_ids("<im_patch>"),
        "vit_config": vision,
        "adapter_config": adapter,
        "text_config": TEXT | own | text,  # which names no EOS
    }
    config = hf.Molmo2Config.from_dict(json.loads(json.dumps(published)))
    weights = renamed(random_weights(hf.Molmo2ForConditionalGeneration, config, {}), MOLMO_NAMES)
    table = weights.pop("model.language_model.embed_tokens.weight")
    weights |= {"model.transformer.wte.embedding": table[:vocab], "model.transformer.wte.new_embedding": table[vocab:]}
    for layer in (f"model.transformer.blocks.{number}." for number in range(2)):
        for part, fused, names in ("self_attn", "att", "qkv"), ("mlp", "ff", ("up", "gate")):
            matrices = [weights.pop(f"{layer}{part}.{name}_proj.weight") for name in names]
            weights[f"{layer}{part}.{fused}_proj.weight"] = torch.cat(matrices)
    processor.save_pretrained(folder)
    save_file(
        {name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(published))


def molmo2_o(folder):
    """On OLMo: norms over all the heads and after each part, and scaled rope in some layers."""
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
    molmo2(folder, qk_norm_type="olmo", norm_after=True, rope_scaling=rope, rope_scaling_layers=[1])
