"""Ragged paged attention for any XLA device, with the Pallas kernel's signature.

The loops run over live requests and live context only, so a larger cache or length limit costs nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tpu_mm.kernels.softmax import Block, blockwise_attention

CHUNK_ROWS = 64  # queries of one prefill that attend together
DECODE_GROUP = 4  # one-token requests that attend together
CONTEXT_BLOCK = 64  # keys read at a time


class Ahead(NamedTuple):
    """The ends of spans, as positions of one request."""

    of_queries: jax.Array
    of_keys: Callable[[jax.Array], jax.Array]  # from their positions


def ragged_paged_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, page size, 2 * kv heads, dim], keys and values alternating
    kv_lens: jax.Array,  # [requests] context, this step's tokens included
    page_table: jax.Array,  # [requests, pages a request]
    starts: jax.Array,  # [requests + 1] where each request's tokens start in q
    count: jax.Array,  # [1] live requests
    horizons: jax.Array | None = None,  # [tokens] the end in q of a token's bidirectional span, or 0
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
        ahead = None
        if horizons is not None:
            shift, own = starts[request + 1] - kv_lens[request], horizons.at[places].get(mode="clip")
            ahead = Ahead(jnp.where(live & (own > 0), own - shift, 0), lambda keys: _horizons(horizons, keys, shift))
        mixed = attend(q.at[places].get(mode="clip")[None], positions[None], page_table[request][None], ahead)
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


def _horizons(horizons: jax.Array, keys: jax.Array, shift: jax.Array) -> jax.Array:
    """Right for the keys in flight. Those that a query may see ahead always are."""
    return horizons.at[keys + shift].get(mode="fill", fill_value=0) - shift


def _attend(
    pages: jax.Array,
    q: jax.Array,  # [requests, rows, heads, dim]
    positions: jax.Array,  # [requests, rows], -1 for padding
    page_table: jax.Array,  # [requests, pages a request]
    ahead: Ahead | None = None,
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
        keys = index * span + jnp.arange(span)
        visible = (own >= keys) & (own - keys < window) if window else own >= keys
        if ahead:
            ends = jnp.repeat(ahead.of_queries, sharing)[:, None]
            visible |= (own < keys) & (keys < ends) & (ahead.of_keys(keys) == ends)
        return both[:, :, :, 0].swapaxes(1, 2), both[:, :, :, 1].swapaxes(1, 2), visible

    last = positions.max()
    first = jnp.maximum(jnp.where(positions < 0, last, positions).min() - window + 1, 0) // span if window else 0
    last = jnp.maximum(last, ahead.of_queries.max() - 1) if ahead else last
    mixed = blockwise_attention(queries, block, first, last // span + 1, scale, soft_cap)
    return mixed.reshape(requests, kv_heads, rows, sharing, dim).swapaxes(1, 2).reshape(q.shape)
