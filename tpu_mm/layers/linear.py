"""Parameters, linear layers and embedding tables.

A parameter has a shape and no values. It carries a `ParamSource`, which tells the loader how to read it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from precompile.marker import mark

ZERO = -1  # an index that stands for a row or a column of zeros
INT8_MAX = 127

# The logical name of each axis, as in kernels/sharding.py. Axes past the end of the tuple have no name.
Axes = tuple[str | None, ...]


class Heads(NamedTuple):
    """The numbers of query heads and KV heads in an attention layer, and the size of a head."""

    query: int
    kv: int
    dim: int
    paged: bool = False  # whether their keys and values go into the KV cache

    def along(self, axis: str) -> int:
        """The number of heads on the axis query_heads or kv_heads."""
        return self.query if axis == "query_heads" else self.kv


@dataclass(frozen=True)
class ParamSource:
    """How a checkpoint's tensor becomes our parameter."""

    stored: tuple[int, ...]  # the shape in the checkpoint
    matrix: bool = False  # ours is [out, in], even if the checkpoint has a convolution's [out, in...]
    # For an axis of ours, the checkpoint's index at each place along it, or ZERO for padding.
    select: Mapping[int, np.ndarray] = field(default_factory=dict)
    axes: Axes = ()
    heads: Heads | None = None  # what a query_heads or kv_heads axis is made of
    # For a stack of experts' matrices, the axis that has their outputs. The weight layout chooses its `axes`.
    expert_output_axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = [self.stored[0], math.prod(self.stored[1:])] if self.matrix else list(self.stored)
        for axis, indices in self.select.items():
            sizes[axis] = len(indices)
        return tuple(sizes)


def parameter(
    *stored: int, matrix: bool = False, order: np.ndarray | None = None, axes: Axes = (), heads: Heads | None = None
) -> nn.Parameter:
    """A parameter whose shape in the checkpoint is `stored`. `order` lists the checkpoint's row for each of ours."""
    select = {} if order is None else {0: order}
    return parameter_of(ParamSource(stored, matrix=matrix, select=select, axes=axes, heads=heads))


def parameter_of(source: ParamSource) -> nn.Parameter:
    param = nn.Parameter(torch.empty(source.shape, device="meta"), requires_grad=False)
    vars(param)["source"] = source
    return param


def param_sources(model: nn.Module) -> dict[str, ParamSource]:
    return {name: vars(param)["source"] for name, param in model.named_parameters()}


def quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds an [out, in] matrix to int8 values [out, in] and a float32 scale for each row [out, 1]."""
    magnitudes = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
    scales = magnitudes / np.float32(INT8_MAX)
    scaled = matrix / np.where(scales > 0, scales, 1)  # a row of padding is all zeros
    np.rint(scaled, out=scaled)
    return scaled.astype(np.int8), scales


def linear(
    hidden: Tensor,  # [tokens, in]
    weight: Tensor,  # [out, in]
    axes: Axes,
    *,
    gathered_size: int | None = None,
    float32: bool = False,
    scales: Tensor | None = None,
) -> Tensor:
    """A matmul that gives [tokens, out]. It is a marker, since the kernel depends on the target.

    The outputs are padded and sharded as the weight's rows are. With `gathered_size`, they are gathered from all
    devices and cut to that size.
    """
    shape = (len(hidden), gathered_size or len(weight))
    dtype = torch.float32 if float32 else hidden.dtype
    operands = [hidden, weight] if scales is None else [hidden, weight, scales]
    (output,) = mark("linear", operands, [(shape, dtype)], axes=axes, whole=gathered_size, float32=float32)
    return output


class Linear(nn.Module):
    """A linear layer. `inputs` may be the window of a convolution whose stride equals its size.

    `axes` names the outputs and the inputs of a layer that is one of a column-parallel and row-parallel pair. A layer
    without them stands alone, and its outputs are gathered.
    """

    # The weight layout may set `int8` or `joined` in place of `weight`, which then keeps only its shape and type.
    int8: Tensor | None = None
    scales: Tensor | None = None  # of the int8 rows
    joined: Tensor | None = None  # this layer's rows, then those of the other layers in its `fused_linear` call

    def __init__(
        self,
        inputs: int | tuple[int, ...],
        outputs: int,
        bias: bool = True,
        axes: Axes | None = None,
        heads: Heads | None = None,
        order: np.ndarray | None = None,  # the checkpoint's index of each output
    ) -> None:
        super().__init__()
        self.axes = axes or ("features", None)
        self.gathered_size = None if axes else outputs
        window = (inputs,) if isinstance(inputs, int) else inputs
        bias_axes = axes[:1] if axes else ()
        self.weight = parameter(outputs, *window, matrix=True, order=order, axes=self.axes, heads=heads)
        self.bias = parameter(outputs, order=order, axes=bias_axes, heads=heads) if bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.matmul(hidden.flatten(0, -2), self.gathered_size)
        return self.add_bias(output.unflatten(0, hidden.shape[:-1]))

    def matmul(self, hidden: Tensor, gathered_size: int | None, float32: bool = False) -> Tensor:
        weight = self.weight if self.int8 is None else self.int8
        return linear(hidden, weight, self.axes, gathered_size=gathered_size, float32=float32, scales=self.scales)

    def add_bias(self, output: Tensor) -> Tensor:
        return output if self.bias is None else output + self.bias


def fused_linear(hidden: Tensor, *layers: Linear) -> list[Tensor]:
    """Applies several layers to one input, in one matmul if the weight layout has joined their weights.

    A module that calls this lists those layers in `packed_modules`.
    """
    first = layers[0]
    if first.joined is None:
        return [layer(hidden) for layer in layers]
    fused = linear(hidden.flatten(0, -2), first.joined, first.axes).unflatten(0, hidden.shape[:-1])
    outputs = fused.split([len(layer.weight) for layer in layers], -1)
    return [layer.add_bias(output) for layer, output in zip(layers, outputs)]


class Embedding(nn.Module):
    def __init__(self, num_embeddings: int, width: int, order: np.ndarray | None = None, axes: Axes = ()) -> None:
        super().__init__()
        self.weight = parameter(num_embeddings, width, order=order, axes=axes)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)
