"""Rotary position embeddings over one axis or several. Angles are float32 in every dtype."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tpu_mm.errors import CheckpointError

Angles = tuple[Tensor, Tensor]  # cos and sin, [tokens, 1, dim / 2]

STATIC_SCALINGS = ("linear", "llama3", "yarn")  # the others change with the length, which a KV cache cannot follow


def frequencies(dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)


@dataclass(frozen=True)
class Rotary:
    sections: tuple[Tensor, ...]  # each axis's frequencies
    gain: float = 1.0

    @classmethod
    def from_config(cls, config: Any, dim: int, sections: list[int] | None = None) -> Self:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        kind = config.rope_parameters["rope_type"]
        if kind == "default":
            rates, gain = frequencies(dim, config.rope_parameters["rope_theta"]), 1.0
        elif kind in STATIC_SCALINGS:
            rates, gain = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            raise CheckpointError(f"the rope type {kind} is not supported; default, {', '.join(STATIC_SCALINGS)} are")
        if sum(sections or [len(rates)]) != dim // 2:
            raise CheckpointError(f"the rope parameters {config.rope_parameters} do not cover a head of size {dim}")
        return cls(tuple(rates.split(sections or len(rates))), gain)

    def angles(self, positions: Tensor) -> Angles:
        """`positions` is [axes, tokens]."""
        parts = [
            positions[axis, :, None].float() * rates.to(positions.device) for axis, rates in enumerate(self.sections)
        ]
        angles = torch.cat(parts, dim=-1)[:, None]
        return angles.cos() * self.gain, angles.sin() * self.gain


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [..., tokens, heads, dim]. A pair is one element of each half."""
    (cos, sin), (first, second) = angles, x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
