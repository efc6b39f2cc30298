"""The one attention layer. What it attends over is a marker, which the linker fills with the target's kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from precompile.marker import mark
from tpu_mm.models.layers import Linear
from tpu_mm.models.parameters import ZERO
from tpu_mm.models.rotary import Angles, rotate

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # queries, keys, values and scale


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int

    def padded(self, tpu: bool) -> "Heads":
        """The Pallas kernel wants 1, 2 or 4 KV heads, or a multiple of 8."""
        if not tpu:
            return self
        kv = next((count for count in (1, 2, 4) if self.kv <= count), -(-self.kv // 8) * 8)
        return Heads(self.query // self.kv * kv, kv, self.dim)


class Attention(nn.Module):
    def __init__(self, width: int, heads: Heads, padded: Heads, qkv_bias: bool, output_bias: bool) -> None:
        super().__init__()
        self.dim = dim = heads.dim
        queries, keys = _with_zeros(heads.query * dim, padded.query * dim), _with_zeros(heads.kv * dim, padded.kv * dim)
        self.q_proj = Linear(width, heads.query * dim, qkv_bias, select_outputs=queries)
        self.k_proj = Linear(width, heads.kv * dim, qkv_bias, select_outputs=keys)
        self.v_proj = Linear(width, heads.kv * dim, qkv_bias, select_outputs=keys)
        self.o_proj = Linear(heads.query * dim, width, output_bias, select_inputs=queries)

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.dim)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if angles:
            q, k = rotate(q, angles), rotate(k, angles)
        return self.o_proj(attend(q, k, v, self.dim**-0.5).flatten(-2))


@dataclass
class KVCache:
    """Each layer's pages, and where this step's tokens lie in them. Attending replaces a layer's pages."""

    pages: list[Tensor]
    layout: tuple[Tensor, ...]  # the kernel's operands after the pages

    def layer(self, index: int, window: int | None = None, soft_cap: float | None = None) -> Attend:
        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            pages = self.pages[index]
            operands, results = [q, k, v, pages, *self.layout], [(q.shape, q.dtype), (pages.shape, pages.dtype)]
            mixed, self.pages[index] = mark(
                "paged_attention", operands, results, scale=scale, window=window, soft_cap=soft_cap
            )
            return mixed

        return attend


def within_tiles(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return mark("tile_attention", [q, k, v], [(q.shape, q.dtype)], scale=scale)[0]


def within_segments(segment_ids: Tensor) -> Attend:
    return lambda q, k, v, scale: mark("packed_attention", [q, k, v, segment_ids], [(q.shape, q.dtype)], scale=scale)[0]


def _with_zeros(size: int, padded: int) -> np.ndarray | None:
    return np.append(np.arange(size), np.full(padded - size, ZERO)) if padded > size else None
