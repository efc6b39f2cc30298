"""Puts the weights on the devices, a few tensors at a time. A host reads only its share of each split tensor.

A file stores a matrix row by row, so a share of its columns cannot be read by itself. On several hosts, each device
gets a share of such a matrix's rows, and a `regroup` graph then trades them for columns.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from precompile.graph import Graph
from precompile.target import AXIS, Target
from tpu_mm.kernels.sharding import spec
from tpu_mm.models.quantization import quantize
from tpu_mm.models.weights import READERS, Weights
from tpu_mm.runner.layout import Held, Layout, split_axis

ROWS, COLUMNS = PartitionSpec(AXIS), PartitionSpec(None, AXIS)


def place_weights(weights: Weights, layout: Layout, dtype: str, target: Target) -> dict[str, jax.Array]:
    """On several hosts, `regroup` must follow."""

    def place(names: list[str]) -> dict[str, jax.Array]:
        """One array, or a matrix and its scales, which come from one reading."""
        made: dict[tuple[int, int], list[np.ndarray]] = {}

        def read(number: int, index: tuple[slice, ...]) -> np.ndarray:
            if (rows := (index[0].start, index[0].stop)) not in made:
                made[rows] = _read(weights, layout, names, dtype, index[0])
            return made[rows][number]

        return {name: _put(layout.held[name], partial(read, number), target) for number, name in enumerate(names)}

    groups: dict[tuple[str, ...], list[str]] = {}
    for name, held in layout.held.items():
        groups.setdefault(held.sources, []).append(name)
    threads = ThreadPoolExecutor(READERS)
    try:
        return {name: array for placed in threads.map(place, groups.values()) for name, array in placed.items()}
    finally:
        threads.shutdown(cancel_futures=True)


def _read(weights: Weights, layout: Layout, names: list[str], dtype: str, rows: slice) -> list[np.ndarray]:
    first, last = layout.held[names[0]], layout.held[names[-1]]
    parts = [
        weights.read(name, layout.recipes[name], "float32" if first.dtype else dtype, rows) for name in first.sources
    ]
    if not first.dtype:
        return parts if len(parts) == 1 else [np.concatenate(parts)]
    matrix, scales = quantize(parts[0])
    return [matrix, scales.repeat(last.shape[1], axis=1)]


def _put(held: Held, read: Callable[[Any], np.ndarray], target: Target) -> jax.Array:
    """Waiting lets go of the host's copy."""
    if split_axis(held) != 1:
        shape, split = held.shape, spec(held.axes)
    elif target.hosts > 1:
        shape, split = _by_rows(held.shape, len(target.devices)), ROWS
    else:
        return jax.device_put(read((slice(None),)), target.sharding(COLUMNS)).block_until_ready()
    return jax.make_array_from_callback(shape, target.sharding(split), read).block_until_ready()


def regroup(placed: dict[str, jax.Array], layout: Layout, target: Target, executables: Mapping[str, Any]) -> None:
    """In place, so that a device never holds two copies of more than one tensor."""
    for name, held in _regrouped(layout, target).items():
        placed[name] = executables[_graph_name(held)](placed[name]).block_until_ready()


def regroup_graphs(layout: Layout, dtype: str, target: Target, key: Mapping[str, Any]) -> list[Graph]:
    def graph(name: str, held: Held) -> Graph:
        shape, kind = held.shape, jnp.dtype(held.dtype or dtype)

        def trade(rows: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(rows, AXIS, split_axis=1, concat_axis=0, tiled=True)[: shape[0]]

        function = jax.shard_map(trade, mesh=target.mesh, in_specs=ROWS, out_specs=COLUMNS)
        matrix = jax.ShapeDtypeStruct(_by_rows(shape, layout.ways), kind, sharding=target.sharding(ROWS))
        return Graph(name, lambda _, rows: function(rows), (matrix,), key, results=COLUMNS)

    kinds = {_graph_name(held): held for held in _regrouped(layout, target).values()}
    return [graph(name, kinds[name]) for name in sorted(kinds)]


def _regrouped(layout: Layout, target: Target) -> dict[str, Held]:
    return {name: each for name, each in layout.held.items() if target.hosts > 1 and split_axis(each) == 1}


def _by_rows(shape: tuple[int, ...], ways: int) -> tuple[int, ...]:
    return -(-shape[0] // ways) * ways, shape[1]


def _graph_name(held: Held) -> str:
    return f"regroup-{held.shape[0]}x{held.shape[1]}" + (f"-{held.dtype}" if held.dtype else "")
