"""Whisper's decoder. A layer of ours has one kind of cache, so each of the checkpoint's blocks is two layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from tpu_mm.layers.attention import Attend, Attention
from tpu_mm.layers.cross_attention import CrossAttention, CrossAttentionCache
from tpu_mm.layers.kv_cache import AttentionSpec, CrossAttentionSpec, KVCacheSpec
from tpu_mm.layers.linear import Heads
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoders.base import DecoderConfig, RopeAxes
from tpu_mm.models.names import DECODER

EPS = 1e-5
# The parts of a block that go to the first of its two layers, and to the second.
SELF_ATTENTION_PARTS = {"self_attn_layer_norm.": "layer_norm.", "self_attn.": "self_attn."}
CROSS_ATTENTION_PARTS = {
    "encoder_attn_layer_norm.": "layer_norm1.",
    "encoder_attn.": "cross_attn.",
    "final_layer_norm.": "layer_norm2.",
    "fc1.": "mlp.fc1.",
    "fc2.": "mlp.fc2.",
}


class SelfAttentionLayer(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.layer_norm = config.make_norm()
        self.self_attn = Attention(config.width, config.heads, config.biased)

    def forward(self, hidden: Tensor, angles: None, attend: Attend) -> Tensor:
        return hidden + self.self_attn(self.layer_norm(hidden), angles, attend)


class CrossAttentionLayer(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.layer_norm1 = config.make_norm()
        self.cross_attn = CrossAttention(config.width, config.heads, config.biased)
        self.layer_norm2 = config.make_norm()
        self.mlp = config.build_mlp()

    def forward(self, hidden: Tensor, angles: None, cache: CrossAttentionCache) -> Tensor:
        hidden = hidden + self.cross_attn.attend(self.layer_norm1(hidden), cache)
        return hidden + self.mlp(self.layer_norm2(hidden))


def decoder_prefixes(parent: str, num_blocks: int) -> dict[str, str]:
    """For a decoder that a checkpoint has under `parent`."""
    prefixes = {parent: DECODER, f"{parent}layer_norm.": f"{DECODER}norm."}
    for block in range(num_blocks):
        for layer, parts in enumerate([SELF_ATTENTION_PARTS, CROSS_ATTENTION_PARTS], start=2 * block):
            for theirs, ours in parts.items():
                prefixes[f"{parent}layers.{block}.{theirs}"] = f"{DECODER}layers.{layer}.{ours}"
    return prefixes


def _whisper(config: Any, axes: RopeAxes) -> DecoderConfig:
    """transformers ignores the config's scale_embedding."""
    num_heads = config.decoder_attention_heads
    self_layer = LayerConfig(
        width=config.d_model,
        heads=Heads(query=num_heads, kv=num_heads, dim=config.d_model // num_heads, paged=True),
        intermediate_size=config.decoder_ffn_dim,
        act=config.activation_function,
        eps=EPS,
        biased="qvo",
    )
    cross_layer = replace(self_layer, heads=self_layer.heads._replace(paged=False))
    block_specs: list[KVCacheSpec] = [AttentionSpec(self_layer.heads), CrossAttentionSpec(cross_layer.heads)]

    def make_layer(index: int) -> nn.Module:
        return CrossAttentionLayer(cross_layer) if index % 2 else SelfAttentionLayer(self_layer)

    return DecoderConfig(
        layer=self_layer,
        cache_specs=block_specs * config.decoder_layers,
        make_layer=make_layer,
        position_offset=0,
        max_length=config.max_target_positions,
        substrings={".out_proj.": (".o_proj.",)},
    )


BY_MODEL_TYPE: dict[str, Callable[[Any, RopeAxes], DecoderConfig]] = {"whisper": _whisper}
