"""What the lowering process and its parent say to each other."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Shape(NamedTuple):
    dims: tuple[int, ...]
    dtype: str


class Job(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]  # pytrees of indices into `leaves`
    leaves: list[Shape]


class Constant(NamedTuple):
    values: Any  # nested lists
    shape: Shape


class Lowered(NamedTuple):
    bytecode: bytes  # StableHLO
    sources: list[int | Constant]  # for each of the module's parameters: an index into the job's leaves, or a value
    leaves: list[Shape]  # the module's results
    results: Any  # a pytree of indices into `leaves`
