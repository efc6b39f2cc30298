"""A model's weights as a target holds them: each named axis padded with zeros until the devices divide it.

A model's code takes its sizes from its weights, so it never learns of this.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tpu_mm.kernels.paged_attention import tileable
from tpu_mm.kernels.sharding import MESH_AXES
from tpu_mm.models.contract import Model
from tpu_mm.models.layers import Linear
from tpu_mm.models.names import DECODER
from tpu_mm.models.parameters import ZERO, Axes, Heads, Recipe, recipes


class Held(NamedTuple):
    """An array on the devices."""

    shape: tuple[int, ...]
    axes: Axes
    dtype: str | None  # None for the model's
    sources: tuple[str, ...]  # the parameters that it is made from


class Layout:
    def __init__(self, model: Model, ways: int, tpu: bool, int8: bool = False) -> None:
        self.ways, self.tpu, self.int8 = ways, tpu, int8
        self.recipes = {name: self._padded(recipe) for name, recipe in recipes(model).items()}
        self.kv_heads = len(arrange_heads(model.decoder.heads, ways, tpu)["kv_heads"])
        self.held = {name: Held(each.shape, each.axes, None, (name,)) for name, each in self.recipes.items()}
        for name, module in model.named_modules():
            if int8 and isinstance(module, Linear):
                self._quantise(name)
            elif not (int8 or tpu) and ways == 1 and name.startswith(DECODER) and hasattr(module, "joinable"):
                self._join([f"{name}.{part}" for part in getattr(module, "joinable")])  # noqa: B009

    def share(self, array: Recipe | Held) -> tuple[int, ...]:
        """The shape of one device's part."""
        split = split_axis(array)
        return tuple(size // self.ways if axis == split else size for axis, size in enumerate(array.shape))

    def bytes_per_device(self, dtype: str, names: Iterable[str] | None = None) -> int:
        arrays = self.held.values() if names is None else map(self.held.__getitem__, names)
        return sum(math.prod(self.share(each)) * jnp.dtype(each.dtype or dtype).itemsize for each in arrays)

    def bytes_per_token(self, dtype: str) -> int:
        """What a device must read for a decode step: the decoder, less the tables that it only looks rows up in."""
        tied = not any(name.startswith(f"{DECODER}lm_head.") for name in self.held)
        tables = ("embed_positions", "extra_tokens") if tied else ("embed_positions", "extra_tokens", "embed_tokens")
        read = (name for name in self.held if name.startswith(DECODER) and name.split(".")[1] not in tables)
        return self.bytes_per_device(dtype, read)

    def _quantise(self, product: str) -> None:
        """The scales are split as the matrix is. Where that is by columns, each device gets a column of them."""
        matrix = self.held.pop(f"{product}.weight")
        columns = self.ways if split_axis(matrix) == 1 else 1
        self.held[f"{product}.int8"] = matrix._replace(dtype="int8")
        self.held[f"{product}.scales"] = matrix._replace(shape=(matrix.shape[0], columns), dtype="float32")

    def _join(self, products: list[str]) -> None:
        """A CPU's threads meet after each product, which costs a small model's decode step as much as a tenth."""
        parts = [self.held.pop(f"{product}.weight") for product in products]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        self.held[f"{products[0]}.joined"] = Held(shape, parts[0].axes, None, tuple(part.sources[0] for part in parts))

    def _padded(self, recipe: Recipe) -> Recipe:
        select = dict(recipe.select)
        for axis, (name, size) in enumerate(zip(recipe.axes, recipe.shape)):
            if name and MESH_AXES[name]:
                indices = _selection(name, size, recipe.heads, self.ways, self.tpu)
                if len(indices) > size:
                    published = recipe.select.get(axis, np.arange(size))
                    select[axis] = np.where(indices == ZERO, ZERO, published[indices])
        return replace(recipe, select=select)


def split_axis(array: Recipe | Held) -> int | None:
    return next((axis for axis, name in enumerate(array.axes) if MESH_AXES[name]), None)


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
