"""Tiny random checkpoints with their processors, stored under the tensor names that the hub's have."""

import json
import re

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import pre_tokenizers

# 3 KV heads, as in the Smol models: the TPU's layout pads them.
TEXT = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
MERGES = [("t", "h"), ("th", "e"), ("i", "s"), ("a", "t"), ("i", "n"), ("r", "e")]


def template(start, image, end):
    return (
        "{% for m in messages %}" + start + "{{ m['role'] }}: {% for part in m['content'] %}"
        "{% if part['type'] == 'image' %}" + image + "{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}" + end + " {% endfor %}{% if add_generation_prompt %}" + start + "assistant:{% endif %}"
    )


def byte_tokenizer(*special):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES), "<|endoftext|>"]
    tokenizer = hf.GPT2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=MERGES)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def sentencepiece_tokenizer(*special):
    """Llama's kind: BOS, a marker for the space, and a token for each byte of an unknown character."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    tokens += [a + b for a, b in MERGES] + ["▁the"]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = hf.LlamaTokenizer(vocab=vocab, merges=[*MERGES, ("▁", "the")], add_bos_token=True)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def text_config(tokenizer, **more):
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return TEXT | ends | {"vocab_size": len(tokenizer) + 3} | more


def random_weights(model_class, config, renames):
    """Large enough that a wrong mask, position or merge moves the logprobs by 0.1 or more."""
    torch.manual_seed(0)
    weights = {}
    for name, weight in model_class(config).named_parameters():
        if weight.ndim == 1:
            value = torch.randn_like(weight) * 0.2 + ("norm" in name or "ln_q" in name) * name.endswith("weight")
        else:
            value = torch.randn_like(weight) * 1.3 / weight[0].numel() ** 0.5
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = value.detach()
    return weights


def save(folder, model_class, config, processor, renames=None, dtype=torch.float32):
    config.architectures = [model_class.__name__]
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    weights = {name: value.to(dtype) for name, value in random_weights(model_class, config, renames or {}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def llama(folder):
    """With a tied head and Llama 3's rope scaling."""
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m['role'] + ': ' + m['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = hf.LlamaConfig(**text_config(tokenizer, tie_word_embeddings=True, rope_parameters=rope))
    save(folder, hf.LlamaForCausalLM, config, tokenizer)


def idefics3(folder):
    """In bfloat16, with 38 patches a side: a size at which transformers' positions round down."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer("<|im_start|>", "<global-img>", *grid)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 152}, max_image_size={"longest_edge": 76})
    chat = template("<|im_start|>", "<image>", "<end_of_utterance>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=chat)
    config = hf.Idefics3Config(
        text_config=text_config(tokenizer, model_type="llama", pad_token_id=0),
        vision_config=VISION | {"image_size": 76, "patch_size": 2},
        scale_factor=19,
        image_token_id=processor.image_token_id,
    )
    save(folder, hf.Idefics3ForConditionalGeneration, config, processor, dtype=torch.bfloat16)


def llava(folder):
    """As llava-1.5-7b-hf lies on the hub: sharded float16, with a config that omits defaults."""
    tokenizer = sentencepiece_tokenizer("<image>")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 70}, crop_size={"height": 70, "width": 70})
    chat = template("", "<image>\n", "")
    processor = hf.LlavaProcessor(images, tokenizer, 14, "default", chat, num_additional_image_tokens=1)
    published = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "torch_dtype": "float16",
        "image_token_index": processor.image_token_id,
        "text_config": TEXT | {"model_type": "llama", "vocab_size": len(tokenizer) + 3},
        "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 70, "patch_size": 14},
    }
    renames = {
        r"^model\.language_model": "language_model.model",
        r"^lm_head": "language_model.lm_head",
        r"^model\.vision_tower": "vision_tower.vision_model",
        r"^model\.multi": "multi",
    }
    config = hf.LlavaConfig.from_dict(json.loads(json.dumps(published)))
    weights = save(folder, hf.LlavaForConditionalGeneration, config, processor, renames, torch.float16)
    (folder / "config.json").write_text(json.dumps(published))
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in weights if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def qwen2_vl(folder):
    """With the hub's flat config, and its pixel bounds in the older spelling."""
    special = "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
    tokenizer = byte_tokenizer(*special)
    images = hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 72)
    chat = template("<|im_start|>", "<|vision_start|><|image_pad|><|vision_end|>", "<|im_end|>")
    processor = hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=chat)
    names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
    published = text_config(tokenizer) | dict(zip(names, tokenizer.convert_tokens_to_ids(list(special[2:]))))
    published |= {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "rope_theta": 1e4,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": {"depth": 2, "embed_dim": 32, "num_heads": 2, "in_chans": 3, "hidden_size": 96},
    }
    renames = {r"^model\.visual": "visual", r"^model\.language_model": "model"}
    config = hf.Qwen2VLConfig.from_dict(json.loads(json.dumps(published)))
    save(folder, hf.Qwen2VLForConditionalGeneration, config, processor, renames)
    (folder / "config.json").write_text(json.dumps(published))


BUILDERS = {"Llama": llama, "Idefics3": idefics3, "Llava": llava, "Qwen2VL": qwen2_vl}
