"""What the tiny checkpoints are made of."""

import json
import re

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from tpu_mm.layers.linear import param_sources
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.loader.weights import Weights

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
BYTE_MERGES = [*MERGES, ("Ġ", "<"), ("Ġ", "Y")]  # these join a prompt's text to the words before a video
LLAVA_NAMES = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.": "",
}
TOWER_NAMES = {r"^model\.vision_tower": "vision_tower.vision_model"} | LLAVA_NAMES
SIGLIP = VISION | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8, "vision_use_head": False}
SIGLIP["num_hidden_layers"] = 1


def template(start, image, end, video=None):
    other = "{% elif part['type'] == 'video' %}" + video if video else ""
    return (
        "{% for m in messages %}" + start + "{{ m['role'] }}: {% for part in m['content'] %}"
        "{% if part['type'] == 'image' %}" + image + other + "{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}" + end + " {% endfor %}{% if add_generation_prompt %}" + start + "assistant:{% endif %}"
    )


def byte_tokenizer(*special, **named):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in BYTE_MERGES), "<|endoftext|>"]
    tokenizer = hf.GPT2Tokenizer(
        vocab={token: i for i, token in enumerate(tokens)}, merges=BYTE_MERGES, extra_special_tokens=named or None
    )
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
            is_gain = ("norm" in name or "ln_" in name) and name.endswith("weight")
            value = torch.randn_like(weight) * 0.2 + (1 if is_gain else 0)
        else:
            num_inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
            value = torch.randn_like(weight) * 1.3 / num_inputs**0.5
        weights[name] = value.detach()
    return renamed(weights, renames)


def renamed(weights, renames):
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    return weights


def save(folder, model_class, config, processor, renames=None, dtype=torch.float32):
    config.architectures = [model_class.__name__]
    config.save_pretrained(folder)
    processor.save_pretrained(folder)
    weights = {name: value.to(dtype) for name, value in random_weights(model_class, config, renames or {}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def publish(folder, model_class, published, processor, renames=None, **unsaid):
    """With config.json as the hub has it, not as transformers would write it today. `unsaid` shapes the weights."""
    published = published | {"architectures": [model_class.__name__]}
    config = model_class.config_class.from_dict(json.loads(json.dumps(published | unsaid)))
    save(folder, model_class, config, processor, renames=renames)
    (folder / "config.json").write_text(json.dumps(published))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def weights_of(folder, dtype="float32"):
    return weights_in(Checkpoint(str(folder)), dtype)


def weights_in(checkpoint, dtype="float32"):
    model = checkpoint.family(checkpoint.config)
    weights = Weights(model, checkpoint.weight_files())
    return {name: weights.read(name, source, dtype) for name, source in param_sources(model).items()}
