"""Tells a stuck step from an idle slice, and finds the host that holds it up."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple


class Mark(NamedTuple):
    launches: int = 0  # of graphs. Every host launches the same ones, so the host with the fewest is behind
    calls: int = 0  # that have returned
    busy: bool = False


class Progress:
    """This host's."""

    def __init__(self) -> None:
        self._launches, self._calls, self._busy = 0, 0, False

    @property
    def mark(self) -> Mark:
        return Mark(self._launches, self._calls, self._busy)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around what waits for the devices."""
        self._busy = True
        try:
            yield
        finally:
            self._calls, self._busy = self._calls + 1, False

    def counted(self, executable: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*args: Any) -> Any:
            self._launches += 1
            return executable(*args)

        return launch


class Stall:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._marks: Mapping[int, Mark] = {}
        self._since = time.monotonic()

    def culprits(self, marks: Mapping[int, Mark]) -> list[int]:
        """None, unless a host has waited for so long while no host got any further."""
        if marks != self._marks or not any(mark.busy for mark in marks.values()):
            self._marks, self._since = dict(marks), time.monotonic()
        if time.monotonic() - self._since < self.seconds:
            return []
        launches = {mark.launches for mark in marks.values()}
        if len(launches) == 1:
            return sorted(host for host, mark in marks.items() if mark.busy)
        return sorted(host for host, mark in marks.items() if mark.launches == min(launches))
