"""Pads a model's weights, splits them over the devices and puts them there.

A model's code takes its sizes from its weights, so it never learns of this.

A file stores a matrix row by row, so a share of its columns cannot be read by itself. On several hosts, each device
gets a share of such a matrix's rows, and a `regroup` graph then trades them for columns.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from precompile.graph import Graph
from precompile.target import AXIS, Target
from tpu_mm.kernels.backend import MESH_AXES, spec
from tpu_mm.kernels.paged_attention import tileable
from tpu_mm.layers.linear import ZERO, Axes, Heads, Linear, ParamSource, param_sources, quantize
from tpu_mm.loader.weights import READERS, Weights
from tpu_mm.models.interfaces import Model
from tpu_mm.models.names import DECODER


class DeviceTensor(NamedTuple):
    """An array on the devices."""

    shape: tuple[int, ...]
    axes: Axes
    dtype: str | None  # None for the model's
    sources: tuple[str, ...]  # the parameters that it is made from


class WeightLayout:
    def __init__(self, model: Model, tp_size: int, tpu: bool, int8: bool = False) -> None:
        self.tp_size, self.tpu, self.int8 = tp_size, tpu, int8
        self.param_sources = {name: self._padded(recipe) for name, recipe in param_sources(model).items()}
        self.kv_heads = len(arrange_heads(model.decoder.heads, tp_size, tpu)["kv_heads"])
        self.tensors = {
            name: DeviceTensor(each.shape, each.axes, None, (name,)) for name, each in self.param_sources.items()
        }
        for name, module in model.named_modules():
            if int8 and isinstance(module, Linear):
                self._quantise(name)
            elif not (int8 or tpu) and tp_size == 1 and name.startswith(DECODER) and hasattr(module, "packed_modules"):
                self._join([f"{name}.{part}" for part in getattr(module, "packed_modules")])  # noqa: B009

    def share(self, array: ParamSource | DeviceTensor) -> tuple[int, ...]:
        """The shape of one device's part."""
        split = split_axis(array)
        return tuple(size // self.tp_size if axis == split else size for axis, size in enumerate(array.shape))

    def bytes_per_device(self, dtype: str, names: Iterable[str] | None = None) -> int:
        arrays = self.tensors.values() if names is None else map(self.tensors.__getitem__, names)
        return sum(math.prod(self.share(each)) * jnp.dtype(each.dtype or dtype).itemsize for each in arrays)

    def bytes_per_token(self, dtype: str) -> int:
        """What a device must read for a decode step: the decoder, less the tables that it only looks rows up in."""
        tied = not any(name.startswith(f"{DECODER}lm_head.") for name in self.tensors)
        tables = ("embed_positions", "extra_tokens") if tied else ("embed_positions", "extra_tokens", "embed_tokens")
        read = (name for name in self.tensors if name.startswith(DECODER) and name.split(".")[1] not in tables)
        return self.bytes_per_device(dtype, read)

    def _quantise(self, product: str) -> None:
        """The scales are split as the matrix is. Where that is by columns, each device gets a column of them."""
        matrix = self.tensors.pop(f"{product}.weight")
        columns = self.tp_size if split_axis(matrix) == 1 else 1
        self.tensors[f"{product}.int8"] = matrix._replace(dtype="int8")
        self.tensors[f"{product}.scales"] = matrix._replace(shape=(matrix.shape[0], columns), dtype="float32")

    def _join(self, products: list[str]) -> None:
        """A CPU's threads meet after each product, which costs a small model's decode step as much as a tenth."""
        parts = [self.tensors.pop(f"{product}.weight") for product in products]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        self.tensors[f"{products[0]}.joined"] = DeviceTensor(
            shape, parts[0].axes, None, tuple(part.sources[0] for part in parts)
        )

    def _padded(self, recipe: ParamSource) -> ParamSource:
        select = dict(recipe.select)
        for axis, (name, size) in enumerate(zip(recipe.axes, recipe.shape)):
            if name and MESH_AXES[name]:
                indices = _selection(name, size, recipe.heads, self.tp_size, self.tpu)
                if len(indices) > size:
                    published = recipe.select.get(axis, np.arange(size))
                    select[axis] = np.where(indices == ZERO, ZERO, published[indices])
        return replace(recipe, select=select)


def split_axis(array: ParamSource | DeviceTensor) -> int | None:
    return next((axis for axis, name in enumerate(array.axes) if MESH_AXES[name]), None)


def arrange_heads(heads: Heads, tp_size: int, tpu: bool) -> dict[str, np.ndarray]:
    """The published head, or ZERO, in each place. Every device gets whole KV heads, with the queries that read them.

    Where there are devices to spare, each KV head is copied, and its queries are dealt out among the copies.
    """
    copies, group = max(tp_size // heads.kv, 1), heads.query // heads.kv
    each = -(-heads.kv * copies // tp_size)
    places = tp_size * (tileable(each) if tpu and heads.paged else each)
    readers = -(-group // copies)  # of one copy
    queries = _filled(np.arange(heads.query).reshape(heads.kv, group), copies * readers).ravel()
    keys = np.arange(heads.kv).repeat(copies)
    return {"query_heads": _filled(queries, places * readers), "kv_heads": _filled(keys, places)}


@cache
def _selection(name: str, size: int, heads: Heads | None, tp_size: int, tpu: bool) -> np.ndarray:
    if not heads:
        return _filled(np.arange(size), -(-size // tp_size) * tp_size)
    places = arrange_heads(heads, tp_size, tpu)[name][:, None]
    return np.where(places == ZERO, ZERO, places * heads.dim + np.arange(heads.dim)).ravel()


def _filled(indices: np.ndarray, length: int) -> np.ndarray:
    """Along the last axis."""
    return np.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, length - indices.shape[-1])], constant_values=ZERO)


ROWS, COLUMNS = PartitionSpec(AXIS), PartitionSpec(None, AXIS)


def place_weights(weights: Weights, layout: WeightLayout, dtype: str, target: Target) -> dict[str, jax.Array]:
    """On several hosts, `regroup` must follow."""

    def place(names: list[str]) -> dict[str, jax.Array]:
        """One array, or a matrix and its scales, which come from one reading."""
        made: dict[tuple[int, int], list[np.ndarray]] = {}

        def read(number: int, index: tuple[slice, ...]) -> np.ndarray:
            if (rows := (index[0].start, index[0].stop)) not in made:
                made[rows] = _read(weights, layout, names, dtype, index[0])
            return made[rows][number]

        return {name: _put(layout.tensors[name], partial(read, number), target) for number, name in enumerate(names)}

    groups: dict[tuple[str, ...], list[str]] = {}
    for name, held in layout.tensors.items():
        groups.setdefault(held.sources, []).append(name)
    threads = ThreadPoolExecutor(READERS)
    try:
        return {name: array for placed in threads.map(place, groups.values()) for name, array in placed.items()}
    finally:
        threads.shutdown(cancel_futures=True)


def _read(weights: Weights, layout: WeightLayout, names: list[str], dtype: str, rows: slice) -> list[np.ndarray]:
    first, last = layout.tensors[names[0]], layout.tensors[names[-1]]
    parts = [
        weights.read(name, layout.param_sources[name], "float32" if first.dtype else dtype, rows)
        for name in first.sources
    ]
    if not first.dtype:
        return parts if len(parts) == 1 else [np.concatenate(parts)]
    matrix, scales = quantize(parts[0])
    return [matrix, scales.repeat(last.shape[1], axis=1)]


def _put(held: DeviceTensor, read: Callable[[Any], np.ndarray], target: Target) -> jax.Array:
    """Waiting lets go of the host's copy."""
    if split_axis(held) != 1:
        shape, split = held.shape, spec(held.axes)
    elif target.hosts > 1:
        shape, split = _by_rows(held.shape, len(target.devices)), ROWS
    else:
        return jax.device_put(read((slice(None),)), target.sharding(COLUMNS)).block_until_ready()
    return jax.make_array_from_callback(shape, target.sharding(split), read).block_until_ready()


def regroup(placed: dict[str, jax.Array], layout: WeightLayout, target: Target, executables: Mapping[str, Any]) -> None:
    """In place, so that a device never holds two copies of more than one tensor."""
    for name, held in _regrouped(layout, target).items():
        placed[name] = executables[_graph_name(held)](placed[name]).block_until_ready()


def regroup_graphs(layout: WeightLayout, dtype: str, target: Target, key: Mapping[str, Any]) -> list[Graph]:
    def graph(name: str, held: DeviceTensor) -> Graph:
        shape, kind = held.shape, jnp.dtype(held.dtype or dtype)

        def trade(rows: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(rows, AXIS, split_axis=1, concat_axis=0, tiled=True)[: shape[0]]

        function = jax.shard_map(trade, mesh=target.mesh, in_specs=ROWS, out_specs=COLUMNS)
        matrix = jax.ShapeDtypeStruct(_by_rows(shape, layout.tp_size), kind, sharding=target.sharding(ROWS))
        return Graph(name, lambda _, rows: function(rows), (matrix,), key, results=COLUMNS)

    kinds = {_graph_name(held): held for held in _regrouped(layout, target).values()}
    return [graph(name, kinds[name]) for name in sorted(kinds)]


def _regrouped(layout: WeightLayout, target: Target) -> dict[str, DeviceTensor]:
    return {name: each for name, each in layout.tensors.items() if target.hosts > 1 and split_axis(each) == 1}


def _by_rows(shape: tuple[int, ...], tp_size: int) -> tuple[int, ...]:
    return -(-shape[0] // tp_size) * tp_size, shape[1]


def _graph_name(held: DeviceTensor) -> str:
    return f"regroup-{held.shape[0]}x{held.shape[1]}" + (f"-{held.dtype}" if held.dtype else "")
