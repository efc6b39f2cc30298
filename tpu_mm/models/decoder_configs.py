"""How each of transformers' text models configures the decoder, and what it calls its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Rotary
from tpu_mm.layers.linear import Heads
from tpu_mm.layers.norms import AllHeadsRMSNorm, GemmaNorm, LayerNorm, Norm, PerHeadLayerNorm, RMSNorm
from tpu_mm.layers.transformer import HeadNorm, LayerConfig
from tpu_mm.models.names import OPT_LAYER, QKV, Substrings

RopeAxes = Sequence[int] | None  # for M-RoPE: the axis of the positions that each rotary pair follows

LLAMA = {
    ".input_layernorm.": (".layer_norm1.",),
    ".post_attention_layernorm.": (".layer_norm2.",),
}
GEMMA2 = LLAMA | {
    ".post_attention_layernorm.": (".last1.",),
    ".pre_feedforward_layernorm.": (".layer_norm2.",),
    ".post_feedforward_layernorm.": (".last2.",),
}
GLM = LLAMA | {
    ".post_self_attn_layernorm.": (".last1.",),
    ".post_mlp_layernorm.": (".last2.",),
    ".gate_up_proj.": (".gate_proj.", ".up_proj."),
}
MOLMO = {
    "decoder.blocks.": ("decoder.layers.",),
    "decoder.ln_f.": ("decoder.norm.",),
    ".wte.embedding": (".embed_tokens.weight", ".extra_tokens.weight"),
    ".attn_norm.": (".layer_norm1.",),
    ".ff_norm.": (".layer_norm2.",),
    ".self_attn.att_proj.": QKV,
    ".attn_out.": (".o_proj.",),
    ".ff_proj.": (".up_proj.", ".gate_proj."),
    ".ff_out.": (".down_proj.",),
    ".embed_tokens.": (".embed_tokens.", ".extra_tokens."),
    **LLAMA,
}
PERSIMMON = LLAMA | {
    "decoder.final_layernorm.": ("decoder.norm.",),
    ".self_attn.query_key_value.": QKV,
    ".self_attn.dense.": (".self_attn.o_proj.",),
    ".q_layernorm.": (".q_norm.",),
    ".k_layernorm.": (".k_norm.",),
    ".dense_h_to_4h.": (".fc1.",),
    ".dense_4h_to_h.": (".fc2.",),
}
OPT = {"decoder.final_layer_norm.": ("decoder.norm.",), **OPT_LAYER}
GPT2 = {
    "decoder.h.": ("decoder.layers.",),
    ".wte.": (".embed_tokens.",),
    ".wpe.": (".embed_positions.",),
    "decoder.ln_f.": ("decoder.norm.",),
    ".ln_1.": (".layer_norm1.",),
    ".ln_2.": (".layer_norm2.",),
    ".attn.c_attn.": QKV,
    ".attn.c_proj.": (".self_attn.o_proj.",),
    ".mlp.c_fc.": (".mlp.fc1.",),
    ".mlp.c_proj.": (".mlp.fc2.",),
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    layer: LayerConfig
    sliding_windows: list[int | None]  # for each layer; None for full attention
    rotaries: list[Rotary] = field(default_factory=list)  # for each layer; empty if positions are learned
    position_offset: int | None = None  # if positions are learned, the table's row for position 0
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


def decoder_config_of(config: Any, axes: RopeAxes) -> DecoderConfig:
    model_type = type(config).model_type  # the class's, since config.json may override the instance's
    if model_type not in BY_MODEL_TYPE:
        raise CheckpointError(f"the decoder {model_type} is not supported; {', '.join(BY_MODEL_TYPE)} are")
    return BY_MODEL_TYPE[model_type](config, axes)


def _llama(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    has_hidden_activation = type(config).model_type in ("gemma2", "gemma3_text")
    layer = LayerConfig(
        width=config.hidden_size,
        heads=_heads(config),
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
        sliding_windows=_sliding_windows(config),
        rotaries=_rotaries(config, layer.heads.dim, axes),
    )


def _qwen2(config: Any, axes: RopeAxes) -> DecoderConfig:
    return _llama(config, axes, biased="qkv")


def _qwen3(config: Any, axes: RopeAxes) -> DecoderConfig:
    return _llama(config, axes, head_norm=_shared_head_norm(RMSNorm, config.rms_norm_eps))


def _glm(config: Any, axes: RopeAxes) -> DecoderConfig:
    """GLM's rotary pairs are neighbours, where ours take one element from each half.

    Reordering the weights of queries and keys alike gives our order, and changes no attention score.
    """
    head_dim = _heads(config).dim
    rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    even = np.arange(0, rotary_dim, 2)
    odd = np.arange(1, rotary_dim, 2)
    unrotated = np.arange(rotary_dim, head_dim)
    decoder = _llama(config, axes, biased="qkv", norm_on="both", head_order=np.concatenate([even, odd, unrotated]))
    return replace(decoder, substrings=GLM)


def _gemma(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    decoder = _llama(config, axes, norm_type=GemmaNorm, **layer_changes)
    return replace(decoder, scale_embeddings=True)


def _gemma2(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    decoder = _gemma(config, axes, norm_on="both", scale=config.query_pre_attn_scalar**-0.5, **layer_changes)
    return replace(decoder, soft_cap=config.attn_logit_softcapping, substrings=GEMMA2)


def _gemma3(config: Any, axes: RopeAxes) -> DecoderConfig:
    decoder = _gemma2(config, axes, head_norm=_shared_head_norm(GemmaNorm, config.rms_norm_eps))
    return replace(decoder, soft_cap=None)


def _chameleon(config: Any, axes: RopeAxes) -> DecoderConfig:
    head_norm = partial(PerHeadLayerNorm, eps=1e-5)
    return _llama(config, axes, head_norm=head_norm, norm_on="output" if config.swin_norm else "input")


def _molmo(config: Any, axes: RopeAxes) -> DecoderConfig:
    head_norm: HeadNorm
    if config.qk_norm_type == "olmo":
        head_norm = partial(AllHeadsRMSNorm, eps=config.rms_norm_eps)
    else:
        head_norm = _shared_head_norm(RMSNorm, config.rms_norm_eps)
    decoder = _llama(
        config,
        axes,
        head_norm=head_norm,
        norm_on="output" if config.norm_after else "input",
        biased="qkv" if config.attention_bias else "",
    )
    unscaled = Rotary.from_config(config, decoder.layer.heads.dim, axes, scaled=False)
    rotaries = [
        rotary if index in config.rope_scaling_layers else unscaled for index, rotary in enumerate(decoder.rotaries)
    ]
    return replace(decoder, rotaries=rotaries, num_extra_tokens=config.additional_vocab_size, substrings=MOLMO)


def _persimmon(config: Any, axes: RopeAxes) -> DecoderConfig:
    layer = LayerConfig(
        width=config.hidden_size,
        heads=_heads(config),
        intermediate_size=config.intermediate_size,
        act=config.hidden_act,
        eps=config.layer_norm_eps,
        head_norm=_shared_head_norm(LayerNorm, config.layer_norm_eps) if config.qk_layernorm else None,
    )
    return DecoderConfig(
        layer=layer,
        sliding_windows=_sliding_windows(config),
        rotaries=_rotaries(config, layer.heads.dim, axes),
        substrings=PERSIMMON,
        interleaved=(".query_key_value.",),
    )


def _opt(config: Any, axes: RopeAxes) -> DecoderConfig:
    _require(config, layer_norm_elementwise_affine=True)
    layer = LayerConfig(
        width=config.hidden_size,
        heads=_heads(config),
        intermediate_size=config.ffn_dim,
        act=config.activation_function,
        eps=1e-5,
        biased="qkvo" if config.enable_bias else "",
        mlp_bias=config.enable_bias,
        norm_on="input" if config.do_layer_norm_before else "sum",
    )
    return DecoderConfig(
        layer=layer,
        sliding_windows=_sliding_windows(config),
        position_offset=2,
        embedding_width=config.word_embed_proj_dim,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        substrings=OPT,
        prefixes=("model.decoder.", "decoder."),
    )


def _gpt2(config: Any, axes: RopeAxes) -> DecoderConfig:
    _require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    layer = LayerConfig(
        width=config.hidden_size,
        heads=_heads(config),
        intermediate_size=config.n_inner or 4 * config.hidden_size,
        act=config.activation_function,
        eps=config.layer_norm_epsilon,
    )
    return DecoderConfig(
        layer=layer,
        sliding_windows=_sliding_windows(config),
        position_offset=0,
        substrings=GPT2,
        prefixes=("", "transformer."),
        transposed=(".c_attn.", ".c_proj.", ".c_fc."),
    )


BY_MODEL_TYPE: dict[str, Callable[[Any, RopeAxes], DecoderConfig]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _qwen2,
    "qwen2_vl_text": _qwen2,
    "qwen2_5_vl_text": _qwen2,
    "qwen3": _qwen3,
    "qwen3_vl_text": _qwen3,
    "glm4v_text": _glm,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "chameleon": _chameleon,
    "molmo2_text": _molmo,
    "persimmon": _persimmon,
    "opt": _opt,
    "gpt2": _gpt2,
}


def _heads(config: Any) -> Heads:
    num_heads = config.num_attention_heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return Heads(query=num_heads, kv=num_kv_heads, dim=head_dim, paged=True)


def _shared_head_norm(norm_type: type[Norm], eps: float) -> HeadNorm:
    """A norm of each head, with the same weights for all."""
    return lambda heads, axis: norm_type(heads.dim, eps)


def _sliding_windows(config: Any) -> list[int | None]:
    # Mistral's config lists no layer types. If it has a window, every layer uses it.
    default_type = "sliding_attention" if type(config).model_type == "mistral" else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers
    return [config.sliding_window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def _rotaries(config: Any, head_dim: int, axes: RopeAxes) -> list[Rotary]:
    """Each layer's. The config has either one set of rope parameters, or a set for each layer type."""
    if "rope_type" in config.rope_parameters:
        return [Rotary.from_config(config, head_dim, axes)] * config.num_hidden_layers
    by_type = {
        layer_type: Rotary.from_config(config, head_dim, axes, layer_type=layer_type)
        for layer_type in set(config.layer_types)
    }
    return [by_type[layer_type] for layer_type in config.layer_types]


def _require(config: Any, **supported: Any) -> None:
    for name, supported_value in supported.items():
        value = getattr(config, name)
        if value != supported_value:
            raise CheckpointError(f"{config.model_type} with {name} set to {value} is not supported")
