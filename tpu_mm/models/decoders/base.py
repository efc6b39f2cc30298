"""What configures the decoder, and the parts that most of transformers' text models have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Rotary
from tpu_mm.layers.kv_cache import AttentionSpec, KVCacheSpec
from tpu_mm.layers.linear import Heads
from tpu_mm.layers.norms import Norm, RMSNorm
from tpu_mm.layers.transformer import HeadNorm, LayerConfig
from tpu_mm.models.names import Substrings

RopeAxes = Sequence[int] | None  # for M-RoPE: the axis of the positions that each rotary pair follows

LLAMA = {
    ".input_layernorm.": (".layer_norm1.",),
    ".post_attention_layernorm.": (".layer_norm2.",),
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    layer: LayerConfig
    cache_specs: list[KVCacheSpec]  # for each layer
    # Makes the layer with this index, if not every one is a `TransformerLayer` of `layer`. Its `forward` takes the
    # hidden states, its `Angles`, its `LayerCache`, and by keyword its part of the decoder's `layer_inputs`.
    make_layer: Callable[[int], nn.Module] | None = None
    # Makes a module that gives the `layer_inputs`, from the tokens' ids and their merged embeddings.
    make_per_layer: Callable[[], nn.Module] | None = None
    rotaries: list[Rotary] = field(default_factory=list)  # for each layer; empty if positions are learned
    position_offset: int | None = None  # if positions are learned, the table's row for position 0
    max_length: int | None = None  # the number of positions, if the config has no max_position_embeddings
    soft_cap: float | None = None  # on the attention scores
    scale_embeddings: bool = False  # by the square root of their width
    embedding_width: int | None = None  # None if it is the layers' width
    num_extra_tokens: int = 0  # tokens past the head's vocabulary, which the model reads and never generates
    final_norm: bool = True

    substrings: Substrings = field(default_factory=LLAMA.copy)
    # Where a checkpoint of the text model alone keeps the decoder. The prefix on the hub comes first.
    prefixes: tuple[str, ...] = ("model.",)
    transposed: tuple[str, ...] = ()  # as in `Names`
    interleaved: tuple[str, ...] = ()  # as in `Names`


def llama(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    has_hidden_activation = type(config).model_type in ("gemma2", "gemma3_text")
    layer = LayerConfig(
        width=config.hidden_size,
        heads=heads_of(config),
        intermediate_size=config.intermediate_size,
        act=config.hidden_activation if has_hidden_activation else config.hidden_act,
        eps=config.rms_norm_eps,
        norm_type=RMSNorm,
        gated=True,
        biased="qkvo" if getattr(config, "attention_bias", False) else "",
        mlp_bias=getattr(config, "mlp_bias", False),
    )
    return DecoderConfig(
        layer=replace(layer, **layer_changes),
        cache_specs=attention_specs(config, layer.heads),
        rotaries=rotaries_of(config, layer.heads.dim, axes),
    )


def heads_of(config: Any) -> Heads:
    num_heads = config.num_attention_heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return Heads(query=num_heads, kv=num_kv_heads, dim=head_dim, paged=True)


def shared_head_norm(norm_type: type[Norm], eps: float) -> HeadNorm:
    """A norm of each head, with the same weights for all."""
    return lambda heads, axis: norm_type(heads.dim, eps)


def attention_specs(config: Any, heads: Heads) -> list[KVCacheSpec]:
    """Each layer's, for a model whose layers all attend."""
    window = getattr(config, "sliding_window", None)
    if not window and "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise CheckpointError("layer_types has sliding_attention, but the config has no sliding window in use")
    by_type = {"full_attention": AttentionSpec(heads), "sliding_attention": AttentionSpec(heads, window)}
    return specs_by_layer_type(config, by_type)


def specs_by_layer_type(config: Any, by_type: Mapping[str, KVCacheSpec]) -> list[KVCacheSpec]:
    """Each layer's. A type that `by_type` lacks is refused."""
    # These configs list no layer types. If they have a window, every layer uses it.
    slides = type(config).model_type in ("mistral", "ministral3", "qwen3_moe")
    default_type = "sliding_attention" if slides else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers
    for index, layer_type in enumerate(layer_types):
        if layer_type not in by_type:
            raise CheckpointError(
                f"layer {index} has the type {layer_type}, which is not supported in {config.model_type}; "
                f"{' and '.join(by_type)} are"
            )
    return [by_type[layer_type] for layer_type in layer_types]


def rotaries_of(config: Any, head_dim: int, axes: RopeAxes) -> list[Rotary]:
    """Each layer's. The config has either one set of rope parameters, or a set for each layer type."""
    if "rope_type" in config.rope_parameters:
        return [Rotary.from_config(config, head_dim, axes)] * config.num_hidden_layers
    by_type = {
        layer_type: Rotary.from_config(config, head_dim, axes, layer_type=layer_type)
        for layer_type in set(config.layer_types)
    }
    return [by_type[layer_type] for layer_type in config.layer_types]


def require(config: Any, **supported: Any) -> None:
    for name, supported_value in supported.items():
        value = getattr(config, name)
        if value != supported_value:
            raise CheckpointError(f"{config.model_type} with {name} set to {value} is not supported")
