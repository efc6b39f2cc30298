"""A parameter is a shape and a recipe. Models live on the meta device, and weights never enter them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

ZERO = -1  # in a selection: padding


@dataclass(frozen=True)
class Recipe:
    """How a published tensor becomes ours."""

    stored: tuple[int, ...]  # the published shape
    matrix: bool = False  # ours is [out, in], even if the published one is a convolution's [out, in...]
    select: Mapping[int, np.ndarray] = field(default_factory=dict)  # along an axis of ours: published indices, or ZERO

    @property
    def shape(self) -> tuple[int, ...]:
        dims = (self.stored[0], math.prod(self.stored[1:])) if self.matrix else self.stored
        return tuple(len(self.select[axis]) if axis in self.select else size for axis, size in enumerate(dims))

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.flatten(1) if self.matrix else tensor
        for axis, indices in self.select.items():
            tensor = tensor.index_select(axis, torch.from_numpy(np.maximum(indices, 0)))
            tensor.index_fill_(axis, torch.from_numpy(np.flatnonzero(indices == ZERO)), 0)
        return tensor


def parameter(
    *stored: int, matrix: bool = False, select: Mapping[int, np.ndarray | None] | None = None
) -> nn.Parameter:
    recipe = Recipe(stored, matrix, {axis: indices for axis, indices in (select or {}).items() if indices is not None})
    result = nn.Parameter(torch.empty(recipe.shape, device="meta"), requires_grad=False)
    vars(result)["recipe"] = recipe
    return result


def recipes(model: nn.Module) -> dict[str, Recipe]:
    return {name: vars(each)["recipe"] for name, each in model.named_parameters()}
