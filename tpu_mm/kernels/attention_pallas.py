"""Attention in Pallas, for TPUs: over KV pages, and in towers.

A token's keys and values lie side by side in one row of its page, so a head is a slice of whole lanes. A span runs in
one step, so what a token sees ahead is read from the step's own rows, and only as far as its span's end.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, SegmentIds
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention as pallas_attention

QUERY_BLOCK = 16
AHEAD_BLOCK = 128  # tokens in flight
FAR_BELOW = -1e30  # any score
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def row_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, page size, kv heads x 2 x dim]
    kv_lens: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    count: jax.Array,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    num_kv_pages_per_block: int,
    ahead: tuple[jax.Array, jax.Array] | None = None,  # the step's rows, and each token's horizon
) -> jax.Array:
    tokens, heads, dim = q.shape
    kv_heads, blocks = pages.shape[-1] // (2 * dim), pl.cdiv(tokens, QUERY_BLOCK)
    group = heads // kv_heads
    rows = kv_heads, QUERY_BLOCK * group  # for each KV head, a row for each token and query head
    padded = jnp.pad(q, ((0, blocks * QUERY_BLOCK - tokens), (0, 0), (0, 0)))
    queries = padded.reshape(-1, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    block = pl.BlockSpec((*rows, dim), lambda index, *_: (0, index, 0))
    scalars, inputs, specs = [kv_lens, page_table, starts, count], [queries, pages], [block, IN_HBM]
    scratch = [
        pltpu.VMEM((2, num_kv_pages_per_block, *pages.shape[1:]), pages.dtype),
        pltpu.SemaphoreType.DMA((2,)),
        *(pltpu.VMEM((*rows, width), jnp.float32) for width in (1, 1, dim)),
    ]
    if ahead:
        fresh, bidirectional_ends = ahead
        of_queries = jnp.pad(bidirectional_ends, (0, len(padded) - tokens))
        of_keys = jnp.pad(bidirectional_ends, (0, -tokens % AHEAD_BLOCK)).reshape(-1, 1, AHEAD_BLOCK)
        fresh = jnp.pad(fresh, ((0, -tokens % AHEAD_BLOCK), (0, 0))).reshape(len(of_keys), AHEAD_BLOCK, -1)
        scalars.append(of_queries.reshape(blocks, -1).max(1))
        inputs += [of_queries.repeat(group)[:, None], of_keys, fresh]
        whole = pl.BlockSpec(of_keys.shape, lambda *_: (0, 0, 0))
        specs += [pl.BlockSpec((rows[1], 1), lambda index, *_: (index, 0)), whole, IN_HBM]
        scratch.append(pltpu.VMEM(fresh.shape[1:], fresh.dtype))

    def kernel(*refs: Any) -> None:
        given = iter(refs)
        groups = [list(islice(given, len(each))) for each in (scalars, inputs, [block], scratch)]
        _kernel(*groups, scale=sm_scale, window=sliding_window, soft_cap=soft_cap)

    grid = pltpu.PrefetchScalarGridSpec(len(scalars), (blocks,), specs, block, scratch)
    result = jax.ShapeDtypeStruct(queries.shape, q.dtype)
    mixed = pl.pallas_call(kernel, result, grid_spec=grid, name="row_ragged_paged_attention")(*scalars, *inputs)
    return mixed.reshape(kv_heads, -1, group, dim).swapaxes(0, 1).reshape(padded.shape)[:tokens]


def _kernel(*groups: list[Any], scale: float, window: int | None, soft_cap: float | None) -> None:
    """One block of tokens, whichever requests they belong to. A block of pages loads while the one before is used."""
    (kv_lens, page_table, starts, count, *furthest), (queries, pages, *ahead), (output,), scratch = groups
    buffers, semaphores, largest, total, mixed, *fresh_buffer = scratch
    (kv_heads, rows, dim), (_, block_pages, page_size, _) = queries.shape, buffers.shape
    span, first_token = block_pages * page_size, pl.program_id(0) * QUERY_BLOCK
    token = first_token + jax.lax.broadcasted_iota(jnp.int32, (rows, 1), 0) // (rows // QUERY_BLOCK)
    largest[...] = jnp.full_like(largest, FAR_BELOW)
    total[...], mixed[...] = jnp.zeros_like(total), jnp.zeros_like(mixed)

    def loads(request: Any, block: Any) -> list[Any]:
        last = (kv_lens[request] - 1) // page_size
        numbers = (page_table[request, jnp.minimum(block * block_pages + n, last)] for n in range(block_pages))
        return [
            pltpu.make_async_copy(pages.at[number], buffers.at[block % 2, n], semaphores.at[block % 2])
            for n, number in enumerate(numbers)
        ]

    def start(request: Any, block: Any) -> None:
        for load in loads(request, block):
            load.start()

    def attend(request: Any, block: Any) -> None:
        for load in loads(request, block):
            load.wait()
        length, end = kv_lens[request], starts[request + 1]
        distance = token + length - end - block * span - jax.lax.broadcasted_iota(jnp.int32, (rows, span), 1)
        visible = (token >= starts[request]) & (token < end) & (distance >= 0)
        if window:
            visible &= distance < window
        written = block * span + jax.lax.broadcasted_iota(jnp.int32, (span, dim), 0) < length

        def part(index: int) -> jax.Array:
            stored = buffers[block % 2, :, :, index * dim : (index + 1) * dim].astype(jnp.float32)
            return jnp.where(written, stored.reshape(span, dim), 0).astype(queries.dtype)

        add(part, visible)

    def add(part: Callable[[int], jax.Array], visible: jax.Array) -> None:
        """`part` gives a block's keys and values, head by head."""
        for head in range(kv_heads):
            scores = jnp.einsum("qd,kd->qk", queries[head], part(2 * head), preferred_element_type=jnp.float32) * scale
            scores = jnp.where(visible, soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores, FAR_BELOW)
            top = jnp.maximum(largest[head], scores.max(1, keepdims=True))
            weights, kept = jnp.where(visible, jnp.exp(scores - top), 0), jnp.exp(largest[head] - top)
            added = jnp.dot(weights.astype(queries.dtype), part(2 * head + 1), preferred_element_type=jnp.float32)
            largest[head], total[head] = top, kept * total[head] + weights.sum(1, keepdims=True)
            mixed[head] = kept * mixed[head] + added

    @pl.loop(0, count[0])
    def each_request(request: Any) -> None:
        low, high = (
            jnp.maximum(starts[request], first_token),
            jnp.minimum(starts[request + 1], first_token + QUERY_BLOCK),
        )
        offset = kv_lens[request] - starts[request + 1]  # from a token's place in the step to its position

        @pl.when(low < high)
        def if_it_has_tokens_here() -> None:
            first = jnp.maximum(low + offset - window + 1, 0) // span if window else 0
            end = pl.cdiv(high + offset, span)
            start(request, first)

            @pl.loop(first, end)
            def each_block(block: Any) -> None:
                pl.when(block + 1 < end)(partial(start, request, block + 1))
                attend(request, block)

    if ahead:
        (of_queries, of_keys, fresh), (buffer,) = ahead, fresh_buffer

        @pl.loop(first_token // AHEAD_BLOCK, pl.cdiv(furthest[0][pl.program_id(0)], AHEAD_BLOCK))
        def each_block_ahead(block: Any) -> None:
            load = pltpu.make_async_copy(fresh.at[block], buffer, semaphores.at[0])
            load.start()
            load.wait()
            key = block * AHEAD_BLOCK + jax.lax.broadcasted_iota(jnp.int32, (rows, AHEAD_BLOCK), 1)
            visible = (token < key) & (key < of_queries[...]) & (of_keys[block] == of_queries[...])
            add(lambda index: buffer[:, index * dim : (index + 1) * dim], visible)

    output[...] = (mixed[...] / jnp.maximum(total[...], 1)).astype(output.dtype)  # only padding's total is below 1


LANES = 128  # a block of patches is a multiple of this, and so is a larger head
LARGEST_BLOCK = 640  # CLIP's 577 patches make one block, whose float32 scores fit VMEM
PADDING = -1  # a segment of its own, so that no patch sees it


def flash_attention(
    q: jax.Array,  # [tiles, patches, heads, dim]
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None = None,  # [patches]; without them, a patch sees its whole tile
    *,
    scale: float,
) -> jax.Array:
    tiles, patches, _, dim = q.shape
    blocks = -(-patches // LARGEST_BLOCK)
    block = -(-patches // (blocks * LANES)) * LANES
    extra = blocks * block - patches
    widen = ((0, 0), (0, 0), (0, extra), (0, -dim % LANES if dim > LANES else 0))
    operands = [jnp.pad(x.swapaxes(1, 2), widen) for x in (q, k, v)]

    segment_ids = None
    if segments is not None or extra:
        ids = jnp.zeros(patches, jnp.int32) if segments is None else segments
        ids = jnp.tile(jnp.pad(ids, (0, extra), constant_values=PADDING), (tiles, 1))
        segment_ids = SegmentIds(ids, ids)
    sizes = BlockSizes(block_q=block, block_k_major=block, block_k=block, block_b=1)
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        mixed = pallas_attention(*operands, segment_ids=segment_ids, sm_scale=scale, block_sizes=sizes)
    return mixed[:, :, :patches, :dim].swapaxes(1, 2)
