"""Attention over an encoder's output, whose keys and values the encode graph makes once for an item."""

from typing import NamedTuple

from torch import Tensor, nn

from precompile.marker import mark
from tpu_mm.kernels.attention_metadata import CrossAttentionMetadata
from tpu_mm.kernels.cross_attention import CrossPages
from tpu_mm.layers.attention import Angles, Attention
from tpu_mm.layers.linear import fused_linear


class CrossAttentionCache(NamedTuple):
    """One layer's pages, and what this step's tokens see of them."""

    pages: CrossPages
    metadata: CrossAttentionMetadata


class CrossAttention(Attention):
    """A layer with a `CrossAttentionSpec` has one. Its two halves run in different graphs, so it has no `forward`."""

    packed_modules = ("k_proj", "v_proj")

    def keys_and_values(self, embeds: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [embeds, kv heads, dim]."""
        projections = fused_linear(embeds, self.k_proj, self.v_proj)
        k, v = (projection.unflatten(-1, (-1, self.head_dim)) for projection in projections)
        return self.k_norm(k), v

    def attend(self, x: Tensor, cache: CrossAttentionCache) -> Tensor:
        q = self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim)))
        operands = [q, *cache.pages, *cache.metadata]
        (output,) = mark("cross_attention", operands, [(q.shape, q.dtype)], scale=self.scale)
        return self.o_proj(output.flatten(-2))


class SkippedLayer(nn.Module):
    """Stands for a layer that cross-attends, in a model that takes no media."""

    def forward(self, hidden: Tensor, angles: Angles | None, cache: None) -> Tensor:
        return hidden
