"""A model's weights as a target holds them: each named axis padded with zeros until the devices divide it.

A model's code takes its sizes from its weights, so it never learns of this.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from tpu_mm.kernels.paged_attention import tileable
from tpu_mm.kernels.sharding import MESH_AXES
from tpu_mm.models.contract import Model
from tpu_mm.models.parameters import ZERO, Heads, Recipe, recipes


class Layout:
    def __init__(self, model: Model, ways: int, tpu: bool) -> None:
        self.ways, self.tpu = ways, tpu
        self.recipes = {name: self._padded(recipe) for name, recipe in recipes(model).items()}
        self.kv_heads = len(arrange_heads(model.decoder.heads, ways, tpu)["kv_heads"])

    def share(self, recipe: Recipe) -> tuple[int, ...]:
        """The shape of one device's part."""
        split = split_axis(recipe)
        return tuple(size // self.ways if axis == split else size for axis, size in enumerate(recipe.shape))

    @property
    def values_per_device(self) -> int:
        return sum(math.prod(self.share(recipe)) for recipe in self.recipes.values())

    def _padded(self, recipe: Recipe) -> Recipe:
        select = dict(recipe.select)
        for axis, (name, size) in enumerate(zip(recipe.axes, recipe.shape)):
            if name and MESH_AXES[name]:
                indices = _selection(name, size, recipe.heads, self.ways, self.tpu)
                if len(indices) > size:
                    published = recipe.select.get(axis, np.arange(size))
                    select[axis] = np.where(indices == ZERO, ZERO, published[indices])
        return replace(recipe, select=select)


def split_axis(recipe: Recipe) -> int | None:
    return next((axis for axis, name in enumerate(recipe.axes) if MESH_AXES[name]), None)


def arrange_heads(heads: Heads, ways: int, tpu: bool) -> dict[str, np.ndarray]:
    """The published head, or ZERO, in each place. Every device gets whole KV heads, with the queries that read them.

    Where there are devices to spare, each KV head is copied, and its queries are dealt out among the copies.
    """
    copies, group = max(ways // heads.kv, 1), heads.query // heads.kv
    each = -(-heads.kv * copies // ways)
    places = ways * (tileable(each) if tpu and heads.paged else each)
    readers = -(-group // copies)  # of one copy
    queries = _filled(np.arange(heads.query).reshape(heads.kv, group), copies * readers).ravel()
    keys = np.arange(heads.kv).repeat(copies)
    return {"query_heads": _filled(queries, places * readers), "kv_heads": _filled(keys, places)}


@cache
def _selection(name: str, size: int, heads: Heads | None, ways: int, tpu: bool) -> np.ndarray:
    if not heads:
        return _filled(np.arange(size), -(-size // ways) * ways)
    places = arrange_heads(heads, ways, tpu)[name][:, None]
    return np.where(places == ZERO, ZERO, places * heads.dim + np.arange(heads.dim)).ravel()


def _filled(indices: np.ndarray, length: int) -> np.ndarray:
    """Along the last axis."""
    return np.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, length - indices.shape[-1])], constant_values=ZERO)
