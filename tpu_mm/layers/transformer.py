"""The one transformer layer, which every tower and decoder configures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor, nn

from precompile.marker import mark
from tpu_mm.layers.attention import Angles, Attend, Attention
from tpu_mm.layers.linear import MLP, GatedMLP, Heads, parameter
from tpu_mm.layers.norms import LayerNorm, Norm

HeadNorm = Callable[[Heads, str], nn.Module]  # for the axis query_heads or kv_heads


@dataclass(frozen=True)
class LayerConfig:
    width: int
    heads: Heads
    hidden: int
    act: str
    eps: float
    norm_type: type[Norm] = LayerNorm
    gated: bool = False
    biased: str = "qkvo"  # attention's products
    mlp_bias: bool = True
    norm_on: Literal["input", "output", "both", "sum"] = "input"  # of attention and of the MLP; sum has the residual
    gains: bool = False  # learned, on their outputs
    head_norm: HeadNorm | None = None  # of queries and keys
    head_order: np.ndarray | None = None  # the published place of each element of a query or key
    scale: float | None = None  # of the scores, unless it follows from the heads' size

    @classmethod
    def of_tower(cls, width: int, heads: int, hidden: int, act: str, eps: float, **rest: Any) -> Self:
        return cls(width, Heads(heads, heads, width // heads), hidden, act, eps, **rest)

    @classmethod
    def from_config(cls, config: Any, **rest: Any) -> Self:
        """A tower's, under transformers' usual names."""
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        return cls.of_tower(*sizes, config.hidden_act, config.layer_norm_eps, **rest)

    def norm(self) -> Norm:
        return self.norm_type(self.width, self.eps)


class Gain(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Layer(nn.Module):
    def __init__(self, shape: LayerConfig) -> None:
        super().__init__()
        width, self.norm_on = shape.width, shape.norm_on
        last: Any = shape.norm if shape.norm_on == "both" else partial(Gain, width) if shape.gains else nn.Identity
        self.layer_norm1, self.layer_norm2, self.last1, self.last2 = shape.norm(), shape.norm(), last(), last()
        self.self_attn = Attention(width, shape.heads, shape.biased, shape.head_norm, shape.head_order, shape.scale)
        self.mlp = (GatedMLP if shape.gated else MLP)(width, shape.hidden, width, shape.act, shape.mlp_bias)

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        return self.feed_forward(self.attention(x, angles, attend))

    def attention(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        return self._add(x, lambda y: self.last1(self.self_attn(y, angles, attend)), self.layer_norm1)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._add(x, lambda y: self.last2(self.mlp(y)), self.layer_norm2)

    def _add(self, x: Tensor, branch: Callable[[Tensor], Tensor], norm: Norm) -> Tensor:
        if self.norm_on == "sum":
            return norm(x + branch(x))
        return x + (norm(branch(x)) if self.norm_on == "output" else branch(norm(x)))


class Stack(nn.Module):
    """A tower's layers."""

    def __init__(self, shape: LayerConfig, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(shape) for _ in range(depth))

    def forward(self, x: Tensor, attend: Attend | Sequence[Attend], angles: Angles | None = None) -> list[Tensor]:
        """The input, then each layer's output: [tiles, patches, width]. `attend` may differ by layer."""
        states = [x]
        for index, layer in enumerate(self.layers):
            states.append(layer(states[-1], angles, attend[index] if isinstance(attend, Sequence) else attend))
        return list(map(_settled, states))


def _settled(x: Tensor) -> Tensor:
    """XLA keeps the residual sum in the products' shape. For a reader in another, it would add up every layer's
    branch again, and hold them all until then."""
    rows = x.flatten(0, 1)
    return mark("barrier", [rows], [(rows.shape, rows.dtype)])[0].unflatten(0, x.shape[:2])
