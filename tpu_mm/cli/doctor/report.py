"""The doctor's report. Its fields are the keys of `doctor --json`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    problem: str
    remedy: str


@dataclass(frozen=True)
class KernelReport:
    name: str
    shape: tuple[int, ...]  # of the queries, or of the experts' input
    interpreted: bool
    agrees: bool
    difference: float | None
    seconds: float | None
    twin_seconds: float | None


@dataclass
class Report:
    versions: dict[str, str | None] = field(default_factory=dict)  # None if the library is not installed
    machine: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    kernels: list[KernelReport] = field(default_factory=list)
    executable_reloads: bool | None = None  # None if there is no device to try it on
    problems: list[Problem] = field(default_factory=list)

    def add_problem(self, problem: str, *, remedy: str) -> None:
        self.problems.append(Problem(problem, remedy))
