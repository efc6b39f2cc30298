"""Learned gates on a branch of the residual stream."""

from torch import Tensor, nn

from tpu_mm.layers.linear import parameter


class TanhGate(nn.Module):
    """One number for the whole branch. At 0, where training starts it, the branch adds nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = parameter(1)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.gate.tanh()
