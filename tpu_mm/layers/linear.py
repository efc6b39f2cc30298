"""Parameters, matrix products and embedding tables."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.errors import CheckpointError

ZERO = -1  # in a selection: padding

Axes = tuple[str | None, ...]  # names from kernels/backend.py; an axis past the last has none


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int
    paged: bool = False  # whether their keys and values go into the KV cache

    def along(self, axis: str) -> int:
        return self.query if axis == "query_heads" else self.kv


@dataclass(frozen=True)
class ParamSource:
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
    recipe = ParamSource(stored, matrix, {} if order is None else {0: order}, axes, heads)
    result = nn.Parameter(torch.empty(recipe.shape, device="meta"), requires_grad=False)
    vars(result)["recipe"] = recipe
    return result


def param_sources(model: nn.Module) -> dict[str, ParamSource]:
    return {name: vars(each)["recipe"] for name, each in model.named_parameters()}


LARGEST = 127


def quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[out, in] -> int8 [out, in] and float32 [out, 1], whose product is nearest to it."""
    scales = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True)) / np.float32(LARGEST)
    scaled = matrix / np.where(scales > 0, scales, 1)  # a row of padding is all zeros
    return np.rint(scaled, out=scaled).astype(np.int8), scales


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
UP, DOWN = ("hidden", None), (None, "hidden")


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name} is not supported; {', '.join(ACTIVATIONS)} are")
    return ACTIVATIONS[name]


def linear(
    x: Tensor, weight: Tensor, axes: Axes, whole: int | None = None, float32: bool = False, scales: Tensor | None = None
) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out]. A marker, since its form depends on the target.

    The outputs are padded and split as the weight's rows are. With `whole`, they are exactly so many, and joined.
    """
    result = (len(x), whole or len(weight)), torch.float32 if float32 else x.dtype
    operands = [x, weight] if scales is None else [x, weight, scales]
    return mark("linear", operands, [result], axes=axes, whole=whole, float32=float32)[0]


class Linear(nn.Module):
    """`inputs` may be the window of a convolution whose stride is its size.

    `axes` names the outputs and the inputs of a product that is half of a pair. Without them, it stands alone.
    """

    # The layout may hold one of these in place of `weight`, which then keeps only its shape and type.
    int8: Tensor | None = None
    scales: Tensor | None = None  # of the int8 rows
    joined: Tensor | None = None  # its rows, and then those of the products that it runs `together` with

    def __init__(
        self,
        inputs: int | tuple[int, ...],
        outputs: int,
        bias: bool = True,
        axes: Axes | None = None,
        heads: Heads | None = None,
        order: np.ndarray | None = None,  # of the published outputs
    ) -> None:
        super().__init__()
        window = (inputs,) if isinstance(inputs, int) else inputs
        self.axes, self.whole = axes or ("features", None), None if axes else outputs
        self.weight = parameter(outputs, *window, matrix=True, order=order, axes=self.axes, heads=heads)
        self.bias = parameter(outputs, order=order, axes=axes[:1] if axes else (), heads=heads) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.biased(self.matmul(x.flatten(0, -2), self.whole).unflatten(0, x.shape[:-1]))

    def matmul(self, x: Tensor, whole: int | None, float32: bool = False) -> Tensor:
        return linear(x, self.weight if self.int8 is None else self.int8, self.axes, whole, float32, self.scales)

    def biased(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias


def fused_linear(x: Tensor, *parts: Linear) -> list[Tensor]:
    """Several products of one input. A module that calls this lists them in `packed_modules`."""
    if parts[0].joined is None:
        return [part(x) for part in parts]
    y = linear(x.flatten(0, -2), parts[0].joined, parts[0].axes).unflatten(0, x.shape[:-1])
    return [part.biased(each) for part, each in zip(parts, y.split([len(part.weight) for part in parts], -1))]


class Embedding(nn.Module):
    def __init__(self, count: int, width: int, order: np.ndarray | None = None, axes: Axes = ()) -> None:
        super().__init__()
        self.weight = parameter(count, width, order=order, axes=axes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = True) -> None:
        super().__init__()
        self.fc1, self.fc2 = Linear(inputs, hidden, bias, UP), Linear(hidden, outputs, bias, DOWN)
        self.act = activation(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class GatedMLP(nn.Module):
    packed_modules = ("gate_proj", "up_proj")

    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(inputs, hidden, bias, UP), Linear(inputs, hidden, bias, UP)
        self.down_proj, self.act = Linear(hidden, outputs, bias, DOWN), activation(act)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = fused_linear(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.act(gate) * up)


def llava_projector(config: Any, features: int) -> MLP:
    width, bias = config.text_config.hidden_size, getattr(config, "multimodal_projector_bias", True)
    return MLP(features, width, width, config.projector_hidden_act, bias)
