"""A graph to compile, and the key under which a bundle keeps it."""

import hashlib
import json
import platform
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.sharding import PartitionSpec

from precompile.target import Target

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


Key = dict[str, Any]  # flat, with dotted names, so that a miss can name the field that differs


def key_of(graph: Graph, target: Target) -> Key:
    libraries = ["jax", "jaxlib", "torch", "torch_xla", *(["libtpu"] if target.chip else [])]
    fields = {
        "target": target.name,
        "tensor_parallel_size": len(target.devices),
        "hosts": target.hosts,
        "device": {"kind": target.devices[0].device_kind, "places": _places(target)},
        **graph.key,
        "version": {library: version(library) for library in libraries},
        "compile_path": source_digest(Path(__file__).parent),
        "compiler_options": dict(graph.compiler_options),
        "arguments": digest(str([(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(graph.args)])),
    }
    if target.platform == "cpu":
        fields["cpu_features"] = _cpu_features()
    return json.loads(json.dumps(dict(_flatten(fields))))  # as it will read back: tuples become lists


def differences(stored: Key, wanted: Key) -> list[str]:
    fields = [field for field in wanted | stored if stored.get(field) != wanted.get(field)]
    named = [field for field in fields if field not in ("arguments", "device.places")]  # they follow from these
    return [
        f"{field} is {str(wanted.get(field))[:120]} here and {str(stored.get(field))[:120]} in the bundle"
        for field in named or fields
    ]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


@cache
def version(library: str) -> str:
    return metadata.version(library).partition("+")[0]  # torch's CPU and CUDA builds trace alike


@cache
def source_digest(*paths: Path) -> str:
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return digest("\0".join(file.read_text(encoding="utf-8") for file in files))


def _places(target: Target) -> list[Any] | None:
    """An executable for several devices is tied to their ids and links. One for a single device loads on any."""
    if len(target.devices) == 1:
        return None
    return [[device.id, *getattr(device, "coords", ())] for device in target.devices]


@cache
def _cpu_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return digest(" ".join([platform.machine(), *sorted(flags.split())]))


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
