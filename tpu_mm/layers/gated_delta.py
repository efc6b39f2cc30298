"""Gated DeltaNet: a recurrent layer in place of attention. kernels/gated_delta.py has its rule."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from precompile.marker import mark
from tpu_mm.layers.kv_cache import RecurrentCache, RecurrentSpec, StateSpec
from tpu_mm.layers.linear import Heads, Linear, fused_linear, parameter
from tpu_mm.layers.norms import GatedRMSNorm

# A key head serves several value heads, as a KV head serves query heads. So the devices split them in the same way.
KEY_AXIS = "kv_heads"
VALUE_AXIS = "query_heads"


class DeltaShape(NamedTuple):
    num_key_heads: int  # and as many query heads
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int  # of the convolution

    def heads(self, dim: int) -> Heads:
        """For an axis on which each head has `dim` entries."""
        return Heads(query=self.num_value_heads, kv=self.num_key_heads, dim=dim)

    @property
    def cache_spec(self) -> RecurrentSpec:
        """The kernel's `States`. The memory sums over the whole context, so it is float32 in every dtype."""

        def state(axis: str, dim: int, *more_sizes: int) -> StateSpec:
            heads = self.heads(dim)
            return StateSpec((heads.along(axis) * dim, *more_sizes), (axis,), heads, dtype="float32")

        num_inputs = self.num_taps - 1
        qk_history = state(KEY_AXIS, num_inputs * 2 * self.key_dim)
        v_history = state(VALUE_AXIS, num_inputs * self.value_dim)
        memory = state(VALUE_AXIS, 1, self.key_dim, self.value_dim)
        return RecurrentSpec((qk_history, v_history, memory))


class GatedDeltaNet(nn.Module):
    packed_modules = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "in_proj_a", "in_proj_b")

    def __init__(self, width: int, shape: DeltaShape, eps: float) -> None:
        super().__init__()
        self.shape = shape
        keys = shape.heads(shape.key_dim)
        values = shape.heads(shape.value_dim)
        scalars = shape.heads(1)

        def projection(axis: str, heads: Heads) -> Linear:
            return Linear(width, heads.along(axis) * heads.dim, bias=False, axes=(axis, None), heads=heads)

        def filters(axis: str, heads: Heads) -> nn.Parameter:
            return parameter(heads.along(axis) * heads.dim, 1, shape.num_taps, matrix=True, axes=(axis,), heads=heads)

        self.in_proj_q = projection(KEY_AXIS, keys)
        self.in_proj_k = projection(KEY_AXIS, keys)
        self.in_proj_v = projection(VALUE_AXIS, values)
        self.in_proj_z = projection(VALUE_AXIS, values)  # the output's gate
        self.in_proj_a = projection(VALUE_AXIS, scalars)  # for the decay
        self.in_proj_b = projection(VALUE_AXIS, scalars)  # for beta
        self.q_filters = filters(KEY_AXIS, keys)
        self.k_filters = filters(KEY_AXIS, keys)
        self.v_filters = filters(VALUE_AXIS, values)
        self.A_log = parameter(shape.num_value_heads, axes=(VALUE_AXIS,), heads=scalars)
        self.dt_bias = parameter(shape.num_value_heads, axes=(VALUE_AXIS,), heads=scalars)
        self.norm = GatedRMSNorm(shape.value_dim, eps)
        value_width = shape.num_value_heads * shape.value_dim
        self.out_proj = Linear(value_width, width, bias=False, axes=(None, VALUE_AXIS), heads=values)

    def forward(self, hidden: Tensor, cache: RecurrentCache) -> Tensor:
        q, k, v, gate, a, b = fused_linear(hidden, *(getattr(self, name) for name in self.packed_modules))
        q, k = (part.unflatten(-1, (-1, self.shape.key_dim)) for part in (q, k))
        v, gate = (part.unflatten(-1, (-1, self.shape.value_dim)) for part in (v, gate))
        log_decay = -self.A_log.float().exp() * functional.softplus(a.float() + self.dt_bias.float())
        beta = torch.sigmoid(b.float())

        filters = [self.q_filters, self.k_filters, self.v_filters]
        output, *states = mark(
            "gated_delta",
            operands=[q, k, v, log_decay, beta, *filters, *cache.states, *cache.metadata],
            results=[(array.shape, array.dtype) for array in (v, *cache.states)],
        )
        cache.states[:] = states
        return self.out_proj(self.norm(output, gate).flatten(-2))
