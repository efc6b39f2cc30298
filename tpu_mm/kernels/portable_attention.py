"""Ragged paged attention for any XLA device, with the Pallas kernel's signature.

The loops run over live requests and live context only, so a larger cache or length limit costs nothing.
"""

from functools import partial

import jax
import jax.numpy as jnp

from tpu_mm.kernels.softmax import Block, blockwise_attention

CHUNK_ROWS = 64  # queries of one prefill that attend together
DECODE_GROUP = 4  # one-token requests that attend together
CONTEXT_BLOCK = 64  # keys read at a time


def ragged_paged_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, page size, 2 * kv heads, dim], keys and values alternating
    kv_lens: jax.Array,  # [requests] context, this step's tokens included
    page_table: jax.Array,  # [requests, pages a request]
    starts: jax.Array,  # [requests + 1] where each request's tokens start in q
    count: jax.Array,  # [1] live requests
    *,
    sm_scale: float,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    tokens = len(q)
    attend = partial(_attend, pages, scale=sm_scale, window=sliding_window, soft_cap=soft_cap)
    lengths = jnp.where(jnp.arange(len(kv_lens)) < count[0], jnp.diff(starts), 0)
    rows, group = min(tokens, CHUNK_ROWS), min(tokens, DECODE_GROUP)

    # Each prefill is cut into tiles of `rows` queries, and the tiles of all of them are numbered in a row.
    tiles = jnp.where(lengths > 1, -(-lengths // rows), 0)
    tile_ends = jnp.cumsum(tiles)

    def prefill(tile: jax.Array, out: jax.Array) -> jax.Array:
        request = jnp.sum(tile_ends <= tile)
        offsets = (tile - tile_ends[request] + tiles[request]) * rows + jnp.arange(rows)
        live, places = offsets < lengths[request], starts[request] + offsets
        positions = jnp.where(live, kv_lens[request] - lengths[request] + offsets, -1)
        mixed = attend(q.at[places].get(mode="clip")[None], positions[None], page_table[request][None])
        return out.at[jnp.where(live, places, tokens)].set(mixed[0], mode="drop")

    def decode(index: jax.Array, out: jax.Array) -> jax.Array:
        requests = index * group + jnp.arange(group)
        live = (requests < count[0]) & (lengths.at[requests].get(mode="clip") == 1)
        requests = jnp.where(live, requests, 0)
        places, positions = starts[requests], jnp.where(live, kv_lens[requests] - 1, -1)
        mixed = attend(q[places][:, None], positions[:, None], page_table[requests])
        return out.at[jnp.where(live, places, tokens)].set(mixed[:, 0], mode="drop")

    if tokens == 1:
        return attend(q[None], kv_lens[None, :1] - 1, page_table[:1])[0]
    out = jax.lax.fori_loop(0, tile_ends[-1], prefill, jnp.zeros_like(q))
    return jax.lax.fori_loop(0, -(-count[0] // group), decode, out)


def _attend(
    pages: jax.Array,
    q: jax.Array,  # [requests, rows, heads, dim]
    positions: jax.Array,  # [requests, rows], -1 for padding
    page_table: jax.Array,  # [requests, pages a request]
    *,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> jax.Array:
    requests, rows, heads, dim = q.shape
    page_size, kv_heads = pages.shape[1], pages.shape[2] // 2
    block_pages = max(CONTEXT_BLOCK // page_size, 1)
    span, sharing = block_pages * page_size, heads // kv_heads
    # The heads that share a KV head become more queries of it.
    queries = q.reshape(requests, rows, kv_heads, sharing, dim).swapaxes(1, 2).reshape(requests, kv_heads, -1, dim)
    own = jnp.repeat(positions, sharing, axis=1)[:, None, :, None]

    def block(index: jax.Array) -> Block:
        numbers = page_table.at[:, index * block_pages + jnp.arange(block_pages)].get(mode="clip")
        both = pages.at[numbers].get(mode="clip").reshape(requests, span, kv_heads, 2, dim)
        distance = own - (index * span + jnp.arange(span))
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        return both[:, :, :, 0].swapaxes(1, 2), both[:, :, :, 1].swapaxes(1, 2), visible

    last = positions.max()
    first = jnp.maximum(jnp.where(positions < 0, last, positions).min() - window + 1, 0) // span if window else 0
    mixed = blockwise_attention(queries, block, first, last // span + 1, scale, soft_cap)
    return mixed.reshape(requests, kv_heads, rows, sharing, dim).swapaxes(1, 2).reshape(q.shape)
