"""Products, tables and MLPs, which towers and decoders share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.errors import CheckpointError
from tpu_mm.models.parameters import Axes, Heads, parameter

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
        return self.biased(self.product(x.flatten(0, -2), self.whole).unflatten(0, x.shape[:-1]))

    def product(self, x: Tensor, whole: int | None, float32: bool = False) -> Tensor:
        return linear(x, self.weight if self.int8 is None else self.int8, self.axes, whole, float32, self.scales)

    def biased(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias


def together(x: Tensor, *parts: Linear) -> list[Tensor]:
    """Several products of one input. A module that calls this lists them in `joinable`."""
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
    joinable = ("gate_proj", "up_proj")

    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(inputs, hidden, bias, UP), Linear(inputs, hidden, bias, UP)
        self.down_proj, self.act = Linear(hidden, outputs, bias, DOWN), activation(act)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = together(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.act(gate) * up)


def llava_projector(config: Any, features: int) -> MLP:
    width, bias = config.text_config.hidden_size, getattr(config, "multimodal_projector_bias", True)
    return MLP(features, width, width, config.projector_hidden_act, bias)
