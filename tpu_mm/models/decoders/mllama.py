"""Llama 3.2 Vision's text model: Llama, with gated layers among its own that cross-attend to images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import Angles
from tpu_mm.layers.cross_attention import CrossAttention, CrossAttentionCache
from tpu_mm.layers.gates import TanhGate
from tpu_mm.layers.kv_cache import CrossAttentionSpec, KVCacheSpec
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig, TransformerLayer
from tpu_mm.models.decoders.base import LLAMA, DecoderConfig, RopeAxes, llama, shared_head_norm

NUM_EXTRA_TOKENS = 8  # the image's token is the first of them
SUBSTRINGS = LLAMA | {
    ".embed_tokens.": (".embed_tokens.", ".extra_tokens."),
    ".cross_attn_attn_gate": (".attention_gate.gate",),
    ".cross_attn_mlp_gate": (".mlp_gate.gate",),
}


class ImageLayer(nn.Module):
    """A token that sees no image passes through unchanged. One that sees the padding tiles skips only the MLP."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        head_norm = shared_head_norm(RMSNorm, config.eps)
        self.layer_norm1 = config.make_norm()
        self.cross_attn = CrossAttention(config.width, config.heads, config.biased, head_norm=head_norm)
        self.attention_gate = TanhGate()
        self.layer_norm2 = config.make_norm()
        self.mlp = config.build_mlp()
        self.mlp_gate = TanhGate()

    def forward(self, hidden: Tensor, angles: Angles, cache: CrossAttentionCache) -> Tensor:
        metadata = cache.metadata
        attended = self.cross_attn.attend(self.layer_norm1(hidden), cache)  # zeros for a token that sees no image
        hidden = hidden + self.attention_gate(attended)
        takes_mlp = (metadata.first_item < metadata.end_item) & (metadata.sees_padding == 0)
        with_mlp = hidden + self.mlp_gate(self.mlp(self.layer_norm2(hidden)))
        return torch.where(takes_mlp[:, None], with_mlp, hidden)


def _mllama(config: Any, axes: RopeAxes) -> DecoderConfig:
    decoder = llama(config, axes)
    image_layer = replace(decoder.layer, heads=decoder.layer.heads._replace(paged=False))  # its kernel takes any count
    cache_specs: list[KVCacheSpec] = [
        CrossAttentionSpec(image_layer.heads) if index in config.cross_attention_layers else spec
        for index, spec in enumerate(decoder.cache_specs)
    ]

    def make_layer(index: int) -> nn.Module:
        return ImageLayer(image_layer) if index in config.cross_attention_layers else TransformerLayer(decoder.layer)

    return replace(
        decoder,
        cache_specs=cache_specs,
        make_layer=make_layer,
        num_extra_tokens=NUM_EXTRA_TOKENS,
        substrings=SUBSTRINGS,
    )


BY_MODEL_TYPE: dict[str, Callable[[Any, RopeAxes], DecoderConfig]] = {"mllama_text_model": _mllama}
