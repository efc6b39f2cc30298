"""The one attention layer. What it attends over is a marker, which the linker fills with the target's kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from precompile.marker import mark
from tpu_mm.models.layers import Linear
from tpu_mm.models.parameters import Heads
from tpu_mm.models.rotary import Angles, rotate

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # queries, keys, values and scale


class Attention(nn.Module):
    def __init__(self, width: int, heads: Heads, qkv_bias: bool, output_bias: bool) -> None:
        super().__init__()
        self.dim, queries, keys = heads.dim, heads.query * heads.dim, heads.kv * heads.dim
        self.q_proj = Linear(width, queries, qkv_bias, ("query_heads", None), heads)
        self.k_proj = Linear(width, keys, qkv_bias, ("kv_heads", None), heads)
        self.v_proj = Linear(width, keys, qkv_bias, ("kv_heads", None), heads)
        self.o_proj = Linear(queries, width, output_bias, (None, "query_heads"), heads)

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
    return mark("tower_attention", [q, k, v], [(q.shape, q.dtype)], scale=scale)[0]


def within_segments(segment_ids: Tensor) -> Attend:
    return lambda q, k, v, scale: mark("tower_attention", [q, k, v, segment_ids], [(q.shape, q.dtype)], scale=scale)[0]
