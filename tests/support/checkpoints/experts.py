"""Tiny Qwen3 mixtures of experts, and the layouts that checkpoints store experts in."""

from functools import partial

import transformers as hf

from tests.support.checkpoints.native import TOWER, area, qwen_parts
from tests.support.checkpoints.parts import byte_tokenizer, edit_tensors, publish, text_config
from tests.support.checkpoints.text import STRING_TEMPLATE

# Four devices do not divide the experts, nor three their width. transformers needs a width that four divides.
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
STACKS = (".experts.gate_up_proj", ".experts.down_proj")


def separate_experts(tensors):
    """For `edit_tensors`: one tensor for each expert's matrix."""
    for name in [name for name in tensors if name.endswith(STACKS)]:
        module, _, stack = name.rpartition(".")
        projections = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, fused in enumerate(tensors.pop(name)):
            for projection, matrix in zip(projections, fused.chunk(len(projections))):
                tensors[f"{module}.{expert}.{projection}.weight"] = matrix.clone()


def transpose_experts(tensors):
    """For `edit_tensors`: stacks of [in, out]."""
    for name in tensors:
        if name.endswith(STACKS):
            tensors[name] = tensors[name].transpose(1, 2).contiguous()


def qwen3_moe(folder, layout=separate_experts, **fields):
    tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>")
    tokenizer.chat_template = STRING_TEMPLATE
    published = text_config(tokenizer, model_type="qwen3_moe", head_dim=24, norm_topk_prob=True) | EXPERTS | fields
    publish(folder, hf.Qwen3MoeForCausalLM, published, tokenizer)
    if layout:
        edit_tensors(folder, layout)


def qwen3_vl_moe(folder):
    """Its first layer is dense, and its experts are transposed, as on the hub."""
    images = hf.Qwen2VLImageProcessor(size=area(64 * 64, 32 * 32 * 60), patch_size=16)
    videos = hf.Qwen3VLVideoProcessor(size=area(64 * 64, 32 * 32 * 120))
    processor, text, ids = qwen_parts(hf.Qwen3VLProcessor, images, videos)
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    text |= {"model_type": "qwen3_vl_moe_text", "head_dim": 16, "rope_theta": 1e2, "rope_scaling": rope}
    text |= EXPERTS | {"mlp_only_layers": [0]}
    vision = TOWER | {"model_type": "qwen3_vl_moe", "num_position_embeddings": 36}
    vision |= {"depth": 1, "deepstack_visual_indexes": [0]}
    published = ids | {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": vision}
    publish(folder, hf.Qwen3VLMoeForConditionalGeneration, published | {"tie_word_embeddings": False}, processor)
    edit_tensors(folder, transpose_experts)


BUILDERS = {"Qwen3Moe": qwen3_moe, "Qwen3VLMoe": qwen3_vl_moe}
SIBLINGS = {
    "Qwen3Moe-sparse": partial(
        qwen3_moe, layout=None, norm_topk_prob=False, decoder_sparse_step=2, use_sliding_window=True, sliding_window=20
    )
}
MODALITIES = {"Qwen3Moe": (), "Qwen3VLMoe": ("image", "video")}
