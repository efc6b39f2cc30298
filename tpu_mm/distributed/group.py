"""A group of hosts: progress, agreement and failure."""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from tpu_mm.distributed.cluster import Network
from tpu_mm.distributed.transport import Control
from tpu_mm.errors import HostError, OptionError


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


T = TypeVar("T")

GRACE_SECONDS = 5  # from a failure to host 0's forced exit
FAREWELL_SECONDS = 2  # for a last message to arrive
STALL_FACTOR = 4  # a step may take so many times --host-timeout


class Failure(NamedTuple):
    message: str
    status: int
    time: float


class Group(ABC):
    """What host 0 and the followers have in common."""

    def __init__(self, network: Network, timeout: int, join_timeout: int) -> None:
        self.network = network
        self.membership, self.progress = network.membership, Progress()
        self.failure: Failure | None = None
        self.raised = False  # whether the program has been told of it
        self.asked_to_stop = False  # by a signal to a follower. A server then drains
        self._timeout, self.join_timeout = timeout, join_timeout
        self._changed = threading.Condition()
        self._inbox: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._names = {0: self.membership.driver}
        self._control = Control(network, timeout, self)

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Every host calls this with a value, and each gets them all."""

    @abstractmethod
    def call(self, work: Callable[[], T]) -> T:
        """Run what waits for the devices, and so for the other hosts."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """This host cannot go on, so none can."""

    @abstractmethod
    def received(self, peer: bytes, message: Any) -> None: ...

    @abstractmethod
    def lost(self, peer: bytes) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Around what the other hosts count on. An error in it ends them all."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def check(self) -> None:
        if self.failure:
            self.raised = True
            raise HostError(self.failure.message)

    def _until(self, done: Callable[[], Any], seconds: float | None = None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: done() or self.failure, seconds and min(seconds, threading.TIMEOUT_MAX))
        if not done():
            self.check()
        return bool(done())

    def _notify(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _name(self, *hosts: int) -> str:
        return " and ".join(f"host {n} ({self._names[n]})" if n in self._names else f"host {n}" for n in hosts)

    def _gone(self, host: int) -> str:
        return f"{self._name(host)} has died, or has been silent for {self._timeout} s"


def status_of(error: BaseException) -> int:
    return 2 if isinstance(error, ValueError) else 1


def leave(status: int, message: str = "") -> NoReturn:
    """From any thread. An orderly exit would wait for devices that wait for a host that is gone."""
    with suppress(Exception):
        if message:
            print(f"tpu-mm: error: {message}", file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(status)


SHOWN = 3


def agree(group: Group, what: str, facts: Mapping[str, Any]) -> None:
    first, *others = group.gather(dict(facts))
    for host, theirs in enumerate(others, 1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            shown = "; ".join(
                f"{name} is {_shown(theirs.get(name))} on host {host} and {_shown(first.get(name))} on host 0"
                for name in names[:SHOWN]
            )
            more = f"; and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
            raise OptionError(f"the hosts' {what} differ: {shown}{more}")


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)[:80]
