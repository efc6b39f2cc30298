"""Rotary embeddings, and the one attention layer. The linker replaces its marker with the target's kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Heads, Linear, fused_linear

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


Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # queries, keys, values and scale

MOST_SUBSEGMENTS = 2**15  # in a piece


class Attention(nn.Module):
    packed_modules = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        width: int,
        heads: Heads,
        biased: str,  # which of q, k, v and o have a bias
        head_norm: Callable[[Heads, str], nn.Module] | None = None,
        head_order: np.ndarray | None = None,  # the published place of each element of a query or key
        scale: float | None = None,
        inputs: tuple[int, int] | None = None,  # the widths that queries and keys are made from, if they differ
    ) -> None:
        super().__init__()
        self.dim, queries, keys = heads.dim, heads.query * heads.dim, heads.kv * heads.dim
        self.scale, (asking, asked) = scale or heads.dim**-0.5, inputs or (width, width)

        def order(outputs: int) -> np.ndarray | None:
            return None if head_order is None else np.arange(outputs).reshape(-1, self.dim)[:, head_order].ravel()

        self.q_proj = Linear(asking, queries, "q" in biased, ("query_heads", None), heads, order(queries))
        self.k_proj = Linear(asked, keys, "k" in biased, ("kv_heads", None), heads, order(keys))
        self.v_proj = Linear(asked, keys, "v" in biased, ("kv_heads", None), heads)
        self.o_proj = Linear(queries, width, "o" in biased, (None, "query_heads"), heads)
        self.q_norm = head_norm(heads, "query_heads") if head_norm else nn.Identity()
        self.k_norm = head_norm(heads, "kv_heads") if head_norm else nn.Identity()

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend, source: Tensor | None = None) -> Tensor:
        """`x` attends over `source`, or else over itself."""
        if source is None:
            projected = fused_linear(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            projected = [self.q_proj(x), self.k_proj(source), self.v_proj(source)]
        q, k, v = (y.unflatten(-1, (-1, self.dim)) for y in projected)
        q, k = self.q_norm(q), self.k_norm(k)
        if angles:
            q, k = rotate(q, angles), rotate(k, angles)
        return self.o_proj(attend(q, k, v, self.scale).flatten(-2))


@dataclass
class KVCache:
    """Each layer's pages, and where this step's tokens lie in them. Attending replaces a layer's pages."""

    pages: list[Tensor]
    layout: tuple[Tensor, ...]  # the kernel's operands after the pages

    def layer(self, index: int, window: int | None = None, soft_cap: float | None = None) -> Attend:
        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            pages = self.pages[index]
            operands, results = [q, k, v, pages, *self.layout], [(q.shape, q.dtype), (pages.shape, pages.dtype)]
            mixed, self.pages[index] = mark(
                "paged_attention", operands, results, scale=scale, window=window, soft_cap=soft_cap
            )
            return mixed

        return attend


def within_tiles(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return mark("tower_attention", [q, k, v], [(q.shape, q.dtype)], scale=scale)[0]


def within_segments(segment_ids: Tensor, subsegments: Tensor | None = None) -> Attend:
    """The ids count down to the padding's 0, and still do with the subsegments taken off."""
    ids = segment_ids if subsegments is None else segment_ids * MOST_SUBSEGMENTS - subsegments
    return lambda q, k, v, scale: mark("tower_attention", [q, k, v, ids], [(q.shape, q.dtype)], scale=scale)[0]


def plainly(shares: Tensor | None = None) -> Attend:
    """With no kernel, for few queries or few keys. A key is unseen where `shares`, [groups, keys], is 0."""

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        scores = q.float().transpose(1, 2) @ k.float().permute(0, 2, 3, 1) * scale
        if shares is not None:
            scores = scores.masked_fill(shares[:, None, None] == 0, -1e30)
        return (scores.softmax(-1) @ v.float().transpose(1, 2)).transpose(1, 2).to(q.dtype)

    return attend
