"""The hosts as a group: they meet, exchange values at start, watch each other, and end together.

Host 0 is the hub, and tells the followers of any host's failure. A follower then exits at once. On host 0 the waiting
calls raise HostError, and the process has a few seconds to exit by itself.
"""

import logging
import os
import queue
import socket
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from precompile.errors import first_line
from tpu_mm.errors import HostError
from tpu_mm.hosts.control import DRIVER, Control
from tpu_mm.hosts.membership import Membership
from tpu_mm.hosts.progress import Mark, Progress, Stall

log = logging.getLogger(__name__)
T = TypeVar("T")

GRACE_SECONDS = 5  # from a failure to host 0's forced exit
FAREWELL_SECONDS = 2  # for a last message to arrive
STALL_FACTOR = 4  # a step may take so many times --host-timeout


class Failure(NamedTuple):
    message: str
    status: int
    time: float


class Group:
    """What host 0 and the followers have in common."""

    def __init__(self, membership: Membership, timeout: int, join_timeout: int) -> None:
        self.membership, self.progress = membership, Progress()
        self.failure: Failure | None = None
        self.raised = False  # whether the program has been told of it
        self._timeout, self.join_timeout = timeout, join_timeout
        self._changed = threading.Condition()
        self._inbox: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._names = {0: membership.driver}
        self._control = Control(membership, timeout, self)

    def gather(self, value: Any) -> list[Any]:
        """Every host calls this with a value, and each gets them all."""
        raise NotImplementedError

    def call(self, work: Callable[[], T]) -> T:
        """Run what waits for the devices, and so for the other hosts."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """This host cannot go on, so none can."""
        raise NotImplementedError

    def received(self, peer: bytes, message: Any) -> None:
        raise NotImplementedError

    def lost(self, peer: bytes) -> None:
        raise NotImplementedError

    def tick(self) -> None:
        raise NotImplementedError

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


class Driver(Group):
    def __init__(self, membership: Membership, timeout: int, join_timeout: int) -> None:
        super().__init__(membership, timeout, join_timeout)
        self._names[0] = socket.gethostname()
        self._hosts: dict[bytes, int] = {}  # those that are connected
        self._marks: dict[int, Mark] = {}
        self._stall, self._stopping = Stall(STALL_FACTOR * timeout), False
        self._work: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        threading.Thread(target=self._serve_calls, name="tpu-mm device", daemon=True).start()
        self._control.start()

    def gather(self, value: Any) -> list[Any]:
        followers = range(1, self.membership.hosts)
        if not self._until(lambda: all(self._inbox[host] for host in followers), self.join_timeout):
            late = [host for host in followers if not self._inbox[host]]
            absent = [host for host in late if host not in self._names]
            what = f"did not join {self.membership.coordinator}" if absent else "did not get on with starting"
            self._end(f"{self._name(*absent or late)} {what} within {self.join_timeout} s (--join-timeout)")
            self.check()
        values = [value, *(self._inbox[host].popleft() for host in followers)]
        self._tell("gathered", values)
        return values

    def call(self, work: Callable[[], T]) -> T:
        """In another thread, so that a failure or Ctrl-C can end the wait, and never cuts a step in half."""
        self.check()
        future: Future[T] = Future()
        future.add_done_callback(self._notify)
        self.soon(partial(copy_context().run, self._attempt, work, future))
        self._until(future.done)
        return future.result()

    def soon(self, work: Callable[[], Any]) -> None:
        """In turn with the calls, without waiting. Safe in a finaliser."""
        self._work.put(work)

    def fail(self, error: BaseException) -> None:
        self.raised = True
        self._end(f"{self._name(0)} failed: {first_line(error)}", status_of(error))

    def stop(self) -> None:
        """Let the followers exit, and give them a moment to."""
        if not self.failure:
            self._stopping = True
            self._tell("stop")
        deadline = time.monotonic() + FAREWELL_SECONDS
        while self._hosts and time.monotonic() < deadline:  # a signal handler may not take the lock
            time.sleep(0.01)

    def received(self, peer: bytes, message: Any) -> None:
        host = self._hosts.get(peer)
        match message:
            case ["hello", int(hosts), int(number), str(name)] if host is None:
                self._welcome(peer, hosts, number, name)
            case ["gather", value] if host:
                self._inbox[host].append(value)
                self._notify()
            case ["mark", mark] if host:
                self._marks[host] = Mark(*mark)
            case ["failed", cause, status] if host:
                self._end(f"{self._name(host)} failed: {cause}", status)

    def lost(self, peer: bytes) -> None:
        if (host := self._hosts.pop(peer, None)) and not self._stopping:
            self._end(self._gone(host))

    def tick(self) -> None:
        if self.failure and time.monotonic() > self.failure.time + GRACE_SECONDS:
            leave(self.failure.status, self.failure.message)
        if stuck := self._stall.culprits(self._marks | {0: self.progress.mark}):
            self._end(f"a step has hung on {self._name(*stuck)} for {self._stall.seconds} s")

    def _welcome(self, peer: bytes, hosts: int, host: int, name: str) -> None:
        if self.failure:
            self._control.send(peer, "failed", *self.failure[:2])
        elif len(self._names) == self.membership.hosts:  # a latecomer must not harm a running slice
            self._control.send(peer, "failed", f"{self.membership.coordinator} has all its hosts already", 2)
        else:
            self._hosts[peer] = host
            self._control.send(peer, "welcome")
            if hosts != self.membership.hosts:
                self._end(f"--num-hosts is {hosts} on host {host} and {self.membership.hosts} on host 0", 2)
            elif host in self._names:
                self._end(f"two hosts have --host-id {host}: {self._names[host]} and {name}", 2)
            self._names[host] = name

    def _attempt(self, work: Callable[[], Any], future: Future[Any]) -> None:
        try:
            with self.progress.working():
                result = work()
        except Exception as error:
            # A lost host shows first as a collective's error. Give the control link time to name it.
            with self._changed:
                self._changed.wait_for(lambda: self.failure, FAREWELL_SECONDS)
            self._end(f"{self._name(0)} failed: {first_line(error)}", status_of(error))
        else:
            future.set_result(result)

    def _serve_calls(self) -> None:
        while True:
            self._work.get()()

    def _end(self, message: str, status: int = 1) -> None:
        with self._changed:
            if not self.failure and not self._stopping:
                self._tell("failed", message, status)
                self.failure = Failure(message, status, time.monotonic())
                self._changed.notify_all()

    def _tell(self, *message: Any) -> None:
        for peer in list(self._hosts):
            self._control.send(peer, *message)


class Follower(Group):
    def __init__(self, membership: Membership, timeout: int, join_timeout: int) -> None:
        super().__init__(membership, timeout, join_timeout)
        self._stall = Stall((STALL_FACTOR + 1) * timeout)  # host 0 sees more, so its verdict comes first
        self._welcomed, self._reported = False, (Mark(), 0.0)
        self._control.send(DRIVER, "hello", membership.hosts, membership.host, socket.gethostname())
        self._control.start()

    def gather(self, value: Any) -> list[Any]:
        self._control.send(DRIVER, "gather", value)
        if not self._until(lambda: self._welcomed, self.join_timeout):
            coordinator = self.membership.coordinator
            leave(1, f"host 0 did not answer at {coordinator} within {self.join_timeout} s (--join-timeout)")
        if not self._until(lambda: self._inbox[0], self.join_timeout + GRACE_SECONDS):
            raise HostError(
                f"{self._name(0)} did not get on with starting within {self.join_timeout} s (--join-timeout)"
            )
        return self._inbox[0].popleft()

    def call(self, work: Callable[[], T]) -> T:
        try:
            with self.progress.working():
                return work()
        except Exception:
            time.sleep(FAREWELL_SECONDS / 2)  # if a host is lost, the control link says which and exits
            raise

    def fail(self, error: BaseException) -> NoReturn:
        self.failure = Failure(first_line(error), status_of(error), time.monotonic())
        self._control.send(DRIVER, "failed", *self.failure[:2])
        time.sleep(FAREWELL_SECONDS)  # host 0's echo ends this sooner
        leave(self.failure.status, self.failure.message)

    def received(self, peer: bytes, message: Any) -> None:
        match message:
            case ["welcome"]:
                self._welcomed = True
            case ["gathered", values]:
                self._inbox[0].append(values)
            case ["failed", cause, status]:
                self._leave(status, cause)
            case ["stop"]:
                log.info("host 0 has stopped, and so does host %d", self.membership.host)
                self._leave(0, "")
        self._notify()

    def lost(self, peer: bytes) -> None:
        self._leave(1, self._gone(0))

    def tick(self) -> None:
        mark, (reported, when) = self.progress.mark, self._reported
        if mark != reported and time.monotonic() > when + 0.25:
            self._reported = mark, time.monotonic()
            self._control.send(DRIVER, "mark", tuple(mark))
        if self._stall.culprits({0: mark}):
            leave(1, f"a step has hung for {self._stall.seconds} s, and {self._name(0)} does not say why")

    def _leave(self, status: int, message: str) -> NoReturn:
        leave(*((self.failure.status, self.failure.message) if self.failure else (status, message)))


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
