"""Which kernel fills which marker."""

from functools import partial

import jax

from precompile.graph import Kernels
from tpu_mm.kernels.paged_attention import paged_attention
from tpu_mm.kernels.softmax import matmul
from tpu_mm.kernels.tower_attention import packed_attention, tile_attention


def float32_matmul(x: jax.Array, weight: jax.Array, *, transposed: bool) -> jax.Array:
    """PyTorch can only say this by upcasting the weight."""
    return matmul("ri,oi->ro" if transposed else "ri,io->ro", x, weight)


def kernels(tpu: bool) -> Kernels:
    return {
        "paged_attention": partial(paged_attention, tpu=tpu),
        "tile_attention": partial(tile_attention, tpu=tpu),
        "packed_attention": packed_attention,
        "float32_matmul": float32_matmul,
    }
