"""The text models whose layers are all alike: how each configures the decoder, and what it calls its tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import QueryScaling, Rotary
from tpu_mm.layers.norms import AllHeadsRMSNorm, GemmaNorm, LayerNorm, PerHeadLayerNorm, RMSNorm
from tpu_mm.layers.transformer import HeadNorm, LayerConfig
from tpu_mm.models.decoders.base import (
    LLAMA,
    DecoderConfig,
    RopeAxes,
    attention_specs,
    heads_of,
    llama,
    require,
    rotaries_of,
    shared_head_norm,
)
from tpu_mm.models.names import OPT_LAYER, QKV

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


def _qwen2(config: Any, axes: RopeAxes) -> DecoderConfig:
    return llama(config, axes, biased="qkv")


def qwen3(config: Any, axes: RopeAxes) -> DecoderConfig:
    return llama(config, axes, head_norm=shared_head_norm(RMSNorm, config.rms_norm_eps))


def _ministral3(config: Any, axes: RopeAxes) -> DecoderConfig:
    rope = config.rope_parameters
    for name in ("llama_4_scaling_beta", "original_max_position_embeddings"):
        if rope.get(name) is None:
            raise CheckpointError(f"ministral3 needs {name} in its rope_parameters")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError("ministral3 with a partial_rotary_factor is not supported")
    decoder = llama(config, axes)
    scaling = QueryScaling(rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"])
    rotary = replace(decoder.rotaries[0], query_scaling=scaling)
    return replace(decoder, rotaries=[rotary] * config.num_hidden_layers)


def _paddleocr(config: Any, axes: RopeAxes) -> DecoderConfig:
    return llama(config, axes, biased="qkvo" if config.use_bias else "", mlp_bias=bool(config.use_bias))


def glm(config: Any, axes: RopeAxes, biased: str = "qkv") -> DecoderConfig:
    """GLM's rotary pairs are neighbours, where ours take one element from each half.

    Reordering the weights of queries and keys alike gives our order, and changes no attention score.
    """
    head_dim = heads_of(config).dim
    rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    even = np.arange(0, rotary_dim, 2)
    odd = np.arange(1, rotary_dim, 2)
    unrotated = np.arange(rotary_dim, head_dim)
    decoder = llama(config, axes, biased=biased, norm_on="both", head_order=np.concatenate([even, odd, unrotated]))
    return replace(decoder, substrings=GLM)


def _gemma(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    decoder = llama(config, axes, norm_type=GemmaNorm, **layer_changes)
    return replace(decoder, scale_embeddings=True)


def _gemma2(config: Any, axes: RopeAxes, **layer_changes: Any) -> DecoderConfig:
    decoder = _gemma(config, axes, norm_on="both", scale=config.query_pre_attn_scalar**-0.5, **layer_changes)
    return replace(decoder, soft_cap=config.attn_logit_softcapping, substrings=GEMMA2)


def _gemma3(config: Any, axes: RopeAxes) -> DecoderConfig:
    decoder = _gemma2(config, axes, head_norm=shared_head_norm(GemmaNorm, config.rms_norm_eps))
    return replace(decoder, soft_cap=None)


def _chameleon(config: Any, axes: RopeAxes) -> DecoderConfig:
    head_norm = partial(PerHeadLayerNorm, eps=1e-5)
    return llama(config, axes, head_norm=head_norm, norm_on="output" if config.swin_norm else "input")


def _molmo(config: Any, axes: RopeAxes) -> DecoderConfig:
    head_norm: HeadNorm
    if config.qk_norm_type == "olmo":
        head_norm = partial(AllHeadsRMSNorm, eps=config.rms_norm_eps)
    else:
        head_norm = shared_head_norm(RMSNorm, config.rms_norm_eps)
    decoder = llama(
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
        heads=heads_of(config),
        intermediate_size=config.intermediate_size,
        act=config.hidden_act,
        eps=config.layer_norm_eps,
        head_norm=shared_head_norm(LayerNorm, config.layer_norm_eps) if config.qk_layernorm else None,
    )
    return DecoderConfig(
        layer=layer,
        cache_specs=attention_specs(config, layer.heads),
        rotaries=rotaries_of(config, layer.heads.dim, axes),
        substrings=PERSIMMON,
        interleaved=(".query_key_value.",),
    )


def _opt(config: Any, axes: RopeAxes) -> DecoderConfig:
    require(config, layer_norm_elementwise_affine=True)
    layer = LayerConfig(
        width=config.hidden_size,
        heads=heads_of(config),
        intermediate_size=config.ffn_dim,
        act=config.activation_function,
        eps=1e-5,
        biased="qkvo" if config.enable_bias else "",
        mlp_bias=config.enable_bias,
        norm_on="input" if config.do_layer_norm_before else "sum",
    )
    return DecoderConfig(
        layer=layer,
        cache_specs=attention_specs(config, layer.heads),
        position_offset=2,
        embedding_width=config.word_embed_proj_dim,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        substrings=OPT,
        prefixes=("model.decoder.", "decoder."),
    )


def _gpt2(config: Any, axes: RopeAxes) -> DecoderConfig:
    require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    layer = LayerConfig(
        width=config.hidden_size,
        heads=heads_of(config),
        intermediate_size=config.n_inner or 4 * config.hidden_size,
        act=config.activation_function,
        eps=config.layer_norm_epsilon,
    )
    return DecoderConfig(
        layer=layer,
        cache_specs=attention_specs(config, layer.heads),
        position_offset=0,
        substrings=GPT2,
        prefixes=("", "transformer."),
        transposed=(".c_attn.", ".c_proj.", ".c_fc."),
    )


BY_MODEL_TYPE: dict[str, Callable[[Any, RopeAxes], DecoderConfig]] = {
    "llama": llama,
    "mistral": llama,
    "ministral3": _ministral3,
    "qwen2": _qwen2,
    "qwen2_vl_text": _qwen2,
    "qwen2_5_vl_text": _qwen2,
    "qwen3": qwen3,
    "qwen3_vl_text": qwen3,
    "glm4v_text": glm,
    "glm_ocr_text": partial(glm, biased=""),
    "paddleocr_vl_text": _paddleocr,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "chameleon": _chameleon,
    "molmo2_text": _molmo,
    "persimmon": _persimmon,
    "opt": _opt,
    "gpt2": _gpt2,
}
