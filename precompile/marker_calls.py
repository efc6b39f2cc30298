"""Finds which kernels a graph calls, and at what shapes, with no lowering process."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from precompile import marker
from precompile.graph import Graph
from precompile.link import Marker
from precompile.tracing import Shape

_lock = threading.Lock()  # `marker.emit` is global


def marker_calls(graph: Graph) -> list[Marker]:
    """The graph's PyTorch functions run on the meta device, which holds only shapes."""
    calls: list[Marker] = []

    def record(
        name: str, operands: Sequence[torch.Tensor], results: Sequence[marker.ResultSpec], attributes: str
    ) -> list[torch.Tensor]:
        calls.append(Marker(name, list(map(Shape.of, operands)), json.loads(attributes)))
        return [torch.empty(tuple(shape), dtype=dtype, device="meta") for shape, dtype in results]

    with _lock, torch.no_grad():
        marker.emit = record
        try:
            jax.eval_shape(lambda *args: graph.function(_call_on_meta_device, *args), *graph.args)
        finally:
            marker.emit = None
    return calls


def _call_on_meta_device(function: Callable[..., Any], *args: Any) -> Any:
    def to_tensor(array: jax.Array) -> torch.Tensor:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")

    def to_array(tensor: torch.Tensor) -> jax.Array:
        return jnp.zeros(*Shape.of(tensor))

    return jax.tree.map(to_array, function(*jax.tree.map(to_tensor, args)))
