"""Norms. They are float32 in every dtype."""

import torch
from torch import Tensor, nn

from tpu_mm.layers.linear import Heads, parameter


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        y = x.float()
        return (y * torch.rsqrt((y * y).mean(-1, keepdim=True) + self.eps) * self.gain()).to(x.dtype)

    def gain(self) -> Tensor:
        return self.weight.float()


class GemmaNorm(RMSNorm):
    def gain(self) -> Tensor:
        return 1 + self.weight.float()


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = parameter(width), parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        y = x.float() - x.float().mean(-1, keepdim=True)
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + self.eps)
        return (y * self.weight.float() + self.bias.float()).to(x.dtype)


Norm = RMSNorm | LayerNorm


class NormOfEachHead(LayerNorm):
    """With weights for each head."""

    def __init__(self, heads: Heads, axis: str, eps: float) -> None:
        super().__init__(heads.dim, eps)
        shape, rows = (heads.along(axis), heads.dim), heads._replace(dim=1)
        self.weight, self.bias = (parameter(*shape, axes=(axis,), heads=rows) for _ in range(2))


class NormOverHeads(nn.Module):
    """An RMS norm of all the heads together."""

    def __init__(self, heads: Heads, axis: str, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = parameter(heads.along(axis) * heads.dim, axes=(axis,), heads=heads), eps

    def forward(self, x: Tensor) -> Tensor:
        y, weight = x.float(), self.weight.float().reshape(x.shape[-2:])
        heads = (weight.abs().sum(-1) > 0).float().sum()  # those that are not the layout's padding
        squares = (y * y).mean(-1, keepdim=True).sum(-2, keepdim=True) / heads
        return (y * torch.rsqrt(squares + self.eps) * weight).to(x.dtype)
