"""The decoder's attention: write this step's keys and values into their pages, then attend over the pages."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention as pallas_attention

from tpu_mm.kernels.attention_metadata import AttentionMetadata
from tpu_mm.kernels.attention_pallas import Lookahead, row_attention
from tpu_mm.kernels.attention_xla import precision_for, ragged_paged_attention
from tpu_mm.kernels.page_types import FP8, from_stored, has_token_rows, to_stored

QUERY_BLOCK = 32  # tokens that JAX's Pallas kernel takes at a time
KV_BLOCK_BYTES = 2**20  # a Pallas kernel holds two blocks of pages in VMEM, beside their float32 copies
MAX_PAGES_PER_BLOCK = 16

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
    in both would give a wrong answer in silence.
    """
    is_finite = jnp.isfinite(k) & jnp.isfinite(v)
    return jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)


def attend_xla(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, *, new_kv: jax.Array, **options: Any
) -> jax.Array:
    """On any device. It reads this step's keys and values from the pages, so it has no use for `new_kv`."""
    return ragged_paged_attention(
        q,
        pages,
        kv_lens=metadata.seq_lens,
        page_indices=metadata.page_table,
        cu_q_lens=metadata.query_start_loc,
        num_seqs=metadata.num_seqs,
        bidirectional_ends=metadata.bidirectional_ends,
        **options,
    )


def attend_pallas(
    q: jax.Array, pages: jax.Array, metadata: AttentionMetadata, *, new_kv: jax.Array, **options: Any
) -> jax.Array:
    """On a TPU: with JAX's kernel, or with ours if the pages are laid out for that."""
    # JAX's own table of block sizes asks the attached device, and there may be none.
    page_bytes = pages.size // len(pages) * q.dtype.itemsize  # once the kernel has widened it
    pages_per_block = min(KV_BLOCK_BYTES // page_bytes, metadata.page_table.shape[1], MAX_PAGES_PER_BLOCK)
    options["num_kv_pages_per_block"] = max(pages_per_block, 1)

    kernel: Callable[..., jax.Array]
    if has_token_rows(pages.shape[1:]):
        kernel = row_attention
        if metadata.bidirectional_ends is not None:
            options["lookahead"] = Lookahead(from_stored(new_kv, q.dtype), metadata.bidirectional_ends)
    else:
        kernel = pallas_attention
        options["num_queries_per_block"] = min(QUERY_BLOCK, len(q))
        if pages.dtype == FP8:  # it widens the cache's values only if it is given scales
            options.update(k_scale=1.0, v_scale=1.0)

    with jax.default_matmul_precision(precision_for(q.dtype)):
        return kernel(
            q,
            pages,
            kv_lens=metadata.seq_lens,
            page_indices=metadata.page_table,
            cu_q_lens=metadata.query_start_loc,
            num_seqs=metadata.num_seqs,
            **options,
        )
