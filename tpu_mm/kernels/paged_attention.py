"""The decoder's attention marker: write this step's keys and values in place, then attend."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention as pallas_attention

from tpu_mm.kernels.attention_pallas import row_attention
from tpu_mm.kernels.attention_xla import ragged_paged_attention as portable_attention
from tpu_mm.kernels.page_types import FP8, from_stored, to_stored

LANES = 128  # the Pallas kernels want head_dim in multiples of this
QUERY_BLOCK = 32
CONTEXT_BLOCK_BYTES = 2**20  # it holds two such blocks in VMEM, beside their float32 copies

PAGE_AXES = (None, None, "kv_heads")


def tileable(kv_heads: int) -> int:
    """The Pallas kernel wants 1, 2 or 4 KV heads on a device, or a multiple of 8."""
    return next((count for count in (1, 2, 4) if kv_heads <= count), -(-kv_heads // 8) * 8)


def packs_fp8(kv_heads: int) -> bool:
    """Whether JAX's Pallas kernel takes so many KV heads on a device in fp8, where a word holds two heads."""
    return kv_heads in (2, 4, 8) or kv_heads % 16 == 0


def page_shape(page_size: int, kv_heads: int, dim: int, tpu: bool, bidirectional: bool = False) -> tuple[int, ...]:
    """JAX's Pallas kernel is causal, and loads no head wider than the lanes. Ours has a row for each token."""
    width = -(-dim // LANES) * LANES if tpu else dim
    in_rows = tpu and (width > LANES or bidirectional)
    return (page_size, 2 * kv_heads * width) if in_rows else (page_size, 2 * kv_heads, width)


def paged_attention(
    q: jax.Array,  # [tokens, heads, dim]
    k: jax.Array,  # [tokens, kv heads, dim]
    v: jax.Array,
    pages: jax.Array,  # [pages, *page_shape]
    kv_slots: jax.Array,  # [tokens]; a padding token's is past the end, so its write is dropped
    kv_lens: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    count: jax.Array,
    bidirectional_ends: jax.Array
    | None = None,  # [tokens]; a token sees ahead to those that have the same, unless it is 0
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    tpu: bool,
) -> tuple[jax.Array, jax.Array]:
    tokens, _, dim = q.shape
    widen = ((0, 0), (0, 0), (0, -dim % LANES if tpu else 0))
    both = jnp.pad(jnp.stack([k, v], axis=2).reshape(tokens, -1, dim), widen).reshape(tokens, *pages.shape[2:])
    stored, fp8 = to_stored(both, pages.dtype), pages.dtype == FP8
    pages = pages.reshape(-1, *pages.shape[2:]).at[kv_slots].set(stored, mode="drop").reshape(pages.shape)

    operands = jnp.pad(q, widen), pages, kv_lens, page_table, starts, count
    options: dict[str, Any] = {"sm_scale": scale, "sliding_window": window, "soft_cap": soft_cap}
    if not tpu:
        return portable_attention(*operands, bidirectional_ends, **options), pages
    # The kernel's own table of block sizes asks the attached device, and there may be none.
    page_bytes = pages.size // len(pages) * q.dtype.itemsize  # as the kernel widens it
    options["num_kv_pages_per_block"] = max(min(CONTEXT_BLOCK_BYTES // page_bytes, page_table.shape[1], 16), 1)
    scales: Any = {"k_scale": 1.0, "v_scale": 1.0} if fp8 else {}  # only with these does it widen the cache's values
    kernel: Any = partial(pallas_attention, num_queries_per_block=min(QUERY_BLOCK, tokens), **scales)
    if pages.ndim == 3:
        kernel = partial(
            row_attention,
            ahead=None if bidirectional_ends is None else (from_stored(stored, q.dtype), bidirectional_ends),
        )
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        return kernel(*operands, **options)[..., :dim], pages
