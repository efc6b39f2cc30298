"""DeepSeek-OCR 2's decoder: Llama's attention, and in most layers experts beside a shared MLP that has no gate."""

from dataclasses import replace
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.experts import Experts, SoftmaxRouter, SparseMLP
from tpu_mm.layers.transformer import GatedMLP, TransformerLayer
from tpu_mm.models.decoders.base import LLAMA, DecoderConfig, RopeAxes, llama, require

SUBSTRINGS = LLAMA | {".shared_experts.": (".shared_expert.",)}


def _deepseek_ocr2(config: Any, axes: RopeAxes) -> DecoderConfig:
    require(config, topk_method="greedy")
    dense = llama(config, axes)
    width = config.hidden_size
    act = config.hidden_act
    num_experts = config.n_routed_experts
    top_k = config.num_experts_per_tok
    shared_size = config.moe_intermediate_size * config.n_shared_experts

    def make_mlp() -> SparseMLP:
        return SparseMLP(
            SoftmaxRouter(width, num_experts, top_k, renormalise=False, scale=config.routed_scaling_factor),
            Experts(width, config.moe_intermediate_size, num_experts=num_experts, top_k=top_k, act=act),
            shared_expert=GatedMLP(width, shared_size, width, act=act, bias=config.mlp_bias),
        )

    by_type = {"dense": dense.layer, "sparse": replace(dense.layer, make_mlp=make_mlp)}
    mlp_types = config.mlp_layer_types or []
    if len(mlp_types) != config.num_hidden_layers or not set(mlp_types) <= by_type.keys():
        raise CheckpointError("mlp_layer_types must say dense or sparse for each of the decoder's layers")
    return replace(dense, make_layer=lambda index: TransformerLayer(by_type[mlp_types[index]]), substrings=SUBSTRINGS)


BY_MODEL_TYPE = {"deepseek_ocr2_text": _deepseek_ocr2}
