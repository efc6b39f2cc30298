"""A tower's attention on a TPU, with JAX's own Pallas kernels.

The flash kernel scores every query against every key that it is given, whatever their segments. So it gets whole tiles,
or a band of keys for each block of windows. Packed images go to the splash kernel, which skips blocks.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from tpu_mm.kernels.attention_xla import own_blocks, precision_for
from tpu_mm.kernels.page_types import LANES, round_up

MAX_TILE_BLOCK = 640  # CLIP's 577 patches make one block, whose float32 scores fit VMEM
MAX_PACKED_BLOCK = 512  # a skipped block still costs a step of the kernel's grid, so smaller ones would not pay
MAX_BANDED_WINDOW = 128  # patches. A longer window is packed as an image is
MAX_BANDS_PER_STEP = 8
PADDING_SEGMENT = -1  # a segment of its own, so that no patch attends to it

# The values of `MaskInfo.block_mask`. Segment ids apply within a block that runs.
SKIP_BLOCK = 0
RUN_BLOCK = 2


def tower_attention_pallas(
    q: jax.Array,  # [tiles, patches, heads, dim]
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None = None,  # [patches] of one tile; without them, a patch attends to its whole tile
    *,
    scale: float,
    window: int | None = None,  # the most patches in a segment other than the padding, if that is known
) -> jax.Array:
    _, num_patches, _, head_dim = q.shape
    q, k, v = (operand.swapaxes(1, 2) for operand in (q, k, v))  # [tiles, heads, patches, dim]
    with jax.default_matmul_precision(precision_for(q.dtype)):
        if segments is None:
            output = _within_tiles(q, k, v, scale)
        elif window and window <= MAX_BANDED_WINDOW:
            output = _within_windows(q, k, v, segments, scale, window)
        else:
            output = _within_segments(q, k, v, segments, scale)
    return output[:, :, :num_patches, :head_dim].swapaxes(1, 2)


def _within_tiles(q: jax.Array, k: jax.Array, v: jax.Array, scale: float) -> jax.Array:
    num_tiles, _, num_patches, _ = q.shape
    block_size = _even_block_size(num_patches, MAX_TILE_BLOCK)
    padding = -num_patches % block_size
    segment_ids = None
    if padding:
        segments = _pad_segments(jnp.zeros(num_patches, jnp.int32), after=padding)
        segments = jnp.tile(segments, (num_tiles, 1))
        segment_ids = flash.SegmentIds(q=segments, kv=segments)
    q, k, v = (_pad_patches(operand, after=padding) for operand in (q, k, v))
    block_sizes = flash.BlockSizes(block_q=block_size, block_k_major=block_size, block_k=block_size, block_b=1)
    return flash.flash_attention(q, k, v, segment_ids=segment_ids, sm_scale=scale, block_sizes=block_sizes)


def _within_windows(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float, window: int
) -> jax.Array:
    """A window may lie across two blocks of queries, so a block's band has a margin of keys on each side."""
    num_patches = q.shape[2]
    padding = -num_patches % LANES
    margin = round_up(window - 1, LANES // 2)
    band_size = LANES + 2 * margin
    num_bands = pl.cdiv(num_patches, LANES)

    def cut_patches(operand: jax.Array, margin: int) -> jax.Array:
        """[1, heads, patches, dim] -> [bands, heads, patches in a band, dim]"""
        padded = _pad_patches(operand, before=margin, after=padding + margin)[0]
        return _bands(padded.swapaxes(0, 1), num_bands).swapaxes(1, 2)

    def cut_segments(margin: int) -> jax.Array:
        return _bands(_pad_segments(segments, before=margin, after=padding + margin), num_bands)

    bands_per_step = max(count for count in range(1, MAX_BANDS_PER_STEP + 1) if num_bands % count == 0)
    output = flash.flash_attention(
        cut_patches(q, margin=0),
        cut_patches(k, margin),
        cut_patches(v, margin),
        segment_ids=flash.SegmentIds(q=cut_segments(margin=0), kv=cut_segments(margin)),
        sm_scale=scale,
        block_sizes=flash.BlockSizes(block_q=LANES, block_k_major=band_size, block_k=band_size, block_b=bands_per_step),
    )
    _, num_heads, _, head_dim = output.shape
    return output.swapaxes(0, 1).reshape(1, num_heads, -1, head_dim)


def _bands(array: jax.Array, num_bands: int) -> jax.Array:
    """[patches, ...] -> [bands, patches in a band, ...]. Each band starts one block after the one before it."""
    blocks = array.reshape(-1, LANES, *array.shape[1:])
    blocks_per_band = len(blocks) - num_bands + 1
    return jnp.concatenate([blocks[start : start + num_bands] for start in range(blocks_per_band)], axis=1)


def _within_segments(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, scale: float) -> jax.Array:
    """A block of queries meets only the blocks of keys that share a segment with it."""
    _, _, num_patches, head_dim = q.shape
    block_size = _even_block_size(num_patches, MAX_PACKED_BLOCK)
    padding = -num_patches % block_size
    segments = _pad_segments(segments, after=padding)
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)  # this kernel takes no scale
    widths = ((0, 0), (0, padding), (0, -head_dim % LANES))
    q, k, v = (jnp.pad(operand[0], widths) for operand in (q, k, v))

    first_blocks, end_blocks = own_blocks(segments.reshape(-1, block_size))
    key_blocks = jnp.arange(len(first_blocks))
    # A skipped step names the nearest block that runs, so nothing is loaded for it.
    loaded_blocks = jnp.clip(key_blocks, first_blocks[:, None], end_blocks[:, None] - 1)
    mask_info = MaskInfo(
        data_next=loaded_blocks[None],
        mask_next=None,
        block_mask=jnp.where(loaded_blocks == key_blocks, RUN_BLOCK, SKIP_BLOCK)[None],
        partial_mask_blocks=None,
        q_sequence=None,
    )
    kernel = splash.SplashAttentionKernel(
        mask_info,
        dq_mask_info=None,
        dkv_mask_info=None,
        is_mqa=False,
        block_sizes=splash.BlockSizes(block_q=block_size, block_kv=block_size),
        save_residuals=False,
        mask_value=splash.DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        mask_function=None,
        interpret=False,
    )
    output = kernel(q, k, v, splash.SegmentIds(q=segments, kv=segments))
    return jnp.expand_dims(output, 0)  # type: ignore[arg-type]


def _even_block_size(num_patches: int, largest: int) -> int:
    """The multiple of the lanes that covers the patches with the fewest blocks, and then with the least padding."""
    num_blocks = pl.cdiv(num_patches, largest)
    return round_up(pl.cdiv(num_patches, num_blocks), LANES)


def _pad_patches(operand: jax.Array, *, before: int = 0, after: int) -> jax.Array:
    """The flash kernel also wants a head that is wider than the lanes in multiples of them."""
    head_dim = operand.shape[-1]
    head_padding = -head_dim % LANES if head_dim > LANES else 0
    return jnp.pad(operand, ((0, 0), (0, 0), (before, after), (0, head_padding)))


def _pad_segments(segments: jax.Array, *, before: int = 0, after: int) -> jax.Array:
    return jnp.pad(segments, (before, after), constant_values=PADDING_SEGMENT)
