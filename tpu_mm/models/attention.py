"""The one attention layer. What it attends over is a marker, which the linker fills with the target's kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from precompile.marker import mark
from tpu_mm.models.layers import Linear, together
from tpu_mm.models.parameters import Heads
from tpu_mm.models.rotary import Angles, rotate

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # queries, keys, values and scale

MOST_SUBSEGMENTS = 2**15  # in a piece


class Attention(nn.Module):
    joinable = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        width: int,
        heads: Heads,
        biased: str,  # which of q, k, v and o have a bias
        head_norm: Callable[[Heads, str], nn.Module] | None = None,
        head_order: np.ndarray | None = None,  # the published place of each element of a query or key
        scale: float | None = None,
        inputs: tuple[int, int] | None = None,  # the widths that queries and keys are made from, if they differ
    ) -> None:
        super().__init__()
        self.dim, queries, keys = heads.dim, heads.query * heads.dim, heads.kv * heads.dim
        self.scale, (asking, asked) = scale or heads.dim**-0.5, inputs or (width, width)

        def order(outputs: int) -> np.ndarray | None:
            return None if head_order is None else np.arange(outputs).reshape(-1, self.dim)[:, head_order].ravel()

        self.q_proj = Linear(asking, queries, "q" in biased, ("query_heads", None), heads, order(queries))
        self.k_proj = Linear(asked, keys, "k" in biased, ("kv_heads", None), heads, order(keys))
        self.v_proj = Linear(asked, keys, "v" in biased, ("kv_heads", None), heads)
        self.o_proj = Linear(queries, width, "o" in biased, (None, "query_heads"), heads)
        self.q_norm = head_norm(heads, "query_heads") if head_norm else nn.Identity()
        self.k_norm = head_norm(heads, "kv_heads") if head_norm else nn.Identity()

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend, source: Tensor | None = None) -> Tensor:
        """`x` attends over `source`, or else over itself."""
        if source is None:
            projected = together(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            projected = [self.q_proj(x), self.k_proj(source), self.v_proj(source)]
        q, k, v = (y.unflatten(-1, (-1, self.dim)) for y in projected)
        q, k = self.q_norm(q), self.k_norm(k)
        if angles:
            q, k = rotate(q, angles), rotate(k, angles)
        return self.o_proj(attend(q, k, v, self.scale).flatten(-2))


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
    return mark("tower_attention", [q, k, v], [(q.shape, q.dtype)], scale=scale)[0]


def within_segments(segment_ids: Tensor, subsegments: Tensor | None = None) -> Attend:
    """The ids count down to the padding's 0, and still do with the subsegments taken off."""
    ids = segment_ids if subsegments is None else segment_ids * MOST_SUBSEGMENTS - subsegments
    return lambda q, k, v, scale: mark("tower_attention", [q, k, v, ids], [(q.shape, q.dtype)], scale=scale)[0]


def plainly(shares: Tensor | None = None) -> Attend:
    """With no kernel, for few queries or few keys. A key is unseen where `shares`, [groups, keys], is 0."""

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        scores = q.float().transpose(1, 2) @ k.float().permute(0, 2, 3, 1) * scale
        if shares is not None:
            scores = scores.masked_fill(shares[:, None, None] == 0, -1e30)
        return (scores.softmax(-1) @ v.float().transpose(1, 2)).transpose(1, 2).to(q.dtype)

    return attend
