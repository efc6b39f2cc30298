"""Gemma 4's decoder. Its layers differ in their heads, and the last ones may read an earlier layer's KV cache."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Angles, Attend, Attention, Rotary, apply_rotary, frequencies
from tpu_mm.layers.experts import Experts, Routing, SoftmaxRouter
from tpu_mm.layers.kv_cache import AttentionSpec, KVCacheSpec, SharedSpec
from tpu_mm.layers.linear import Embedding, Linear, fused_linear, parameter
from tpu_mm.layers.norms import RMSNorm, rms_normed
from tpu_mm.layers.transformer import LayerConfig, TransformerLayer, activation
from tpu_mm.models.decoders.base import DecoderConfig, RopeAxes, heads_of, shared_head_norm
from tpu_mm.models.decoders.dense import GEMMA2

FULL = "full_attention"
SLIDING = "sliding_attention"
PER_LAYER_FIELDS = ("head_dim", "num_key_value_heads")
SUBSTRINGS = GEMMA2 | {
    ".embed_tokens_per_layer.": (".per_layer.table.",),
    ".per_layer_model_projection.": (".per_layer.projection.",),
    ".per_layer_projection_norm.": (".per_layer.norm.",),
}


class Gemma4Attention(Attention):
    """Its values get a norm with no gain. It may lack the projection of its values, or those of keys and values."""

    def __init__(self, config: LayerConfig, *, keys_are_values: bool, shares_kv: bool) -> None:
        super().__init__(config.width, config.heads, config.biased, head_norm=config.head_norm, scale=config.scale)
        self.eps = config.eps
        if shares_kv:
            del self.k_proj, self.v_proj, self.k_norm
            self.packed_modules = ()
        elif keys_are_values:
            del self.v_proj
            self.packed_modules = ("q_proj", "k_proj")

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend, source: Tensor | None = None) -> Tensor:
        assert angles and source is None
        linears = [getattr(self, name) for name in self.packed_modules] or [self.q_proj]
        q, *kv = (projection.unflatten(-1, (-1, self.head_dim)) for projection in fused_linear(x, *linears))
        q = apply_rotary(self.q_norm(q), angles)
        k: Any = None
        v: Any = None
        if kv:  # with one projection, the values are the keys before their norm and their rotation
            k = apply_rotary(self.k_norm(kv[0]), angles)
            v = rms_normed(kv[-1], self.eps)
        return self.o_proj(attend(q, k, v, self.scale).flatten(-2))


class Gemma4Router(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.scale = parameter(config.hidden_size)
        self.proj = SoftmaxRouter(config.hidden_size, config.num_experts, config.top_k_experts, renormalise=True)
        self.per_expert_scale = parameter(config.num_experts)

    def forward(self, hidden: Tensor) -> Routing:
        scaled = rms_normed(hidden, self.eps) * self.scale * hidden.shape[-1] ** -0.5
        return self.proj(scaled).scaled_by(self.per_expert_scale)


class Gemma4Layer(TransformerLayer):
    def __init__(self, config: Any, layer_config: LayerConfig, index: int, shares_kv: bool) -> None:
        super().__init__(layer_config)
        width = layer_config.width
        keys_are_values = config.attention_k_eq_v and config.layer_types[index] == FULL
        self.self_attn = Gemma4Attention(layer_config, keys_are_values=keys_are_values, shares_kv=shares_kv)
        if shares_kv:
            self.skipped = (rf"decoder\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\..*",)
        if input_width := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(width, input_width, bias=False)
            self.per_layer_projection = Linear(input_width, width, bias=False)
            self.post_per_layer_input_norm = layer_config.make_norm()
        self.has_experts = config.enable_moe_block
        if self.has_experts:
            self.router = Gemma4Router(config)
            self.experts = Experts(
                width,
                config.moe_intermediate_size,
                num_experts=config.num_experts,
                top_k=config.top_k_experts,
                act=layer_config.act,
            )
            self.post_feedforward_layernorm_1 = layer_config.make_norm()
            self.pre_feedforward_layernorm_2 = layer_config.make_norm()
            self.post_feedforward_layernorm_2 = layer_config.make_norm()
        self.act = activation(layer_config.act)
        self.layer_scalar = parameter(1)

    def forward(
        self, hidden: Tensor, angles: Angles | None, attend: Attend, per_layer_input: Tensor | None = None
    ) -> Tensor:
        hidden = super().forward(hidden, angles, attend)
        if per_layer_input is not None:
            gated = self.act(self.per_layer_input_gate(hidden)) * per_layer_input
            hidden = hidden + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return hidden * self.layer_scalar

    def feed_forward(self, hidden: Tensor) -> Tensor:
        """The experts run beside the MLP. Each has its own norms, and the router reads the residual before any."""
        if not self.has_experts:
            return super().feed_forward(hidden)
        dense = self.mlp(self.layer_norm2(hidden))
        sparse = self.experts(self.pre_feedforward_layernorm_2(hidden), self.router(hidden))
        both = self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)
        return hidden + self.last2(both)


class PerLayerEmbeddings(nn.Module):
    """A short input for each layer: from a table by the token's id, and from the token's merged embedding."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise CheckpointError("gemma4_text with vocab_size_per_layer_input below vocab_size is not supported")
        self.width = config.hidden_size_per_layer_input
        all_layers_width = config.num_hidden_layers * self.width
        self.table = Embedding(config.vocab_size_per_layer_input, all_layers_width, axes=("vocab", None))
        self.projection = Linear(config.hidden_size, all_layers_width, bias=False)
        self.norm = RMSNorm(self.width, config.rms_norm_eps)

    def forward(self, input_ids: Tensor, embeds: Tensor) -> list[Mapping[str, Tensor]]:
        factor = torch.tensor(self.width**0.5).to(embeds.dtype).item()  # rounded to the dtype, as it was in training
        looked_up = (self.table(input_ids) * factor).unflatten(-1, (-1, self.width))  # [tokens, layers, width]
        projected = self.projection(embeds) * embeds.shape[-1] ** -0.5
        inputs = (self.norm(projected.unflatten(-1, (-1, self.width))) + looked_up) * 2**-0.5
        return [{"per_layer_input": layer_input} for layer_input in inputs.unbind(1)]


def _gemma4(config: Any, axes: RopeAxes) -> DecoderConfig:
    _check(config)
    # The config of the whole model refuses to give a field that differs by layer.
    configs = {layer_type: config.per_layer_config[layer_type] for layer_type in dict.fromkeys(config.layer_types)}
    layers = {layer_type: _layer_config(of_type) for layer_type, of_type in configs.items()}
    rotaries = {layer_type: _rotary(of_type, layer_type) for layer_type, of_type in configs.items()}
    specs = _cache_specs(config, layers)

    def make_layer(index: int) -> nn.Module:
        layer = layers[config.layer_types[index]]
        shares_kv = isinstance(specs[index], SharedSpec)
        if shares_kv and config.use_double_wide_mlp:
            layer = replace(layer, intermediate_size=2 * layer.intermediate_size)
        return Gemma4Layer(config, layer, index, shares_kv)

    return DecoderConfig(
        layer=layers[config.layer_types[0]],
        cache_specs=specs,
        make_layer=make_layer,
        make_per_layer=partial(PerLayerEmbeddings, config) if config.hidden_size_per_layer_input else None,
        rotaries=[rotaries[layer_type] for layer_type in config.layer_types],
        scale_embeddings=True,
        substrings=SUBSTRINGS,
    )


def _check(config: Any) -> None:
    if config.use_bidirectional_attention == "all":
        raise CheckpointError("gemma4_text with use_bidirectional_attention set to all is not supported")
    for field in sorted(config.per_layer_attributes or ()):
        if field not in PER_LAYER_FIELDS:
            supported = " and ".join(PER_LAYER_FIELDS)
            raise CheckpointError(f"gemma4_text with {field} in per_layer_config is not supported; {supported} are")
    for index, layer_type in enumerate(config.layer_types):
        if layer_type not in (FULL, SLIDING):
            raise CheckpointError(
                f"layer {index} has the type {layer_type}, which is not supported in gemma4_text; "
                f"{FULL} and {SLIDING} are"
            )


def _layer_config(config: Any) -> LayerConfig:
    return LayerConfig(
        width=config.hidden_size,
        heads=heads_of(config),
        intermediate_size=config.intermediate_size,
        act=config.hidden_activation,
        eps=config.rms_norm_eps,
        norm_type=RMSNorm,
        gated=True,
        biased="qkvo" if config.attention_bias else "",
        mlp_bias=False,
        norm_on="both",
        head_norm=shared_head_norm(RMSNorm, config.rms_norm_eps),
        scale=1.0,
    )


def _rotary(config: Any, layer_type: str) -> Rotary:
    """The type "proportional" has a whole head's pairs and frequencies, and turns only the first of those pairs."""
    parameters = config.rope_parameters[layer_type]
    share = parameters.get("partial_rotary_factor", 1)
    if parameters["rope_type"] != "proportional":
        if share != 1:
            raise CheckpointError("gemma4_text takes partial_rotary_factor only with the rope type proportional")
        return Rotary.from_config(config, config.head_dim, layer_type=layer_type)
    rates = frequencies(config.head_dim, parameters["rope_theta"]) / parameters.get("factor", 1)
    rates[int(share * config.head_dim // 2) :] = 0
    return Rotary(rates[None])


def _cache_specs(config: Any, layers: Mapping[str, LayerConfig]) -> list[KVCacheSpec]:
    """Each of the last `num_kv_shared_layers` reads the cache of the last layer of its type that has one."""
    num_owners = config.num_hidden_layers - config.num_kv_shared_layers
    last_owners: dict[str, int] = {}
    specs: list[KVCacheSpec] = []
    for index, layer_type in enumerate(config.layer_types):
        if index < num_owners:
            slides = layer_type == SLIDING
            window = config.sliding_window if slides else None
            specs.append(AttentionSpec(layers[layer_type].heads, window, sees_spans=slides))
            last_owners[layer_type] = index
        elif layer_type in last_owners:
            specs.append(SharedSpec(last_owners[layer_type]))
        else:
            raise CheckpointError(f"num_kv_shared_layers leaves layer {index} no earlier {layer_type} layer to read")
    return specs


BY_MODEL_TYPE = {"gemma4_text": _gemma4}
