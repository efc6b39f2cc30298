"""The decoder's attention: write this step's keys and values into their pages, then attend over the pages."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as stock

from tpu_mm.kernels.attention_metadata import AttentionMetadata
from tpu_mm.kernels.attention_xla import precision_for, ragged_paged_attention
from tpu_mm.kernels.block_sizes import Workload, tuned_blocks
from tpu_mm.kernels.page_types import FP8, from_stored, has_token_rows, to_stored
from tpu_mm.kernels.row_attention import Lookahead, row_attention

PagedKernel = Callable[..., jax.Array]  # `attend_xla` or `attend_pallas`


def paged_attention(
    q: jax.Array,  # [tokens, heads, dim]
    k: jax.Array,  # [tokens, kv heads, dim]
    v: jax.Array,
    pages: jax.Array,  # [pages, *page shape]
    metadata: AttentionMetadata,
    *,
    kernel: PagedKernel,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    write: bool = True,  # False if an earlier layer has written these keys and values
) -> tuple[jax.Array, jax.Array]:
    """Returns the attention's output and the updated pages."""
    num_tokens, num_kv_heads, head_dim = k.shape
    token_shape = pages.shape[2:]
    padded_dim = math.prod(token_shape) // (2 * num_kv_heads)
    head_padding = ((0, 0), (0, 0), (0, padded_dim - head_dim))

    k, v = _move_non_finite_to_keys(k, v)
    interleaved = jnp.stack([k, v], axis=2).reshape(num_tokens, -1, head_dim)
    new_kv = jnp.pad(interleaved, head_padding).reshape(num_tokens, *token_shape)
    new_kv = to_stored(new_kv, pages.dtype)
    if write:
        by_token = pages.reshape(-1, *token_shape)
        pages = by_token.at[metadata.slot_mapping].set(new_kv, mode="drop").reshape(pages.shape)

    q = jnp.pad(q, head_padding)
    output = kernel(q, pages, metadata, new_kv=new_kv, sm_scale=scale, sliding_window=window, soft_cap=soft_cap)
    return output[..., :head_dim], pages


def _move_non_finite_to_keys(k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Make a token's NaN or infinity reach the tokens that attend to it, and no others.

    A masked value is still multiplied by its weight of 0, and 0 times NaN is NaN. It would reach other requests in the
    same block of queries, and the page's next owner, so it becomes 0. A masked key's score is thrown away, so the key
    can carry the NaN instead. Whoever depends on the token then gets NaN logits and ends with an error, where a zero
    in both would give a wrong answer in silence. JAX's kernel adds its mask to the score, so there the NaN also reaches
    the request's earlier tokens of the same step, and the scheduler retries whoever has borrowed their pages.
    """
    is_finite = jnp.isfinite(k) & jnp.isfinite(v)
    return jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)


def attend_xla(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, *, new_kv: jax.Array, **options: Any
) -> jax.Array:
    """On any device. It reads this step's keys and values from the pages, so it has no use for `new_kv`."""
    return ragged_paged_attention(
        q, pages, **_ragged_batch(metadata), bidirectional_ends=metadata.bidirectional_ends, **options
    )


def attend_pallas(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, *, new_kv: jax.Array, chip: str, **options: Any
) -> jax.Array:
    """On a TPU: with JAX's kernel, or with ours if the pages are laid out for that."""
    kernel = _attend_token_rows if has_token_rows(pages.shape[1:]) else _attend_stock
    with jax.default_matmul_precision(precision_for(q.dtype)):
        return kernel(q, pages, metadata, new_kv, chip, options)


def _attend_stock(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, _: jax.Array, chip: str, options: dict[str, Any]
) -> jax.Array:
    num_query_heads, num_combined_heads = stock.get_min_heads_per_blk(q.shape[1], pages.shape[2], q.dtype, pages.dtype)
    workload = _workload(q, pages, metadata, num_query_heads, num_kv_heads=num_combined_heads // 2)
    blocks = tuned_blocks(chip, workload, q.dtype.itemsize)
    scale = 1.0 if pages.dtype == FP8 else None  # it widens the cache's values only if it is given scales
    output = stock.ragged_paged_attention(
        q,
        pages,
        **_ragged_batch(metadata),
        k_scale=scale,
        v_scale=scale,
        num_kv_pages_per_block=blocks.num_kv_pages,
        num_queries_per_block=blocks.num_queries,
        vmem_limit_bytes=blocks.vmem_limit_bytes,
        **options,
    )
    # It leaves in a padding token's row whatever its memory held.
    is_live = jnp.arange(len(q)) < metadata.query_start_loc[metadata.num_seqs[0]]
    return jnp.where(is_live[:, None, None], output, 0)


def _attend_token_rows(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, new_kv: jax.Array, chip: str, options: dict[str, Any]
) -> jax.Array:
    _, num_heads, head_dim = q.shape
    workload = _workload(q, pages, metadata, num_heads, num_kv_heads=pages.shape[2] // (2 * head_dim))
    if window := options["sliding_window"]:  # this kernel skips the blocks behind the window
        workload = workload._replace(max_model_len=min(workload.max_model_len, window))
    blocks = tuned_blocks(chip, workload, q.dtype.itemsize)
    lookahead = None
    if metadata.bidirectional_ends is not None:
        lookahead = Lookahead(from_stored(new_kv, q.dtype), metadata.bidirectional_ends)
    return row_attention(
        q,
        pages,
        **_ragged_batch(metadata),
        num_kv_pages_per_block=blocks.num_kv_pages,
        vmem_limit_bytes=blocks.vmem_limit_bytes,
        lookahead=lookahead,
        **options,
    )


def _workload(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, num_query_heads: int, *, num_kv_heads: int
) -> Workload:
    num_tokens, _, head_dim = q.shape
    page_size = pages.shape[1]
    return Workload(
        num_query_heads=num_query_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        page_size=page_size,
        num_tokens=num_tokens,
        max_model_len=page_size * metadata.page_table.shape[1],
    )


def _ragged_batch(metadata: AttentionMetadata) -> dict[str, Any]:
    """Under the names that JAX's kernel gives them, which ours take too."""
    return {
        "kv_lens": metadata.seq_lens,
        "page_indices": metadata.page_table,
        "cu_q_lens": metadata.query_start_loc,
        "num_seqs": metadata.num_seqs,
    }
