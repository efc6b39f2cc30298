"""Rotary position embeddings over one axis or several. Angles are float32 in every dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from tpu_mm.errors import CheckpointError

Angles = tuple[Tensor, Tensor]  # cos and sin, [tokens, 1, pairs]

# The others change with the length, which a KV cache cannot follow. Dynamic changes only past the model's positions.
STATIC_SCALINGS = ("linear", "dynamic", "llama3", "yarn")


def frequencies(dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)


def in_sections(sections: Sequence[int]) -> list[int]:
    """The axis that each pair follows."""
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def in_turns(sections: Sequence[int], pairs: int) -> list[int]:
    """The same, where the axes take turns until their section is used up. The first has the rest."""
    axes = len(sections)
    return [pair % axes if pair // axes < sections[pair % axes] else 0 for pair in range(pairs)]


@dataclass(frozen=True, eq=False)
class Rotary:
    rates: Tensor  # [axes, pairs]: a pair's frequency on the axis that it follows, and 0 on the others
    gain: float = 1.0

    @classmethod
    def over(cls, rates: Tensor, axes: Sequence[int], gain: float = 1.0) -> Self:
        return cls(functional.one_hot(torch.tensor(axes)).T * rates, gain)

    @classmethod
    def from_config(
        cls,
        config: Any,
        dim: int,
        axes: Sequence[int] | None = None,
        layer_type: str | None = None,
        scaled: bool = True,
    ) -> Self:
        """`dim` is a head's size."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        kind, dim = parameters["rope_type"], int(dim * parameters.get("partial_rotary_factor", 1))
        if kind == "default" or not scaled:
            rates, gain = frequencies(dim, parameters["rope_theta"]), 1.0
        elif kind in STATIC_SCALINGS:
            rates, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise CheckpointError(f"the rope type {kind} is not supported; default, {', '.join(STATIC_SCALINGS)} are")
        axes = axes or [0] * len(rates)
        if not len(axes) == len(rates) == dim // 2:
            raise CheckpointError(f"the rope parameters {parameters} do not cover a head of size {dim}")
        return cls.over(rates, axes, gain)

    def angles(self, positions: Tensor) -> Angles:
        """`positions` is [axes, tokens]."""
        angles = (positions[:, :, None].float() * self.rates.to(positions.device)[:, None]).sum(0)[:, None]
        return angles.cos() * self.gain, angles.sin() * self.gain


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [..., tokens, heads, dim]. The part that turns comes first, and a pair has one of each half of it."""
    (cos, sin), pairs, y = angles, angles[0].shape[-1], x.float()
    first, second, still = y[..., :pairs], y[..., pairs : 2 * pairs], y[..., 2 * pairs :]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*turned, still] if still.shape[-1] else turned, dim=-1).to(x.dtype)
