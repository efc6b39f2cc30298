"""Puts the weights on the devices, a few tensors at a time. A host reads only its share of each split tensor.

A file stores a matrix row by row, so a share of its columns cannot be read by itself. On several hosts, each device
gets a share of such a matrix's rows, and a `regroup` graph then trades them for columns.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from precompile.graph import Graph
from precompile.target import AXIS, Target
from tpu_mm.kernels.sharding import spec
from tpu_mm.models.parameters import Recipe
from tpu_mm.models.weights import READERS, Weights
from tpu_mm.runner.layout import Layout, split_axis

ROWS, COLUMNS = PartitionSpec(AXIS), PartitionSpec(None, AXIS)


def place_weights(weights: Weights, layout: Layout, dtype: str, target: Target) -> dict[str, jax.Array]:
    """On several hosts, `regroup` must follow."""

    def place(name: str, recipe: Recipe) -> jax.Array:
        if split_axis(recipe) != 1:
            shape, split = recipe.shape, spec(recipe.axes)
        elif target.hosts > 1:
            shape, split = _by_rows(recipe.shape, layout.ways), ROWS
        else:
            return jax.device_put(weights.read(name, recipe, dtype), target.sharding(COLUMNS)).block_until_ready()

        def read(index: Any) -> Any:
            return weights.read(name, recipe, dtype, index[0])

        # Waiting lets go of the host's copy.
        return jax.make_array_from_callback(shape, target.sharding(split), read).block_until_ready()

    threads = ThreadPoolExecutor(READERS)
    try:
        return dict(zip(layout.recipes, threads.map(place, layout.recipes, layout.recipes.values())))
    finally:
        threads.shutdown(cancel_futures=True)


def regroup(placed: dict[str, jax.Array], layout: Layout, target: Target, executables: Mapping[str, Any]) -> None:
    """In place, so that a device never holds two copies of more than one tensor."""
    for name, recipe in _regrouped(layout, target).items():
        placed[name] = executables[_graph_name(recipe.shape)](placed[name]).block_until_ready()


def regroup_graphs(layout: Layout, dtype: str, target: Target, key: Mapping[str, Any]) -> list[Graph]:
    def graph(shape: tuple[int, ...]) -> Graph:
        def trade(rows: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(rows, AXIS, split_axis=1, concat_axis=0, tiled=True)[: shape[0]]

        function = jax.shard_map(trade, mesh=target.mesh, in_specs=ROWS, out_specs=COLUMNS)
        matrix = jax.ShapeDtypeStruct(_by_rows(shape, layout.ways), jnp.dtype(dtype), sharding=target.sharding(ROWS))
        return Graph(_graph_name(shape), lambda _, rows: function(rows), (matrix,), key, results=COLUMNS)

    return [graph(shape) for shape in sorted({recipe.shape for recipe in _regrouped(layout, target).values()})]


def _regrouped(layout: Layout, target: Target) -> dict[str, Recipe]:
    return {name: each for name, each in layout.recipes.items() if target.hosts > 1 and split_axis(each) == 1}


def _by_rows(shape: tuple[int, ...], ways: int) -> tuple[int, ...]:
    return -(-shape[0] // ways) * ways, shape[1]


def _graph_name(shape: tuple[int, ...]) -> str:
    return f"regroup-{shape[0]}x{shape[1]}"
