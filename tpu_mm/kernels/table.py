"""Which kernel fills which marker."""

from functools import partial

from precompile.graph import Kernels
from tpu_mm.kernels.linear import linear
from tpu_mm.kernels.paged_attention import paged_attention
from tpu_mm.kernels.tower_attention import packed_attention, tile_attention


def kernels(tpu: bool) -> Kernels:
    return {
        "paged_attention": partial(paged_attention, tpu=tpu),
        "tile_attention": partial(tile_attention, tpu=tpu),
        "packed_attention": packed_attention,
        "linear": partial(linear, tpu=tpu),
    }
