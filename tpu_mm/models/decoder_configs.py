"""How each of transformers' text models configures the decoder, and spells its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Rotary
from tpu_mm.layers.linear import Heads
from tpu_mm.layers.norms import GemmaNorm, LayerNorm, Norm, NormOfEachHead, NormOverHeads, RMSNorm
from tpu_mm.layers.transformer import HeadNorm, LayerConfig
from tpu_mm.models.names import OPT_LAYER, Spellings

RopeAxes = Sequence[int] | None  # the axis of the positions that each rotary pair follows

QKV = (".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj.")
LLAMA = {".input_layernorm.": (".layer_norm1.",), ".post_attention_layernorm.": (".layer_norm2.",)}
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


@dataclass(frozen=True)
class DecoderConfig:
    layer: LayerConfig
    windows: list[int | None]  # for each layer
    rotaries: list[Rotary] = field(default_factory=list)  # for each layer, unless positions are learned
    first_position: int | None = None  # its row, in a learned table
    soft_cap: float | None = None  # on the scores
    scaled_table: bool = False  # by the root of its width
    table_width: int | None = None  # unless it is the layers'
    extra_tokens: int = 0  # that it reads, past those that it can write
    final_norm: bool = True

    spellings: Spellings = field(default_factory=LLAMA.copy)
    roots: tuple[str, ...] = ("model.",)  # where a checkpoint of this model alone keeps it; the hub's comes first
    transposed: tuple[str, ...] = ()  # these two are as in `Names`
    by_head: tuple[str, ...] = ()


def decoder_config_of(config: Any, axes: RopeAxes) -> DecoderConfig:
    kind = type(config).model_type  # config.json may put another name over the class's
    if not (make := VARIANTS.get(kind)):
        raise CheckpointError(f"the decoder {kind} is not supported; {', '.join(VARIANTS)} are")
    return make(config, axes)


def _llama(config: Any, axes: RopeAxes, **changes: Any) -> DecoderConfig:
    heads, windows = _heads(config), _windows(config)
    usual: dict[str, Any] = {
        "norm_type": RMSNorm,
        "gated": True,
        "biased": "qkvo" if getattr(config, "attention_bias", False) else "",
        "mlp_bias": getattr(config, "mlp_bias", False),
    }
    act = config.hidden_activation if type(config).model_type in ("gemma2", "gemma3_text") else config.hidden_act
    layer = LayerConfig(
        config.hidden_size, heads, config.intermediate_size, act, config.rms_norm_eps, **usual | changes
    )
    return DecoderConfig(layer, windows, _rotaries(config, heads.dim, axes))


def _qwen3(config: Any, axes: RopeAxes) -> DecoderConfig:
    return _llama(config, axes, head_norm=_shared(RMSNorm, config.rms_norm_eps))


def _glm(config: Any, axes: RopeAxes) -> DecoderConfig:
    """Its rotary pairs are neighbours. The weights are reordered into halves, which changes no score."""
    dim = _heads(config).dim
    turning = int(dim * config.rope_parameters.get("partial_rotary_factor", 1))
    order = np.r_[0:turning:2, 1:turning:2, turning:dim]
    return replace(_llama(config, axes, biased="qkv", norm_on="both", head_order=order), spellings=GLM)


def _gemma(config: Any, axes: RopeAxes, **changes: Any) -> DecoderConfig:
    return replace(_llama(config, axes, norm_type=GemmaNorm, **changes), scaled_table=True)


def _gemma2(config: Any, axes: RopeAxes, **changes: Any) -> DecoderConfig:
    variant = _gemma(config, axes, norm_on="both", scale=config.query_pre_attn_scalar**-0.5, **changes)
    return replace(variant, soft_cap=config.attn_logit_softcapping, spellings=GEMMA2)


def _gemma3(config: Any, axes: RopeAxes) -> DecoderConfig:
    return replace(_gemma2(config, axes, head_norm=_shared(GemmaNorm, config.rms_norm_eps)), soft_cap=None)


def _chameleon(config: Any, axes: RopeAxes) -> DecoderConfig:
    head_norm = partial(NormOfEachHead, eps=1e-5)
    return _llama(config, axes, head_norm=head_norm, norm_on="output" if config.swin_norm else "input")


def _molmo(config: Any, axes: RopeAxes) -> DecoderConfig:
    eps = config.rms_norm_eps
    head_norm = partial(NormOverHeads, eps=eps) if config.qk_norm_type == "olmo" else _shared(RMSNorm, eps)
    norm_on, biased = "output" if config.norm_after else "input", "qkv" if config.attention_bias else ""
    variant = _llama(config, axes, head_norm=head_norm, norm_on=norm_on, biased=biased)
    plain = Rotary.from_config(config, variant.layer.heads.dim, axes, scaled=False)
    rotaries = [each if layer in config.rope_scaling_layers else plain for layer, each in enumerate(variant.rotaries)]
    return replace(variant, rotaries=rotaries, extra_tokens=config.additional_vocab_size, spellings=MOLMO)


def _persimmon(config: Any, axes: RopeAxes) -> DecoderConfig:
    heads, eps = _heads(config), config.layer_norm_eps
    head_norm = _shared(LayerNorm, eps) if config.qk_layernorm else None
    layer = LayerConfig(
        config.hidden_size, heads, config.intermediate_size, config.hidden_act, eps, head_norm=head_norm
    )
    rotaries = _rotaries(config, heads.dim, axes)
    return DecoderConfig(layer, _windows(config), rotaries, spellings=PERSIMMON, by_head=(".query_key_value.",))


def _opt(config: Any, _: RopeAxes) -> DecoderConfig:
    _require(config, layer_norm_elementwise_affine=True)
    before, bias = config.do_layer_norm_before, config.enable_bias
    layer = LayerConfig(config.hidden_size, _heads(config), config.ffn_dim, config.activation_function, 1e-5)
    return DecoderConfig(
        replace(layer, biased="qkvo" if bias else "", mlp_bias=bias, norm_on="input" if before else "sum"),
        _windows(config),
        first_position=2,
        table_width=config.word_embed_proj_dim,
        final_norm=before and not config._remove_final_layer_norm,
        spellings={"decoder.final_layer_norm.": ("decoder.norm.",), **OPT_LAYER},
        roots=("model.decoder.", "decoder."),
    )


def _gpt2(config: Any, _: RopeAxes) -> DecoderConfig:
    _require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    width, act = config.hidden_size, config.activation_function
    return DecoderConfig(
        LayerConfig(width, _heads(config), config.n_inner or 4 * width, act, config.layer_norm_epsilon),
        _windows(config),
        first_position=0,
        spellings=GPT2,
        roots=("", "transformer."),
        transposed=(".c_attn.", ".c_proj.", ".c_fc."),
    )


VARIANTS: dict[str, Callable[[Any, RopeAxes], DecoderConfig]] = {  # by transformers' model type
    **dict.fromkeys(["llama", "mistral"], _llama),
    **dict.fromkeys(["qwen2", "qwen2_vl_text", "qwen2_5_vl_text"], partial(_llama, biased="qkv")),
    **dict.fromkeys(["qwen3", "qwen3_vl_text"], _qwen3),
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
    queries = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // queries
    return Heads(queries, getattr(config, "num_key_value_heads", None) or queries, dim, paged=True)


def _shared(norm_type: type[Norm], eps: float) -> HeadNorm:
    """One norm that every head uses."""
    return lambda heads, _: norm_type(heads.dim, eps)


def _windows(config: Any) -> list[int | None]:
    """Mistral lists no kinds of layer: its window, if it has one, is in all of them."""
    usual = "sliding_attention" if type(config).model_type == "mistral" else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def _rotaries(config: Any, dim: int, axes: RopeAxes) -> list[Rotary]:
    """The rope parameters are either one set, or a set for each kind of layer."""
    kinds = [None] * config.num_hidden_layers if "rope_type" in config.rope_parameters else config.layer_types
    by_kind = {kind: Rotary.from_config(config, dim, axes, kind) for kind in set(kinds)}
    return [by_kind[kind] for kind in kinds]


def _require(config: Any, **values: Any) -> None:
    for name in [name for name, value in values.items() if getattr(config, name) != value]:
        raise CheckpointError(f"{config.model_type} with {name} set to {getattr(config, name)} is not supported")
