"""How many keys and queries a paged Pallas kernel takes at a time, from JAX's tuned table.

JAX's own lookup asks the attached device, and there may be none. It also wants an exact entry, and the table has none
for a context over 4,096 tokens, nor for small pages with a long context. So we take the nearest entry's number of keys.
"""

import math
from typing import NamedTuple

from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import TUNED_BLOCK_SIZES

MIB = 2**20
BLOCKS_IN_VMEM = 8  # a kernel holds two blocks of pages, their float32 copies, and the scores
# A request loads whole blocks, however short its context. The table has no step as small as one that only decodes,
# where each token pays for that by itself, so those get the least that it gives a long context.
MIN_TUNED_TOKENS = 512
MAX_KEYS_FOR_FEW_TOKENS = 1024


class Tuning(NamedTuple):
    table: str  # the part of JAX's table for this chip, or for the nearest that it has
    vmem_limit_bytes: int  # at most half of a core's VMEM. XLA keeps the rest


TUNINGS = {
    "v4": Tuning("TPU v5", 8 * MIB),
    "v5e": Tuning("TPU v5", 64 * MIB),
    "v5p": Tuning("TPU v5", 32 * MIB),
    "v6e": Tuning("TPU v6", 64 * MIB),
    "tpu7x": Tuning("TPU v6", 32 * MIB),
}
DEFAULT_VMEM_LIMIT = 16 * MIB  # the compiler's own on the oldest chips, which we never lower


class Workload(NamedTuple):
    """A key of JAX's table, less its two dtypes. The heads are those that the kernel takes at a time."""

    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    num_tokens: int
    max_model_len: int


class PagedBlocks(NamedTuple):
    num_kv_pages: int
    num_queries: int
    vmem_limit_bytes: int | None


def tuned_blocks(chip: str, workload: Workload, itemsize: int) -> PagedBlocks:
    """`itemsize` is that of the queries, to which the kernel widens the pages."""
    tuning = TUNINGS[chip]
    table = {Workload(*key[2:]): sizes for key, sizes in TUNED_BLOCK_SIZES[tuning.table].items()}
    nearest = min(table, key=lambda entry: _distance(entry, workload))
    num_tuned_pages, num_queries = table[nearest]

    token_bytes = 2 * workload.num_kv_heads * workload.head_dim * itemsize
    max_keys = tuning.vmem_limit_bytes // BLOCKS_IN_VMEM // token_bytes
    if workload.num_tokens < MIN_TUNED_TOKENS:
        max_keys = min(max_keys, MAX_KEYS_FOR_FEW_TOKENS)
    num_keys = min(num_tuned_pages * nearest.page_size, max_keys, workload.max_model_len)
    return PagedBlocks(
        num_kv_pages=max(num_keys // workload.page_size, 1),
        num_queries=min(num_queries, workload.num_tokens),
        vmem_limit_bytes=tuning.vmem_limit_bytes if tuning.vmem_limit_bytes > DEFAULT_VMEM_LIMIT else None,
    )


def _distance(entry: Workload, workload: Workload) -> list[float]:
    """The ratios between the two, with the one that matters most first."""
    fields = ("max_model_len", "num_kv_heads", "num_query_heads", "num_tokens", "page_size")
    return [abs(math.log2(getattr(entry, field) / getattr(workload, field))) for field in fields]
