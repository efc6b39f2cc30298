"""Qwen3.5's hybrid decoder: most layers are recurrent, and the others gate the output of their attention."""

from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Angles, Attend, Attention, interleaved_mrope_axes
from tpu_mm.layers.experts import Experts, GateLinear, SoftmaxRouter, SparseMLP
from tpu_mm.layers.gated_delta import DeltaShape, GatedDeltaNet
from tpu_mm.layers.kv_cache import AttentionSpec, KVCacheSpec, LayerCache, RecurrentCache, RecurrentSpec
from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import GemmaNorm
from tpu_mm.layers.transformer import GatedMLP, LayerConfig
from tpu_mm.models.decoders.base import (
    LLAMA,
    DecoderConfig,
    RopeAxes,
    heads_of,
    require,
    rotaries_of,
    shared_head_norm,
    specs_by_layer_type,
)

SUBSTRINGS = LLAMA | {
    ".self_attn.q_proj.": (".self_attn.q_proj.", ".self_attn.gate_proj."),
    ".in_proj_qkv.": (".in_proj_q.", ".in_proj_k.", ".in_proj_v."),
    ".conv1d.weight": (".q_filters", ".k_filters", ".v_filters"),
}


class GatedAttention(Attention):
    def __init__(self, config: LayerConfig) -> None:
        heads = config.heads
        super().__init__(config.width, heads, config.biased, head_norm=config.head_norm)
        self.gate_proj = Linear(
            config.width, heads.query * heads.dim, bias="q" in config.biased, axes=("query_heads", None), heads=heads
        )

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend, source: Tensor | None = None) -> Tensor:
        gate = torch.sigmoid(self.gate_proj(x)).unflatten(-1, (-1, self.head_dim))

        def attend_and_gate(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            return attend(q, k, v, scale) * gate

        return super().forward(x, angles, attend_and_gate, source)


class HybridLayer(nn.Module):
    """It is recurrent if it has a `delta_shape`."""

    # The module that drafts further tokens, and the tower that a text model's checkpoint may still have.
    skipped = (r"mtp\..*", r"decoder\.visual\..*")

    def __init__(self, config: LayerConfig, delta_shape: DeltaShape | None) -> None:
        super().__init__()
        self.layer_norm1 = config.make_norm()
        if delta_shape:
            self.linear_attn = GatedDeltaNet(config.width, delta_shape, config.eps)
        else:
            self.self_attn = GatedAttention(config)
        self.layer_norm2 = config.make_norm()
        self.mlp = config.build_mlp()

    def forward(self, hidden: Tensor, angles: Angles | None, cache: LayerCache) -> Tensor:
        normed = self.layer_norm1(hidden)
        if isinstance(cache, RecurrentCache):
            hidden = hidden + self.linear_attn(normed, cache)
        else:
            hidden = hidden + self.self_attn(normed, angles, cache)
        return hidden + self.mlp(self.layer_norm2(hidden))


def mrope_axes_of(config: Any) -> list[int]:
    """For a family whose positions have three axes."""
    rope = config.rope_parameters
    num_pairs = int(config.head_dim * rope.get("partial_rotary_factor", 1)) // 2
    return interleaved_mrope_axes(rope.get("mrope_section", [11, 11, 10]), num_pairs)


def _hybrid(config: Any, axes: RopeAxes, **mlp_fields: Any) -> DecoderConfig:
    require(config, hidden_act="silu")  # which the kernel applies after its convolution
    layer = LayerConfig(
        width=config.hidden_size,
        heads=heads_of(config),
        act=config.hidden_act,
        eps=config.rms_norm_eps,
        norm_type=GemmaNorm,
        gated=True,
        biased="qkvo" if config.attention_bias else "",
        mlp_bias=False,
        head_norm=shared_head_norm(GemmaNorm, config.rms_norm_eps),
        **mlp_fields,
    )
    delta_shape = _delta_shape_of(config)
    by_type: dict[str, KVCacheSpec] = {
        "full_attention": AttentionSpec(layer.heads),
        "linear_attention": delta_shape.cache_spec,
    }
    specs = specs_by_layer_type(config, by_type)

    def make_layer(index: int) -> HybridLayer:
        return HybridLayer(layer, delta_shape if isinstance(specs[index], RecurrentSpec) else None)

    return DecoderConfig(
        layer=layer,
        cache_specs=specs,
        make_layer=make_layer,
        rotaries=rotaries_of(config, layer.heads.dim, axes),
        substrings=SUBSTRINGS,
        prefixes=("model.language_model.", "model."),
        interleaved=(".self_attn.q_proj.",),  # each head's query, and then its gate
    )


def _delta_shape_of(config: Any) -> DeltaShape:
    shape = DeltaShape(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        num_taps=config.linear_conv_kernel_dim,
    )
    if shape.num_value_heads % shape.num_key_heads:
        raise CheckpointError(
            f"linear_num_value_heads is {shape.num_value_heads}, which is no multiple of linear_num_key_heads, "
            f"{shape.num_key_heads}"
        )
    if shape.num_taps < 2:
        raise CheckpointError(f"linear_conv_kernel_dim is {shape.num_taps}, and must be at least 2")
    return shape


def _dense(config: Any, axes: RopeAxes) -> DecoderConfig:
    return _hybrid(config, axes, intermediate_size=config.intermediate_size)


def _with_experts(config: Any, axes: RopeAxes) -> DecoderConfig:
    width = config.hidden_size
    act = config.hidden_act
    num_experts = config.num_experts
    top_k = config.num_experts_per_tok
    shared_size = config.shared_expert_intermediate_size

    def make_mlp() -> SparseMLP:
        return SparseMLP(
            SoftmaxRouter(width, num_experts, top_k, renormalise=True),
            Experts(width, config.moe_intermediate_size, num_experts=num_experts, top_k=top_k, act=act),
            shared_expert=GatedMLP(width, shared_size, width, act=act),
            shared_expert_gate=GateLinear(width, 1),
        )

    return _hybrid(config, axes, intermediate_size=shared_size, make_mlp=make_mlp)


BY_MODEL_TYPE = {"qwen3_5_text": _dense, "qwen3_5_moe_text": _with_experts}
