"""Norms. They compute in float32, whatever the model's dtype."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.linear import Heads, parameter


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        normed = _unit_rms(hidden.float(), self.eps)
        return (normed * self.gain()).to(hidden.dtype)

    def gain(self) -> Tensor:
        return self.weight.float()


class GemmaNorm(RMSNorm):
    """Gemma stores the gain minus one."""

    def gain(self) -> Tensor:
        return 1 + self.weight.float()


class GatedRMSNorm(nn.Module):
    """An RMS norm, times the SiLU of a gate."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.eps = eps

    def forward(self, hidden: Tensor, gate: Tensor) -> Tensor:
        normed = _unit_rms(hidden.float(), self.eps) * self.weight.float()
        return (normed * functional.silu(gate.float())).to(hidden.dtype)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.bias = parameter(width)
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        centred = hidden.float() - hidden.float().mean(-1, keepdim=True)
        normed = _unit_rms(centred, self.eps)
        return (normed * self.weight.float() + self.bias.float()).to(hidden.dtype)


Norm = RMSNorm | LayerNorm


class PerHeadLayerNorm(LayerNorm):
    """A layer norm of each head, with separate weights for each."""

    def __init__(self, heads: Heads, axis: str, eps: float) -> None:
        super().__init__(heads.dim, eps)
        num_heads = heads.along(axis)
        one_row_each = heads._replace(dim=1)  # a head takes one row of these parameters
        self.weight = parameter(num_heads, heads.dim, axes=(axis,), heads=one_row_each)
        self.bias = parameter(num_heads, heads.dim, axes=(axis,), heads=one_row_each)


class AllHeadsRMSNorm(nn.Module):
    """One RMS norm over all the heads together."""

    def __init__(self, heads: Heads, axis: str, eps: float) -> None:
        super().__init__()
        self.weight = parameter(heads.along(axis) * heads.dim, axes=(axis,), heads=heads)
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        values = hidden.float()  # [..., heads, dim]
        weight = self.weight.float().reshape(hidden.shape[-2:])
        # The weight layout pads with heads whose weights are all zero. They must not count in the mean.
        num_real_heads = (weight.abs().sum(-1) > 0).float().sum()
        mean_square = (values * values).mean(-1, keepdim=True).sum(-2, keepdim=True) / num_real_heads
        return (values * torch.rsqrt(mean_square + self.eps) * weight).to(hidden.dtype)


def rms_normed(hidden: Tensor, eps: float) -> Tensor:
    """An RMS norm with no gain."""
    return _unit_rms(hidden.float(), eps).to(hidden.dtype)


def _unit_rms(values: Tensor, eps: float) -> Tensor:
    mean_square = (values * values).mean(-1, keepdim=True)
    return values * torch.rsqrt(mean_square + eps)
