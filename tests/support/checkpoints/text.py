"""Tiny text models."""

from functools import partial

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.parts import byte_tokenizer, save, text_config

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Short enough that a chat passes several multiples of the trained length, where the queries grow.
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
GEMMA3 = WINDOWED | {"head_dim": 24, "query_pre_attn_scalar": 10}
GEMMA3["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
GEMMA2 = WINDOWED | {"head_dim": 24, "query_pre_attn_scalar": 10, "attn_logit_softcapping": 2.0}
OPT = {"ffn_dim": 128, "word_embed_proj_dim": 96}
UNGROUPED = ("OPT", "Persimmon", "GPT2")
FIELDS = {
    "Llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "Mistral": {"sliding_window": 20},
    "Ministral3": {"head_dim": 24, "rope_parameters": MINISTRAL_ROPE},
    "Qwen2": WINDOWED | {"use_sliding_window": True},
    "Qwen3": {"head_dim": 24},
    "Gemma": {"head_dim": 24, "hidden_act": "gelu"},
    "Gemma2": GEMMA2 | {"final_logit_softcapping": 3.0},
    "Gemma3Text": GEMMA3,
    "OPT": OPT,
    "Persimmon": {},
    "GPT2": {},
}
STRING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] + ': ' + m['content'] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
STRING_OR_PARTS_TEMPLATE = (  # as Gemma 3's is on the hub
    "{% for m in messages %}<|im_start|>{{ m['role'] }}: {% if m['content'] is string %}{{ m['content'] }}"
    "{% else %}{% for part in m['content'] %}{{ part['text'] }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
LM_ARCHITECTURES = {"Gemma3Text": "Gemma3ForCausalLM", "GPT2": "GPT2LMHeadModel"}


def text_model(stem, folder, classifier=False, renames=None, **more):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
    tokenizer.chat_template = STRING_OR_PARTS_TEMPLATE if stem in ("Gemma3Text", "Ministral3") else STRING_TEMPLATE
    fields = text_config(tokenizer, **FIELDS[stem] | more)
    if stem in UNGROUPED:
        del fields["num_key_value_heads"]
    name = f"{stem}ForSequenceClassification" if classifier else LM_ARCHITECTURES.get(stem, f"{stem}ForCausalLM")
    save(folder, getattr(hf, name), getattr(hf, f"{stem}Config")(**fields), tokenizer, renames)


llama = partial(text_model, "Llama")


def opt(folder):
    """As opt-125m lies on the hub: in PyTorch's own format, with the tied head stored too."""
    text_model("OPT", folder)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    torch.save(weights | {"lm_head.weight": weights["model.decoder.embed_tokens.weight"]}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def opt_350m(folder):
    """With its norms after each part, a narrow table, and no `model.` in its names."""
    text_model("OPT", folder, renames={r"^model\.": ""}, do_layer_norm_before=False, word_embed_proj_dim=40)


def gpt2(folder):
    """As on the hub: no `transformer.` in its names, and its causal masks among the weights."""
    text_model("GPT2", folder, renames={r"^transformer\.": ""})
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "model.safetensors", {"format": "pt"})
