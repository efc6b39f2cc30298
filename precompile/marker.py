"""Markers: how a PyTorch function leaves a place for a JAX kernel, without importing torch_xla."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

ResultSpec = tuple[Sequence[int], torch.dtype]  # a shape and a dtype

emit: Callable[[str, Sequence[torch.Tensor], Sequence[ResultSpec], str], list[torch.Tensor]] | None = None
"""Writes a marker into the module that is being traced. The lowering process sets it, and `marker_calls`."""


def mark(
    name: str, operands: Sequence[torch.Tensor], results: Sequence[ResultSpec], **attributes: Any
) -> list[torch.Tensor]:
    """Stand in for the kernel `name`, which the linker supplies. Attributes are JSON values."""
    if emit is None:
        raise RuntimeError(f"{name} is a kernel's marker: it runs only inside a compiled graph")
    return emit(name, operands, results, json.dumps(attributes, sort_keys=True))
