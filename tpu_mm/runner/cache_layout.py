"""From what each layer says of its cache to the arrays that hold it."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from tpu_mm.errors import OptionError
from tpu_mm.kernels.cross_attention import CROSS_PAGE_AXES, CrossPages, cross_page_shape
from tpu_mm.kernels.page_types import PAGE_AXES
from tpu_mm.kernels.sharding import MESH_AXES
from tpu_mm.layers.kv_cache import AttentionSpec, CrossAttentionSpec, RecurrentSpec, StateSpec
from tpu_mm.layers.linear import Axes, ParamSource
from tpu_mm.models.interfaces import Model
from tpu_mm.runner.weight_layout import WeightLayout, arrange_heads
from tpu_mm.scheduling.cache_groups import CROSS_ATTENTION, RECURRENT, CacheGroup


class CacheArray(NamedTuple):
    """An array with a page of its group at each index of its first axis."""

    group: CacheGroup
    page_shape: tuple[int, ...]  # over all the devices
    dtype: str
    axes: Axes  # the first is the pages'

    def bytes_per_page(self, tp_size: int) -> int:
        """On one device."""
        num_shards = tp_size if any(MESH_AXES[axis] for axis in self.axes) else 1
        return math.prod(self.page_shape) * jnp.dtype(self.dtype).itemsize // num_shards


CacheArrays = tuple[tuple[CacheArray, ...], ...]  # each layer's. One that shares a cache or cross-attends has none


class CrossAttentionLayout(NamedTuple):
    """The cross-attention group. Its arrays are the encoder cache, which the encode graphs write."""

    arrays: dict[int, CrossPages]  # by layer: a `CacheArray` for the keys, and one for the values
    page_size: int  # an item's embeddings
    max_items: int | None  # in a prompt, if the model has a limit


def cache_arrays(model: Model, layout: WeightLayout, *, page_size: int, dtype: str, fp8: bool) -> CacheArrays:
    page_layout = layout.backend.page_layout

    def kv_pages(spec: AttentionSpec) -> CacheArray:
        num_kv_heads = len(arrange_heads(spec.heads, layout.tp_size, page_layout)["kv_heads"])
        page_shape = page_layout.page_shape(
            page_size=page_size,
            num_kv_heads=num_kv_heads,
            head_dim=spec.heads.dim,
            bidirectional=model.max_span_tokens > 0 and spec.sees_spans,
        )
        # Most of what Whisper's steps read is the audio's keys and values, so fp8 rounds only those.
        in_fp8 = fp8 and not model.is_encoder_decoder
        if in_fp8:
            heads_per_device = num_kv_heads // layout.tp_size
            _check_fp8(heads_per_device, page_layout.fp8_kv_heads(heads_per_device, page_shape))
        return CacheArray(CacheGroup(spec.window or 0), page_shape, page_layout.page_dtype(dtype, in_fp8), PAGE_AXES)

    def states(spec: StateSpec) -> CacheArray:
        padded = layout.padded(ParamSource(spec.shape, axes=spec.axes, heads=spec.heads))
        return CacheArray(RECURRENT, padded.shape, spec.dtype or dtype, (None, *spec.axes))

    by_spec: dict[object, tuple[CacheArray, ...]] = {}
    for spec in dict.fromkeys(model.decoder.cache_specs):
        if isinstance(spec, AttentionSpec):
            by_spec[spec] = (kv_pages(spec),)
        elif isinstance(spec, RecurrentSpec):
            by_spec[spec] = tuple(map(states, spec.states))
        else:
            by_spec[spec] = ()
    return tuple(by_spec[spec] for spec in model.decoder.cache_specs)


def cross_attention_layout(
    model: Model, layout: WeightLayout, *, page_size: int, dtype: str, fp8: bool
) -> CrossAttentionLayout:
    page_layout = layout.backend.page_layout
    arrays = {}
    for index, spec in enumerate(model.decoder.cache_specs):
        if isinstance(spec, CrossAttentionSpec):
            num_kv_heads = len(arrange_heads(spec.heads, layout.tp_size, page_layout)["kv_heads"])
            page_shape = cross_page_shape(page_size=page_size, num_kv_heads=num_kv_heads, head_dim=spec.heads.dim)
            array = CacheArray(CROSS_ATTENTION, page_shape, page_layout.page_dtype(dtype, fp8), CROSS_PAGE_AXES)
            arrays[index] = CrossPages(keys=array, values=array)
    (encoder,) = model.encoders.values()
    return CrossAttentionLayout(arrays, page_size, encoder.max_items)


def _check_fp8(num_kv_heads: int, num_padded_heads: int) -> None:
    if num_padded_heads != num_kv_heads:
        saving = "nothing" if num_padded_heads >= 2 * num_kv_heads else "little"
        raise OptionError(
            f"--kv-cache-dtype fp8 would save {saving} here: each device holds {num_kv_heads} of the KV heads, and "
            f"the TPU's attention kernel needs that padded to {num_padded_heads} in fp8; leave it out, or change "
            "--tensor-parallel-size"
        )
