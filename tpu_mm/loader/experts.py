"""Reads a stack of experts' matrices from any of the layouts that checkpoints have.

- One tensor for each expert, `experts.N.gate_proj.weight`, as [out, in].
- Stacked: `experts.gate_up_proj` is [experts, 2 x intermediate, width], gate first, and `experts.down_proj` is
  [experts, width, intermediate].
- Stacked and transposed, under the same names. Qwen3-VL-MoE is published so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import ZERO, ParamSource
from tpu_mm.loader.tensor_files import StoredTensor


class StoredExperts(NamedTuple):
    """Where each expert's matrix lies."""

    matrices: Sequence[StoredTensor]  # by expert
    transposed: bool  # whether they are [width, intermediate], and so the other way round from ours
    part: range  # of the intermediate axis, which may hold both the gate's and the up projection's

    def matrix(self, expert: int) -> torch.Tensor:
        """[intermediate, width]."""
        stored = self.matrices[expert]
        if self.transposed:
            return stored.rows(np.arange(stored.shape[0]))[:, self.part.start : self.part.stop].T
        return stored.rows(np.array(self.part))

    def rows(self, indices: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
        """These experts, with zeros for ZERO. No other expert is read."""
        width = self.matrices[0].shape[0 if self.transposed else 1]
        stack = torch.zeros(len(indices), len(self.part), width, dtype=dtype)
        for place, expert in enumerate(indices):
            if expert != ZERO:
                stack[place] = self.matrix(expert)
        return stack


def separate_experts(tensors: Mapping[int, StoredTensor], source: ParamSource) -> StoredExperts:
    """`tensors` are by expert."""
    num_experts, intermediate_size, width = source.stored
    for expert in range(num_experts):
        if expert not in tensors:
            other, tensor = next(iter(tensors.items()))
            name = tensor.name.replace(f".experts.{other}.", f".experts.{expert}.")
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
    transposed = source.expert_output_axis == 2
    for expert, tensor in tensors.items():
        if expert >= num_experts:
            raise CheckpointError(f"the checkpoint has {tensor.name}, but config.json implies {num_experts} experts")
        tensor.check([width, intermediate_size] if transposed else [intermediate_size, width])
    return StoredExperts([tensors[expert] for expert in range(num_experts)], transposed, range(intermediate_size))


def stacked_experts(gate_up: StoredTensor, down: StoredTensor, source: ParamSource) -> dict[str, StoredExperts]:
    """By projection.

    Only the shapes tell whether the tensors are transposed, and a square one's does not. But the two are never both
    square, so the other one decides.
    """
    num_experts, intermediate_size, width = source.stored
    gate_up_shape = [2 * intermediate_size, width]
    down_shape = [width, intermediate_size]
    if width == intermediate_size:
        is_flipped = list(gate_up.shape[1:]) == gate_up_shape[::-1]
    else:
        is_flipped = list(down.shape[1:]) == down_shape[::-1]
    if is_flipped:
        gate_up_shape.reverse()
        down_shape.reverse()
    gate_ups = _unstacked(gate_up, [num_experts, *gate_up_shape])
    downs = _unstacked(down, [num_experts, *down_shape])
    return {
        "gate_proj": StoredExperts(gate_ups, is_flipped, range(intermediate_size)),
        "up_proj": StoredExperts(gate_ups, is_flipped, range(intermediate_size, 2 * intermediate_size)),
        "down_proj": StoredExperts(downs, not is_flipped, range(intermediate_size)),
    }


def _unstacked(stack: StoredTensor, shape: list[int]) -> list[StoredTensor]:
    stack.check(shape)
    num_bytes = (stack.end - stack.start) // shape[0]
    starts = range(stack.start, stack.end, num_bytes)
    return [replace(stack, shape=tuple(shape[1:]), start=start, end=start + num_bytes) for start in starts]
