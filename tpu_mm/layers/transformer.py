"""The transformer layer that every tower and decoder configures, and its MLPs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Angles, Attend, Attention
from tpu_mm.layers.linear import Heads, Linear, fused_linear, parameter
from tpu_mm.layers.norms import LayerNorm, Norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
    "relu": functional.relu,
    "relu2": lambda hidden: functional.relu(hidden).square(),
    "silu": functional.silu,
}
# An MLP is sharded along its intermediate size: the first layer by outputs, and the second by inputs.
COLUMN_PARALLEL = ("hidden", None)
ROW_PARALLEL = (None, "hidden")

HeadNorm = Callable[[Heads, str], nn.Module]  # makes the norm for the axis query_heads or kv_heads


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    width: int
    heads: Heads
    intermediate_size: int
    act: str
    eps: float
    norm_type: type[Norm] = LayerNorm
    gated: bool = False  # whether the MLP is a `GatedMLP`
    make_mlp: Callable[[], nn.Module] | None = None  # for one that is neither that nor an `MLP`, such as experts
    biased: str = "qkvo"  # which of attention's projections have a bias
    mlp_bias: bool = True
    # Where attention and the MLP each have their norm. "sum" is after the residual has been added.
    norm_on: Literal["input", "output", "both", "sum"] = "input"
    layer_scale: bool = False  # whether their outputs are multiplied by a learned vector
    head_norm: HeadNorm | None = None  # of queries and keys
    head_order: np.ndarray | None = None  # the checkpoint's index of each element of a query or key
    scale: float | None = None  # of the attention scores; None for the inverse square root of a head's size

    @classmethod
    def of_tower(cls, *, width: int, num_heads: int, **fields: Any) -> Self:
        """A tower's heads divide its width, and each has its own keys and values."""
        heads = Heads(query=num_heads, kv=num_heads, dim=width // num_heads)
        return cls(width=width, heads=heads, **fields)

    @classmethod
    def from_config(cls, config: Any, **fields: Any) -> Self:
        """For a tower whose config has transformers' usual names."""
        return cls.of_tower(
            width=config.hidden_size,
            num_heads=config.num_attention_heads,
            intermediate_size=config.intermediate_size,
            act=config.hidden_act,
            eps=config.layer_norm_eps,
            **fields,
        )

    def make_norm(self) -> Norm:
        return self.norm_type(self.width, self.eps)

    def build_mlp(self) -> nn.Module:
        if self.make_mlp:
            return self.make_mlp()
        mlp_type = GatedMLP if self.gated else MLP
        return mlp_type(self.width, self.intermediate_size, self.width, act=self.act, bias=self.mlp_bias)


class TransformerLayer(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.norm_on = config.norm_on
        self.layer_norm1 = config.make_norm()
        self.layer_norm2 = config.make_norm()
        self.last1 = _last_of_branch(config)
        self.last2 = _last_of_branch(config)
        self.self_attn = Attention(
            config.width,
            config.heads,
            config.biased,
            head_norm=config.head_norm,
            head_order=config.head_order,
            scale=config.scale,
        )
        self.mlp = config.build_mlp()

    def forward(self, hidden: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        return self.feed_forward(self.attention(hidden, angles, attend))

    def attention(self, hidden: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        def branch(inputs: Tensor) -> Tensor:
            return self.last1(self.self_attn(inputs, angles, attend))

        return self._add_branch(hidden, branch, self.layer_norm1)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        def branch(inputs: Tensor) -> Tensor:
            return self.last2(self.mlp(inputs))

        return self._add_branch(hidden, branch, self.layer_norm2)

    def _add_branch(self, residual: Tensor, branch: Callable[[Tensor], Tensor], norm: Norm) -> Tensor:
        if self.norm_on == "sum":
            return norm(residual + branch(residual))
        if self.norm_on == "output":
            return residual + norm(branch(residual))
        return residual + branch(norm(residual))  # for "both", the branch ends in a norm of its own


def _last_of_branch(config: LayerConfig) -> nn.Module:
    """What the output of attention or of the MLP goes through before it is added to the residual."""
    if config.norm_on == "both":
        return config.make_norm()
    if config.layer_scale:
        return LayerScale(config.width)
    return nn.Identity()


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.weight


class LayerStack(nn.Module):
    """A tower's layers."""

    def __init__(self, config: LayerConfig, num_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(num_layers))

    def forward(
        self, hidden: Tensor, attend: Attend | Sequence[Attend], angles: Angles | None = None, first_layer: int = 0
    ) -> list[Tensor]:
        """The input and then each layer's output, all [tiles, patches, width].

        `attend` may be a list, with one for each layer that is to run.
        """
        attends = attend if isinstance(attend, Sequence) else [attend] * len(self.layers)
        states = [hidden]
        for layer, layer_attend in zip(self.layers[first_layer:], attends):
            states.append(layer(states[-1], angles, layer_attend))
        return [with_barrier(state) for state in states]


def with_barrier(hidden: Tensor) -> Tensor:
    """Makes XLA compute the residual sum here.

    XLA keeps that sum in the matmuls' flat shape. If the next operation wanted another shape, XLA would add up every
    layer's branch again for it, and hold them all in memory until then.
    """
    flat = hidden.flatten(0, 1)
    (flat,) = mark("barrier", [flat], [(flat.shape, flat.dtype)])
    return flat.unflatten(0, hidden.shape[:2])


class MLP(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = True) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, hidden, bias=bias, axes=COLUMN_PARALLEL)
        self.fc2 = Linear(hidden, outputs, bias=bias, axes=ROW_PARALLEL)
        self.act = activation(act)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(hidden)))


class GatedMLP(nn.Module):
    packed_modules = ("gate_proj", "up_proj")

    def __init__(self, inputs: int, hidden: int, outputs: int, act: str, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(inputs, hidden, bias=bias, axes=COLUMN_PARALLEL)
        self.up_proj = Linear(inputs, hidden, bias=bias, axes=COLUMN_PARALLEL)
        self.down_proj = Linear(hidden, outputs, bias=bias, axes=ROW_PARALLEL)
        self.act = activation(act)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = fused_linear(hidden, self.gate_proj, self.up_proj)
        return self.down_proj(self.act(gate) * up)


def llava_projector(config: Any, inputs: int) -> MLP:
    """The MLP from a tower's features to the decoder's width, as LLaVA's config and its followers' describe it."""
    width = config.text_config.hidden_size
    bias = getattr(config, "multimodal_projector_bias", True)
    return MLP(inputs, width, width, act=config.projector_hidden_act, bias=bias)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"the activation {name} is not supported; {', '.join(ACTIVATIONS)} are")
    return ACTIVATIONS[name]
