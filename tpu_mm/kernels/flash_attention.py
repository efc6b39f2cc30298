"""The towers' attention on a TPU: JAX's Pallas flash kernel, fed any patch count and head size."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, SegmentIds
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention as pallas_attention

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
