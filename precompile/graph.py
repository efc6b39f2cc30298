"""What to compile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import PartitionSpec

Kernels = Mapping[str, Callable[..., Any]]
"""A JAX function for each marker's name. It takes the marker's operands, and its attributes by keyword."""

TorchCall = Callable[..., Any]
"""`call(function, *args)` runs a picklable PyTorch function on pytrees of JAX values, inside a graph."""


@dataclass(frozen=True)
class Graph:
    name: str
    function: Callable[..., Any]  # JAX: takes a TorchCall, then `args`
    args: tuple[Any, ...]  # pytrees of jax.ShapeDtypeStruct; one with no sharding is whole on every device
    key: Mapping[str, Any]  # what changes the graph, apart from the target and the libraries; JSON values
    donate: tuple[int, ...] = ()  # the args that are updated in place
    results: Any = field(default_factory=PartitionSpec)  # how they are split: a prefix of their pytree
    kernels: Kernels = field(default_factory=dict)
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    # The first of `args` is a dict, and the executable takes only the arrays that it reads. Each slows a call.
    weighted: bool = False
