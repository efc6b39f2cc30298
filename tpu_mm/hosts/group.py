"""The hosts as a group: they meet, exchange values at start, watch each other, and end together."""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

from tpu_mm.errors import HostError
from tpu_mm.hosts.control import Control
from tpu_mm.hosts.network import Network
from tpu_mm.hosts.progress import Progress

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
