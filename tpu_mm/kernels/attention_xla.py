"""Attention in plain XLA, for any device: over KV pages, and in towers.

The loops run over live requests and live context only, so a larger cache or length limit costs nothing. What
they need is worked out before them, where XLA shares it between the layers: a graph then compiles and loads faster.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_mm.kernels.page_types import from_stored

MASKED = -1e30  # finite, so that a query with no key yet makes no NaN

Block = tuple[jax.Array, jax.Array, jax.Array]  # keys and values [..., keys, dim], and which of them each query sees


def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """With a float32 result. At the default precision, a TPU multiplies float32 in bfloat16."""
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def blockwise_attention(
    queries: jax.Array,  # [..., queries, dim]
    block: Callable[[jax.Array], Block],
    first: jax.Array | int,
    end: jax.Array | int,
    scale: float,
    soft_cap: float | None = None,
) -> jax.Array:
    def step(index: jax.Array, carry: Block) -> Block:
        top, total, mixed = carry
        keys, values, visible = block(index)
        scores = matmul("...qd,...kd->...qk", queries, keys) * scale
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(visible, scores, MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        update = matmul("...qk,...kd->...qd", weights.astype(values.dtype), values)
        return new_top, total * fade + weights.sum(-1, keepdims=True), mixed * fade + update

    zeros = jnp.zeros(queries.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(first, end, step, (zeros[..., :1] + MASKED, zeros[..., :1], zeros))
    return (mixed / jnp.maximum(total, 1)).astype(queries.dtype)  # total is at least 1, unless no block ran


CHUNK_ROWS = 64  # queries of one prefill that attend together
DECODE_GROUP = 8  # one-token requests that attend together
CONTEXT_BLOCK = 64  # keys read at a time


class AttentionWork(NamedTuple):
    """A loop's turns, along the first axis. In a turn, some rows of some requests attend together."""

    requests: jax.Array  # [turns, requests]
    places: jax.Array  # [turns, requests, rows] in q; past its end for padding
    positions: jax.Array  # [turns, requests, rows]; -1 for padding
    # For one request a turn, in a model with bidirectional spans:
    ends: jax.Array | None = None  # [turns, rows] the position where a row's span ends, or 0
    shifts: jax.Array | None = None  # [turns] from a position to its place


def ragged_paged_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, page size, 2 * kv heads, dim], keys and values alternating
    kv_lens: jax.Array,  # [requests] context, this step's tokens included
    page_table: jax.Array,  # [requests, pages a request]
    starts: jax.Array,  # [requests + 1] where each request's tokens start in q
    count: jax.Array,  # [1] live requests
    bidirectional_ends: jax.Array | None = None,  # [tokens] the end in q of a token's bidirectional span, or 0
    *,
    sm_scale: float,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    tokens, span = len(q), max(CONTEXT_BLOCK // pages.shape[1], 1) * pages.shape[1]
    attend = partial(
        _attend,
        q,
        pages,
        page_table,
        bidirectional_ends,
        span=span,
        scale=sm_scale,
        window=sliding_window,
        soft_cap=soft_cap,
    )
    lengths = jnp.where(jnp.arange(len(kv_lens)) < count[0], jnp.diff(starts), 0)

    def loop(work: AttentionWork, turns: jax.Array, out: jax.Array) -> jax.Array:
        tables = work, _blocks(work, span, sliding_window)

        def turn(index: jax.Array, out: jax.Array) -> jax.Array:
            own, blocks = jax.tree.map(lambda table: table[index], tables)
            return out.at[own.places].set(attend(own, blocks), mode="drop")

        return jax.lax.fori_loop(jnp.uint32(0), _unsigned(turns), turn, out)

    decodes, turns = _decodes(tokens, lengths, kv_lens, starts)
    if tokens == 1:
        return attend(jax.tree.map(lambda table: table[0], decodes), _blocks(decodes, span, sliding_window)[0])[0]
    return loop(
        decodes, turns, loop(*_prefills(tokens, lengths, kv_lens, starts, bidirectional_ends), jnp.zeros_like(q))
    )


def _prefills(
    tokens: int, lengths: jax.Array, kv_lens: jax.Array, starts: jax.Array, bidirectional_ends: jax.Array | None
) -> tuple[AttentionWork, jax.Array]:
    """Each prefill is cut into tiles of queries, and a turn is a tile. Also returns how many there are."""
    rows = min(tokens, CHUNK_ROWS)
    tiles = jnp.where(lengths > 1, -(-lengths // rows), 0)
    tile, tile_ends = jnp.arange(tokens // rows + min(len(lengths), tokens // 2))[:, None], jnp.cumsum(tiles)
    request = jnp.minimum((tile_ends <= tile).sum(1, keepdims=True), len(lengths) - 1)
    offsets = (tile - tile_ends[request] + tiles[request]) * rows + jnp.arange(rows)
    live, places = offsets < lengths[request], starts[request] + offsets
    positions = jnp.where(live, kv_lens[request] - lengths[request] + offsets, -1)
    work = AttentionWork(_unsigned(request), _unsigned(jnp.where(live, places, tokens))[:, None], positions[:, None])
    if bidirectional_ends is not None:
        shifts, own = starts[request + 1] - kv_lens[request], bidirectional_ends.at[places].get(mode="clip")
        work = work._replace(ends=jnp.where(live & (own > 0), own - shifts, 0), shifts=shifts[:, 0])
    return work, tile_ends[-1]


def _decodes(tokens: int, lengths: jax.Array, kv_lens: jax.Array, starts: jax.Array) -> tuple[AttentionWork, jax.Array]:
    """A turn is a group of one-token requests."""
    group, most = min(tokens, DECODE_GROUP), min(tokens, len(lengths))
    requests = jnp.arange(-(-most // group) * group).reshape(-1, group)
    live = lengths.at[requests].get(mode="fill", fill_value=0) == 1
    turns, requests = -(-jnp.where(live, requests + 1, 0).max() // group), jnp.where(live, requests, 0)
    places, positions = jnp.where(live, starts[requests], tokens), jnp.where(live, kv_lens[requests] - 1, -1)
    return AttentionWork(_unsigned(requests), _unsigned(places)[..., None], positions[..., None]), turns


def _blocks(work: AttentionWork, span: int, window: int | None) -> jax.Array:
    """[turns, 2]: the first block of keys that a turn reads, and the one after its last."""
    positions = work.positions.reshape(len(work.positions), -1)
    last = positions.max(1)
    lowest = jnp.where(positions < 0, last[:, None], positions).min(1)
    first = jnp.maximum(lowest - window + 1, 0) // span if window else jnp.zeros_like(last)
    last = last if work.ends is None else jnp.maximum(last, work.ends.max(1) - 1)
    return _unsigned(jnp.stack([first, last // span + 1], axis=1))


def _attend(
    q: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    bidirectional_ends: jax.Array | None,
    turn: AttentionWork,
    blocks: jax.Array,
    *,
    span: int,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> jax.Array:
    (requests, rows), (_, heads, dim) = turn.places.shape, q.shape
    kv_heads, block_pages = pages.shape[2] // 2, span // pages.shape[1]
    sharing = heads // kv_heads
    # The heads that share a KV head become more queries of it.
    queries = _take(q, turn.places).reshape(requests, rows, kv_heads, sharing, dim).swapaxes(1, 2)
    own = jnp.repeat(turn.positions, sharing, axis=1)[:, None, :, None]

    def block(index: jax.Array) -> Block:
        columns = index * block_pages + jnp.arange(block_pages, dtype=jnp.uint32)
        numbers = _unsigned(_take(page_table, (turn.requests[:, None], columns)))
        keys = index.astype(jnp.int32) * span + jnp.arange(span)
        visible = (own >= keys) & (own - keys < window) if window else own >= keys
        if bidirectional_ends is not None and turn.ends is not None and turn.shifts is not None:
            # Right for the keys in flight. Those that a query may see ahead always are.
            theirs = bidirectional_ends.at[keys + turn.shifts].get(mode="fill", fill_value=0) - turn.shifts
            ends = jnp.repeat(turn.ends, sharing)[:, None]
            visible |= (own < keys) & (keys < ends) & (theirs == ends)
        # Head by head, straight into the order that the products take. Whole pages would be copied twice.
        parts = 2 * np.arange(kv_heads, dtype=np.uint32)[:, None]
        stored = (_take(pages, (numbers[:, None], slice(None), parts + part)) for part in (0, 1))
        k, v = (from_stored(each, q.dtype).reshape(requests, kv_heads, span, dim) for each in stored)
        return k, v, visible

    mixed = blockwise_attention(
        queries.reshape(requests, kv_heads, -1, dim), block, blocks[0], blocks[1], scale, soft_cap
    )
    return mixed.reshape(queries.shape).swapaxes(1, 2).reshape(requests, rows, heads, dim)


def _take(array: jax.Array, index: Any) -> jax.Array:
    """XLA clamps an index that is past the end, so JAX need not."""
    return array.at[index].get(mode="promise_in_bounds")


def _unsigned(indices: jax.Array) -> jax.Array:
    """JAX would wrap a signed one around at each use."""
    return indices.astype(jnp.uint32)


BLOCK = 256


def tile_attention(q: jax.Array, k: jax.Array, v: jax.Array, *, scale: float) -> jax.Array:
    """Each of [tiles, patches, heads, dim] attends within its tile."""

    def attend(operands: Block) -> jax.Array:
        queries, keys, values = operands
        scores = matmul("...qd,...kd->...qk", queries, keys) * (scale if narrow else 1)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed = matmul("...qk,...kd->...qd", weights.astype(values.dtype), values)
        return (mixed / weights.sum(-1, keepdims=True)).astype(values.dtype)

    tiles, patches, heads, dim = q.shape
    if not (narrow := q.dtype != jnp.float32):  # there are fewer queries than scores, but bfloat16 would round them
        q = q * scale
    # A head at a time, so that the scores stay in a CPU's cache.
    mixed = jax.lax.map(attend, tuple(x.swapaxes(1, 2).reshape(-1, patches, dim) for x in (q, k, v)))
    return mixed.reshape(tiles, heads, patches, dim).swapaxes(1, 2)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, scale: float) -> jax.Array:
    """Each of [1, patches, heads, dim] attends within its segment. A segment's patches lie together."""
    _, patches, heads, dim = q.shape
    size = math.gcd(patches, BLOCK)
    queries, keys, values = (x.reshape(-1, size, heads, dim).swapaxes(1, 2) for x in (q, k, v))
    segments = segments.reshape(-1, size)
    lowest, highest = segments.min(1), segments.max(1)

    def attend(own: jax.Array) -> jax.Array:
        def block(other: jax.Array) -> Block:
            return keys[other], values[other], segments[own][:, None] == segments[other]

        near = (lowest <= highest[own]) & (highest >= lowest[own])
        return blockwise_attention(queries[own], block, near.argmax(), len(near) - near[::-1].argmax(), scale)

    return jax.lax.map(attend, jnp.arange(len(queries))).swapaxes(1, 2).reshape(q.shape)
