"""The one attention layer, the ways in which it attends, and rotary embeddings.

Attending leaves a marker in the traced graph, which the linker replaces with the backend's kernel.
"""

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

ROPE_SCALINGS = ("linear", "dynamic", "llama3", "yarn")
MAX_SUBSEGMENTS = 2**15  # in one encoder unit

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # takes queries, keys, values and the scale


class Angles(NamedTuple):
    cos: Tensor  # [tokens, 1, pairs]
    sin: Tensor
    query_gain: Tensor | None = None  # [tokens, 1, 1]

    def of_queries(self) -> "Angles":
        if self.query_gain is None:
            return self
        return Angles(self.cos * self.query_gain, self.sin * self.query_gain)


class Attention(nn.Module):
    packed_modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        width: int,
        heads: Heads,
        biased: str,  # which of q, k, v and o have a bias
        head_norm: Callable[[Heads, str], nn.Module] | None = None,
        head_order: np.ndarray | None = None,  # for each element of a query or key, its index in the checkpoint
        scale: float | None = None,
        inputs: tuple[int, int] | None = None,  # the widths that queries and keys are made from, if not `width`
    ) -> None:
        super().__init__()
        self.head_dim = heads.dim
        self.scale = scale or heads.dim**-0.5
        q_size = heads.query * heads.dim
        kv_size = heads.kv * heads.dim
        q_input_size, kv_input_size = inputs or (width, width)
        q_order = _order_of_all_heads(head_order, heads.query, heads.dim)
        k_order = _order_of_all_heads(head_order, heads.kv, heads.dim)

        q_axes = ("query_heads", None)
        kv_axes = ("kv_heads", None)
        self.q_proj = Linear(q_input_size, q_size, bias="q" in biased, axes=q_axes, heads=heads, order=q_order)
        self.k_proj = Linear(kv_input_size, kv_size, bias="k" in biased, axes=kv_axes, heads=heads, order=k_order)
        self.v_proj = Linear(kv_input_size, kv_size, bias="v" in biased, axes=kv_axes, heads=heads)
        self.o_proj = Linear(q_size, width, bias="o" in biased, axes=(None, "query_heads"), heads=heads)
        self.q_norm = head_norm(heads, "query_heads") if head_norm else nn.Identity()
        self.k_norm = head_norm(heads, "kv_heads") if head_norm else nn.Identity()

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend, source: Tensor | None = None) -> Tensor:
        """`x` attends over `source`, or else over itself."""
        if source is None:
            projections = fused_linear(x, self.q_proj, self.k_proj, self.v_proj)
        else:
            projections = [self.q_proj(x), self.k_proj(source), self.v_proj(source)]
        q, k, v = (projection.unflatten(-1, (-1, self.head_dim)) for projection in projections)
        q = self.q_norm(q)
        k = self.k_norm(k)
        if angles:
            q = apply_rotary(q, angles.of_queries())
            k = apply_rotary(k, angles)
        output = attend(q, k, v, self.scale)
        return self.o_proj(output.flatten(-2))


def _order_of_all_heads(head_order: np.ndarray | None, num_heads: int, head_dim: int) -> np.ndarray | None:
    if head_order is None:
        return None
    return np.arange(num_heads * head_dim).reshape(num_heads, head_dim)[:, head_order].ravel()


def within_tiles(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Each patch attends to the patches of its own tile."""
    (output,) = mark("tower_attention", [q, k, v], [(q.shape, q.dtype)], scale=scale)
    return output


def within_segments(segment_ids: Tensor, subsegments: Tensor | None = None, window: int | None = None) -> Attend:
    """Each patch attends to the patches of its own segment or, if given, of its own subsegment.

    Where the subsegments are windows, `window` is the most patches in one.
    """
    if subsegments is not None:
        # The kernels skip blocks only if the ids are sorted. They count down to the padding's 0, and so do these.
        segment_ids = segment_ids * MAX_SUBSEGMENTS - subsegments

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        (output,) = mark("tower_attention", [q, k, v, segment_ids], [(q.shape, q.dtype)], scale=scale, window=window)
        return output

    return attend


def eager_attention(key_mask: Tensor | None = None) -> Attend:
    """With no kernel, for few queries or few keys. A key is hidden where `key_mask`, [groups, keys], is 0."""

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        scores = q.float().transpose(1, 2) @ k.float().permute(0, 2, 3, 1) * scale  # [groups, heads, queries, keys]
        if key_mask is not None:
            scores = scores.masked_fill(key_mask[:, None, None] == 0, -1e30)
        output = scores.softmax(-1) @ v.float().transpose(1, 2)
        return output.transpose(1, 2).to(q.dtype)

    return attend


def causal_after(prefix_length: int) -> Attend:
    """With no kernel, for short sequences. Every row sees the whole prefix, and the rows after it up to itself."""

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        places = torch.arange(q.shape[1], dtype=torch.int32).to(q.device)
        is_hidden = (places > places[:, None]) & (places >= prefix_length)
        groups = q.unflatten(2, (k.shape[2], -1))  # [sequences, rows, KV heads, queries of each, dim]
        scores = torch.einsum("nqhgd,nkhd->nhgqk", groups.float(), k.float()) * scale
        weights = scores.masked_fill(is_hidden, -1e30).softmax(-1)
        return torch.einsum("nhgqk,nkhd->nqhgd", weights, v.float()).flatten(2, 3).to(q.dtype)

    return attend


class DynamicScaling(NamedTuple):
    """Dynamic NTK scaling: past the trained length, the frequencies fall as the sequence grows."""

    trained_length: int
    factor: float
    exponents: Tensor  # [pairs]

    def frequency_factors(self, last_positions: Tensor) -> Tensor:
        """[tokens, pairs], from the last position that the sequence has when each token is read."""
        excess = (last_positions + 1 - self.trained_length).clamp(min=0).float()
        stretch = 1 + excess * (self.factor / self.trained_length)
        return (stretch.log()[:, None] * self.exponents.to(stretch.device)).exp()


class QueryScaling(NamedTuple):
    """Queries grow by a step each time that the position passes a multiple of the trained length."""

    trained_length: int
    beta: float

    def gains(self, positions: Tensor) -> Tensor:
        num_passed = torch.div(positions, self.trained_length, rounding_mode="trunc")
        return 1 + self.beta * (1 + num_passed.float()).log()


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary embedding. Positions may have several axes, as in M-RoPE, and each pair of a head follows one."""

    rates: Tensor  # [axes, pairs]: a pair's frequency on the axis that it follows, and 0 on the others
    gain: float = 1.0  # multiplies cos and sin. transformers calls it the attention factor
    dynamic: DynamicScaling | None = None  # it reads a last axis of the positions, which no pair follows
    query_scaling: QueryScaling | None = None  # it acts through cos and sin, so the whole head must rotate

    @classmethod
    def over(cls, rates: Tensor, axes: Sequence[int], gain: float = 1.0) -> Self:
        """From each pair's frequency, and the axis that it follows."""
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
        """`dim` is a head's size. Unless `scaled`, the config's rope scaling is ignored."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        rope_type = parameters["rope_type"] if scaled else "default"
        rotary_dim = int(dim * parameters.get("partial_rotary_factor", 1))
        if rope_type == "default":
            rates = frequencies(rotary_dim, parameters["rope_theta"])
            gain = 1.0
        elif rope_type in ROPE_SCALINGS:
            rates, gain = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        else:
            supported = ", ".join(ROPE_SCALINGS)
            raise CheckpointError(f"the rope type {rope_type} is not supported; default, {supported} are")
        axes = axes or [0] * len(rates)
        if not len(axes) == len(rates) == rotary_dim // 2:
            raise CheckpointError(f"the rope parameters {parameters} do not cover a head of size {rotary_dim}")
        rotary = cls.over(rates, axes, gain)
        if rope_type != "dynamic":
            return rotary
        exponents = -torch.arange(0, rotary_dim, 2, dtype=torch.float32) / (rotary_dim - 2)
        dynamic = DynamicScaling(config.max_position_embeddings, parameters["factor"], exponents)
        with_last_axis = functional.pad(rotary.rates, (0, 0, 0, 1))
        return cls(with_last_axis, gain, dynamic)

    def angles(self, positions: Tensor) -> Angles:
        """`positions` is [axes, tokens]."""
        rates = self.rates.to(positions.device)[:, None]  # [axes, 1, pairs]
        if self.dynamic:
            rates = rates * self.dynamic.frequency_factors(positions[-1])
        positions = positions[: len(rates)]  # they have one more axis if another of the model's layers is dynamic
        angles = (positions[:, :, None].float() * rates).sum(0)[:, None]
        query_gain = self.query_scaling.gains(positions[0])[:, None, None] if self.query_scaling else None
        return Angles(cos=angles.cos() * self.gain, sin=angles.sin() * self.gain, query_gain=query_gain)


def apply_rotary(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [..., tokens, heads, dim]. A head's rotated part comes first, and a pair spans that part's halves."""
    cos, sin = angles.cos, angles.sin
    num_pairs = cos.shape[-1]
    wide = x.float()
    first = wide[..., :num_pairs]
    second = wide[..., num_pairs : 2 * num_pairs]
    unrotated = wide[..., 2 * num_pairs :]
    parts = [first * cos - second * sin, second * cos + first * sin]
    if unrotated.shape[-1]:
        parts.append(unrotated)
    return torch.cat(parts, dim=-1).to(x.dtype)


def frequencies(dim: int, base: float) -> Tensor:
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)


def mrope_axes(sections: Sequence[int]) -> list[int]:
    """The axis that each pair follows, where each axis has one run of pairs. [2, 1] gives [0, 0, 1]."""
    axes = []
    for axis, size in enumerate(sections):
        axes += [axis] * size
    return axes


def interleaved_mrope_axes(sections: Sequence[int], num_pairs: int) -> list[int]:
    """The same, where the axes take turns until their sections are used up. The first axis has the rest."""
    axes = []
    for pair in range(num_pairs):
        turn, axis = divmod(pair, len(sections))
        axes.append(axis if turn < sections[axis] else 0)
    return axes


def scaled_length(config: Any) -> int:
    """How many positions a model has once its rope is scaled, as vLLM counts them."""
    published_length = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope] if "rope_type" in rope else filter(None, rope.values())
    includes_linear_factor = type(config).model_type == "gemma3_text"  # in its published length
    lengths = [published_length]
    for parameters in by_layer_type:
        rope_type = parameters["rope_type"]
        factor = parameters.get("factor") or 1
        if rope_type == "yarn":
            lengths.append(parameters["original_max_position_embeddings"] * factor)
        elif rope_type == "dynamic" or (rope_type == "linear" and not includes_linear_factor):
            lengths.append(published_length * factor)
    return int(max(lengths))
