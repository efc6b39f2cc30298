"""Tiny Gemma 4 models. The smallest budget that its processor takes is 70 tokens for an image or a frame."""

import json
from functools import partial

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.checkpoints.bidirectional import gemma_tokenizer
from tests.support.checkpoints.parts import random_weights, text_config

TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
TOKENS |= {"sot_token": "<|turn>", "eot_token": "<turn|>"}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<|{{ part['type'] }}|>{% endif %}"
    "{% endfor %}{% endif %}<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
SLIDING = "sliding_attention"
FULL = "full_attention"
TEXT = {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 20,  # less than an image
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 4,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e2},
        FULL: {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    },
}
# Two sliding layers have a cache, so that it matters which of them the shared one reads.
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 50,
    "hidden_size_per_layer_input": 6,
}
LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
# What an image's tokens see in the last layer reaches no logit, so another full layer comes before it.
TWO_FULL = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL]}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
VISION = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 1, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 210}
AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 40}
AUDIO |= {"subsampling_conv_channels": [16, 6], "attention_logit_cap": 2.0, "gradient_clipping": 2.5}


def tokenizer_of():
    tokenizer = gemma_tokenizer(**TOKENS)
    tokenizer.add_bos_token = False  # the template writes it
    return tokenizer


def text_fields(tokenizer, fields):
    text = text_config(tokenizer, **TEXT | fields)
    return text | {"vocab_size_per_layer_input": text["vocab_size"]}


def write_weights(folder, model_class, published):
    """With the stored buffers, and with the keys' and values' weights of the layers that have no use for them."""
    published = published | {"architectures": [model_class.__name__]}
    config = model_class.config_class.from_dict(json.loads(json.dumps(published)))
    weights = random_weights(model_class, config, {})
    for name, buffer in model_class(config).state_dict().items():
        noise = torch.rand(buffer.shape)
        if name.endswith(("_min", "_max")):  # they clip about a tenth of the values
            weights[name] = (1.5 + noise) * (-1 if name.endswith("_min") else 1)
        elif name.endswith(("layer_scalar", "std_scale", "router.scale", "per_expert_scale")):
            weights[name] = 0.5 + noise
        elif name.endswith(("std_bias", "position_embedding_table")):
            weights[name] = torch.randn(buffer.shape) * 0.5
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # the scores have no other scale
            weights[name] = weights[name] * 0.6
        elif ".experts." in name:
            weights[name] = torch.randn(buffer.shape) / buffer.shape[-1] ** 0.5
    if config.get_text_config().num_kv_shared_layers:
        for name in ("k_proj", "v_proj", "k_norm"):
            weights[f"model.language_model.layers.4.self_attn.{name}.weight"] = torch.zeros(1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(published))


def gemma4(folder, text, vision, audio=None):
    tokenizer = tokenizer_of()
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(feature_size=16),
        hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer,
        hf.Gemma4VideoProcessor(patch_size=4, num_frames=4),
        TEMPLATE,
    )
    processor.save_pretrained(folder)
    processor.feature_extractor.save_pretrained(folder)  # transformers' conversion script saves it apart too
    published = {
        "model_type": "gemma4",
        **{f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in ("image", "video", "audio")},
        "text_config": text_fields(tokenizer, text),
        "vision_config": VISION | vision,
        "audio_config": audio,
    }
    write_weights(folder, hf.Gemma4ForConditionalGeneration, published)


def gemma4_text(folder):
    """Its config states the full layers' heads as save_pretrained does."""
    tokenizer = tokenizer_of()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    fields = text_fields(tokenizer, LARGE | {"hidden_size_per_layer_input": 6, "attention_bias": True})
    full = {"head_dim": fields.pop("global_head_dim"), "num_key_value_heads": fields.pop("num_global_key_value_heads")}
    write_weights(folder, hf.Gemma4ForCausalLM, fields | {"per_layer_config": {"1": full}})


BUILDERS = {
    "Gemma4E": partial(gemma4, text=SHARING, vision={"use_clipped_linears": True}, audio=AUDIO),
    "Gemma4Moe": partial(gemma4, text=LARGE | TWO_FULL | EXPERTS, vision={"standardize": True}),
    "Gemma4Text": gemma4_text,
}
SIBLINGS = {"Gemma4Moe-31B": partial(gemma4, text=LARGE, vision={"standardize": True})}
MODALITIES = {"Gemma4E": ("image", "video", "audio"), "Gemma4Moe": ("image", "video"), "Gemma4Text": ()}
BIDIRECTIONAL = ("Gemma4Moe",)
LONG_CONTEXT = {"max_model_len": 640, "max_num_batched_tokens": 640}
ENGINE_OPTIONS = dict.fromkeys(["Gemma4E", "Gemma4Moe", *SIBLINGS], LONG_CONTEXT)
