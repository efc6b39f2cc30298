"""Small parts that towers and decoders share. Norms are float32 in every dtype."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.errors import CheckpointError
from tpu_mm.models.parameters import parameter

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name} is not supported; {', '.join(ACTIVATIONS)} are")
    return ACTIVATIONS[name]


def linear(x: Tensor, weight: Tensor, float32: bool = False) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out]. A marker, since the fastest form of it depends on the target."""
    result = (len(x), len(weight)), torch.float32 if float32 else x.dtype
    return mark("linear", [x, weight], [result], float32=float32)[0]


class Linear(nn.Module):
    """`inputs` may be the window of a convolution whose stride is its size. The selections are as in `Recipe`."""

    def __init__(
        self,
        inputs: int | tuple[int, ...],
        outputs: int,
        bias: bool = True,
        select_inputs: np.ndarray | None = None,
        select_outputs: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        window = (inputs,) if isinstance(inputs, int) else inputs
        self.weight = parameter(outputs, *window, matrix=True, select={0: select_outputs, 1: select_inputs})
        self.bias = parameter(outputs, select={0: select_outputs}) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


class Embedding(nn.Module):
    def __init__(self, count: int, width: int, order: np.ndarray | None = None) -> None:
        super().__init__()
        self.weight = parameter(count, width, select={0: order})

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        y = x.float()
        return (y * torch.rsqrt((y * y).mean(-1, keepdim=True) + self.eps) * self.weight.float()).to(x.dtype)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = parameter(width), parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        y = x.float() - x.float().mean(-1, keepdim=True)
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + self.eps)
        return (y * self.weight.float() + self.bias.float()).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = True) -> None:
        super().__init__()
        self.fc1, self.fc2, self.act = Linear(inputs, hidden, bias), Linear(hidden, outputs, bias), activation(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = Linear(width, hidden, bias), Linear(width, hidden, bias)
        self.down_proj, self.act = Linear(hidden, width, bias), activation(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))
