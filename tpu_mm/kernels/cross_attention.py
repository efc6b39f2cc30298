"""Cross-attention in plain XLA, for any device: write an item's keys and values once, and attend over them.

A page holds one item, in blocks that each lie in one piece. So the loops slice, and never gather. They run over the
requests that have items, and over the blocks that their tokens see.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_mm.kernels.attention_metadata import CrossAttentionMetadata
from tpu_mm.kernels.attention_xla import PREFILL_TILE, KVBlock, blockwise_attention
from tpu_mm.kernels.page_types import LANES, from_stored, round_up, to_stored
from tpu_mm.kernels.sharding import partition_spec, per_device

CROSS_PAGE_AXES = (None, None, None, "kv_heads")
MAX_KEY_BLOCK = 512  # a larger block would read more of an item's padding
KEYS = 0  # on a page's first axis
VALUES = 1


def cross_page_shape(*, page_size: int, num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """[keys or values, blocks, kv heads, keys in a block, dim], for an item of `page_size` embeddings."""
    num_blocks = -(-page_size // MAX_KEY_BLOCK)
    block_size = round_up(-(-page_size // num_blocks), LANES)
    return 2, num_blocks, num_kv_heads, block_size, head_dim


def write_cross_pages(
    pages: jax.Array,  # [pages, *cross_page_shape]
    k: jax.Array,  # [items * page size, kv heads, dim]
    v: jax.Array,
    page_numbers: jax.Array,  # [items] padding's is past the end
) -> jax.Array:
    """A page is written whole, so nothing stays of its last item: no mask would stop a NaN there."""
    _, _, num_blocks, num_kv_heads, block_size, head_dim = pages.shape
    num_items = len(page_numbers)
    by_item = jnp.stack([operand.reshape(num_items, -1, num_kv_heads, head_dim) for operand in (k, v)], axis=1)
    padding = num_blocks * block_size - by_item.shape[2]
    padded = jnp.pad(by_item, ((0, 0), (0, 0), (0, padding), (0, 0), (0, 0)))
    blocks = padded.reshape(num_items, 2, num_blocks, block_size, num_kv_heads, head_dim).swapaxes(3, 4)
    return pages.at[page_numbers].set(to_stored(blocks, pages.dtype), mode="drop")


def sharded_cross_attention(
    mesh: Mesh, q: jax.Array, pages: jax.Array, *metadata_fields: jax.Array, scale: float
) -> jax.Array:
    """A marker's operands are flat."""
    query_spec = partition_spec((None, "query_heads"))
    attend = per_device(
        mesh,
        partial(cross_attention, scale=scale),
        in_specs=(query_spec, partition_spec(CROSS_PAGE_AXES), PartitionSpec()),
        out_specs=query_spec,
    )
    output: jax.Array = attend(q, pages, CrossAttentionMetadata(*metadata_fields))
    return output


def cross_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, *cross_page_shape]
    metadata: CrossAttentionMetadata,
    *,
    scale: float,
) -> jax.Array:
    """It runs the prefills, and then the decodes. A token that sees no item gets zeros."""
    step = _CrossStep(q, pages, metadata, scale)
    has_items = metadata.num_real_keys[:, 0] > 0
    query_lens = jnp.where(has_items, jnp.diff(metadata.query_start_loc), 0)
    output = jnp.zeros_like(q)
    if len(q) > 1:
        output = step.attend_all(jnp.where(query_lens > 1, query_lens, 0), min(len(q), PREFILL_TILE), output)
    output = step.attend_all(jnp.where(query_lens == 1, 1, 0), 1, output)
    sees_an_item = metadata.first_item < metadata.end_item
    return jnp.where(sees_an_item[:, None, None], output, 0)


class _Place(NamedTuple):
    run: jax.Array
    offset: jax.Array


def _locate(index: jax.Array, run_lengths: jax.Array) -> _Place:
    """Where an index falls among runs that lie end to end."""
    is_passed = jnp.cumsum(run_lengths) <= index
    return _Place(run=is_passed.sum(), offset=index - jnp.where(is_passed, run_lengths, 0).sum())


@dataclass(frozen=True)
class _CrossStep:
    """The operands of `cross_attention`, and its stages."""

    q: jax.Array
    pages: jax.Array
    metadata: CrossAttentionMetadata
    scale: float

    def attend_all(self, query_lens: jax.Array, tile_size: int, output: jax.Array) -> jax.Array:
        """Fill in the rows of `output` for the requests whose length is not 0, a tile of queries at a time."""
        num_tiles = -(-query_lens // tile_size)  # [requests]

        def attend_tile(index: jax.Array, output: jax.Array) -> jax.Array:
            request, tile = _locate(index, num_tiles)
            offsets = tile * tile_size + jnp.arange(tile_size)
            # The rows past the request's end repeat its last token, so they need no block of their own.
            token_indices = self.metadata.query_start_loc[request] + jnp.minimum(offsets, query_lens[request] - 1)
            return output.at[token_indices].set(self.attend(request, token_indices))

        return jax.lax.fori_loop(0, num_tiles.sum(), attend_tile, output)

    def attend(self, request: jax.Array, token_indices: jax.Array) -> jax.Array:
        """[rows, heads, dim], for some of one request's tokens."""
        _, _, _, num_kv_heads, block_size, head_dim = self.pages.shape
        num_rows = len(token_indices)
        heads_per_kv = self.q.shape[1] // num_kv_heads
        # The heads that share a KV head become more queries of it.
        queries = self.q[token_indices].reshape(num_rows, num_kv_heads, heads_per_kv, head_dim).swapaxes(0, 1)
        num_seen = self._num_seen_keys(request, token_indices)
        num_blocks = -(-num_seen.max(1) // block_size)  # [items]
        num_seen = jnp.repeat(num_seen, heads_per_kv, axis=1)

        def read_block(index: jax.Array) -> KVBlock:
            item, block = _locate(index, num_blocks)
            page = self.metadata.page_table[request, item]
            key_indices = block * block_size + jnp.arange(block_size)
            return KVBlock(
                keys=from_stored(self.pages[page, KEYS, block], self.q.dtype),
                values=from_stored(self.pages[page, VALUES, block], self.q.dtype),
                visible=key_indices < num_seen[item][:, None],
            )

        output = blockwise_attention(
            queries.reshape(num_kv_heads, -1, head_dim),
            read_block,
            first_block=jnp.int32(0),
            end_block=num_blocks.sum(),
            scale=self.scale,
        )
        return output.reshape(queries.shape).swapaxes(0, 1).reshape(num_rows, -1, head_dim)

    def _num_seen_keys(self, request: jax.Array, token_indices: jax.Array) -> jax.Array:
        """[items, rows]: how many of each item's first keys each token sees."""
        metadata = self.metadata
        items = jnp.arange(metadata.page_table.shape[1])[:, None]
        is_seen = (metadata.first_item[token_indices] <= items) & (items < metadata.end_item[token_indices])
        sees_padding = metadata.sees_padding[token_indices] > 0
        num_keys = jnp.where(sees_padding, metadata.page_size, metadata.num_real_keys[request][:, None])
        return jnp.where(is_seen, num_keys, 0)
