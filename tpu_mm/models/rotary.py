"""Rotary position embeddings over one axis or several. Angles are float32 in every dtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tpu_mm.errors import CheckpointError

Angles = tuple[Tensor, Tensor]  # cos and sin, [tokens, 1, pairs]

SCALINGS = ("linear", "dynamic", "llama3", "yarn")


def frequencies(dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)


def in_sections(sections: Sequence[int]) -> list[int]:
    """The axis that each pair follows."""
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def in_turns(sections: Sequence[int], pairs: int) -> list[int]:
    """The same, where the axes take turns until their section is used up. The first has the rest."""
    axes = len(sections)
    return [pair % axes if pair // axes < sections[pair % axes] else 0 for pair in range(pairs)]


def scaled_length(config: Any) -> int:
    """The positions that a model has once its rope is scaled, as vLLM counts them."""
    published, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    lengths = [published]
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind, factor = parameters["rope_type"], parameters.get("factor") or 1
        counted = type(config).model_type == "gemma3_text"  # its published length has the linear factor in it
        if kind == "yarn":
            lengths.append(parameters["original_max_position_embeddings"] * factor)
        elif kind == "dynamic" or (kind == "linear" and not counted):
            lengths.append(published * factor)
    return int(max(lengths))


class Dynamic(NamedTuple):
    """Dynamic scaling: past the trained length, the frequencies fall as the sequence grows."""

    trained_length: int
    factor: float
    exponents: Tensor  # [pairs]

    def slowing(self, last_positions: Tensor) -> Tensor:
        """[tokens, pairs], from the last position that the sequence has when each token is read."""
        beyond = (last_positions + 1 - self.trained_length).clamp(min=0).float()
        stretch = 1 + beyond * (self.factor / self.trained_length)
        return (stretch.log()[:, None] * self.exponents.to(stretch.device)).exp()


@dataclass(frozen=True, eq=False)
class Rotary:
    rates: Tensor  # [axes, pairs]: a pair's frequency on the axis that it follows, and 0 on the others
    gain: float = 1.0
    dynamic: Dynamic | None = None  # it reads a last axis of the positions, which no pair follows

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
        elif kind in SCALINGS:
            rates, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise CheckpointError(f"the rope type {kind} is not supported; default, {', '.join(SCALINGS)} are")
        axes = axes or [0] * len(rates)
        if not len(axes) == len(rates) == dim // 2:
            raise CheckpointError(f"the rope parameters {parameters} do not cover a head of size {dim}")
        rotary = cls.over(rates, axes, gain)
        if kind != "dynamic" or not scaled:
            return rotary
        exponents = -torch.arange(0, dim, 2, dtype=torch.float32) / (dim - 2)
        dynamic = Dynamic(config.max_position_embeddings, parameters["factor"], exponents)
        return cls(functional.pad(rotary.rates, (0, 0, 0, 1)), gain, dynamic)

    def angles(self, positions: Tensor) -> Angles:
        """`positions` is [axes, tokens]."""
        rates = self.rates.to(positions.device)[:, None]  # [axes, 1, pairs]
        if self.dynamic:
            rates = rates * self.dynamic.slowing(positions[-1])
        own = positions[: len(rates)]  # only some of a model's layers may be dynamic
        angles = (own[:, :, None].float() * rates).sum(0)[:, None]
        return angles.cos() * self.gain, angles.sin() * self.gain


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [..., tokens, heads, dim]. The part that turns comes first, and a pair has one of each half of it."""
    (cos, sin), pairs, y = angles, angles[0].shape[-1], x.float()
    first, second, still = y[..., :pairs], y[..., pairs : 2 * pairs], y[..., 2 * pairs :]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*turned, still] if still.shape[-1] else turned, dim=-1).to(x.dtype)
