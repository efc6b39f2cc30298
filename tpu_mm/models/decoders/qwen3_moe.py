"""Qwen3 with experts in place of the MLP, in all its layers or in some."""

from dataclasses import replace
from typing import Any

from torch import nn

from tpu_mm.layers.experts import Experts, SoftmaxRouter, SparseMLP
from tpu_mm.layers.transformer import TransformerLayer
from tpu_mm.models.decoders.base import DecoderConfig, RopeAxes
from tpu_mm.models.decoders.dense import qwen3


def _with_experts(config: Any, axes: RopeAxes, *, renormalise: bool) -> DecoderConfig:
    dense = qwen3(config, axes)
    width = config.hidden_size
    num_experts = config.num_experts
    top_k = config.num_experts_per_tok

    def make_mlp() -> SparseMLP:
        return SparseMLP(
            SoftmaxRouter(width, num_experts, top_k, renormalise=renormalise),
            Experts(width, config.moe_intermediate_size, num_experts=num_experts, top_k=top_k, act=config.hidden_act),
        )

    def make_layer(index: int) -> nn.Module:
        is_dense = not num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return TransformerLayer(dense.layer if is_dense else replace(dense.layer, make_mlp=make_mlp))

    return replace(dense, make_layer=make_layer)


def _qwen3_moe(config: Any, axes: RopeAxes) -> DecoderConfig:
    return _with_experts(config, axes, renormalise=config.norm_topk_prob)


def _qwen3_vl_moe(config: Any, axes: RopeAxes) -> DecoderConfig:
    """transformers renormalises here whatever `norm_topk_prob` says."""
    return _with_experts(config, axes, renormalise=True)


BY_MODEL_TYPE = {"qwen3_moe": _qwen3_moe, "qwen3_vl_moe_text": _qwen3_vl_moe}
