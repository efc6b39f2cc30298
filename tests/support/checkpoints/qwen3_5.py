"""Tiny Qwen3.5 models."""

import torch
import transformers as hf

from tests.support.checkpoints.experts import EXPERTS, separate_experts
from tests.support.checkpoints.native import TOWER, area, qwen_parts
from tests.support.checkpoints.parts import byte_tokenizer, edit_tensors, publish, text_config
from tests.support.checkpoints.text import STRING_TEMPLATE

LINEAR, FULL = "linear_attention", "full_attention"
ROPE = {"rope_type": "default", "rope_theta": 1e2, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_interleaved": True, "mrope_section": [4, 2, 2]}
# On 4 devices these 3 key heads are padded.
DENSE = {
    "model_type": "qwen3_5_text",
    "head_dim": 64,
    "rope_parameters": ROPE,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,  # with far fewer, outputs nearly cancel, and their norm magnifies bfloat16's rounding
    "linear_value_head_dim": 24,
}
# And these 2 are copied, and their value heads are dealt out unevenly.
MOE = DENSE | {"model_type": "qwen3_5_moe_text", "linear_num_key_heads": 2}
MOE |= EXPERTS | {"shared_expert_intermediate_size": 30}


def layers(*layer_types):
    return {"layer_types": list(layer_types), "num_hidden_layers": len(layer_types)}


def as_trained(tensors):
    """With the usual random values every head would forget within a few tokens, and a lost state would not show."""
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.logspace(-2.5, 0.5, len(tensor)).log())
        elif name.endswith("norm.weight") and "visual" not in name and "linear_attn" not in name:
            tensor -= 1  # these store the gain minus one
    tensors["mtp.fc.weight"] = torch.ones(96, 192)
    tensors["mtp.layers.0.self_attn.q_proj.weight"] = torch.ones(8, 96)


def multimodal(folder, model_class, fields, tied):
    images = hf.Qwen2VLImageProcessor(size=area(64 * 64, 32 * 32 * 60), patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(size=area(64 * 64, 32 * 32 * 120))
    processor, text, ids = qwen_parts(hf.Qwen3VLProcessor, images, videos)
    model_type = model_class.config_class.model_type
    vision = TOWER | {"model_type": model_type, "depth": 1, "num_position_embeddings": 36}
    vision["deepstack_visual_indexes"] = []
    published = ids | {"model_type": model_type, "text_config": text | fields, "vision_config": vision}
    publish(folder, model_class, published | {"tie_word_embeddings": tied}, processor)
    edit_tensors(folder, as_trained)


def text_only(folder, model_class, fields):
    """Under the names that it has within the whole model, as where it was cut out of one."""
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
    tokenizer.chat_template = STRING_TEMPLATE
    publish(folder, model_class, text_config(tokenizer) | fields, tokenizer, {r"^model\.": "model.language_model."})
    edit_tensors(folder, as_trained)


def qwen3_5(folder):
    multimodal(folder, hf.Qwen3_5ForConditionalGeneration, DENSE | layers(LINEAR, FULL, LINEAR), tied=True)


def qwen3_5_text(folder):
    """With the options that no published model sets."""
    unusual = {"attention_bias": True, "linear_conv_kernel_dim": 3, "linear_num_value_heads": 3}
    text_only(folder, hf.Qwen3_5ForCausalLM, DENSE | layers(LINEAR, FULL) | unusual)


def qwen3_5_moe(folder):
    multimodal(folder, hf.Qwen3_5MoeForConditionalGeneration, MOE | layers(LINEAR, FULL), tied=False)


def qwen3_5_moe_text(folder):
    text_only(folder, hf.Qwen3_5MoeForCausalLM, MOE | layers(FULL, LINEAR))
    edit_tensors(folder, separate_experts)


BUILDERS = {"Qwen35": qwen3_5, "Qwen35Text": qwen3_5_text, "Qwen35Moe": qwen3_5_moe, "Qwen35MoeText": qwen3_5_moe_text}
MODALITIES = {"Qwen35": ("image", "video"), "Qwen35Text": (), "Qwen35Moe": ("image", "video"), "Qwen35MoeText": ()}
