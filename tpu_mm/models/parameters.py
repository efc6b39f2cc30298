"""A parameter is a shape, logical axes and a recipe. Models live on the meta device, and weights never enter them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

ZERO = -1  # in a selection: padding

Axes = tuple[str | None, ...]  # names from kernels/sharding.py; an axis past the last has none


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int
    paged: bool = False  # whether their keys and values go into the KV cache

    def along(self, axis: str) -> int:
        return self.query if axis == "query_heads" else self.kv


@dataclass(frozen=True)
class Recipe:
    """How a published tensor becomes ours."""

    stored: tuple[int, ...]  # the published shape
    matrix: bool = False  # ours is [out, in], even if the published one is a convolution's [out, in...]
    select: Mapping[int, np.ndarray] = field(default_factory=dict)  # along an axis of ours: published indices, or ZERO
    axes: Axes = ()
    heads: Heads | None = None  # what a query_heads or kv_heads axis is made of

    @property
    def shape(self) -> tuple[int, ...]:
        dims = (self.stored[0], math.prod(self.stored[1:])) if self.matrix else self.stored
        return tuple(len(self.select[axis]) if axis in self.select else size for axis, size in enumerate(dims))


def parameter(
    *stored: int, matrix: bool = False, order: np.ndarray | None = None, axes: Axes = (), heads: Heads | None = None
) -> nn.Parameter:
    """`order` picks the published rows."""
    recipe = Recipe(stored, matrix, {} if order is None else {0: order}, axes, heads)
    result = nn.Parameter(torch.empty(recipe.shape, device="meta"), requires_grad=False)
    vars(result)["recipe"] = recipe
    return result


def recipes(model: nn.Module) -> dict[str, Recipe]:
    return {name: vars(each)["recipe"] for name, each in model.named_parameters()}
