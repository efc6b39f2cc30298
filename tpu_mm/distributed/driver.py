"""Host 0's side of the group.

Its own waiting calls then raise HostError, and the process has a few seconds to exit by itself.
"""

import atexit
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from precompile.errors import first_line
from tpu_mm.distributed.cluster import Network
from tpu_mm.distributed.group import (
    FAREWELL_SECONDS,
    GRACE_SECONDS,
    STALL_FACTOR,
    Failure,
    Group,
    Mark,
    Stall,
    leave,
    status_of,
)
from tpu_mm.errors import HostError

T = TypeVar("T")


class Driver(Group):
    def __init__(self, network: Network, timeout: int, join_timeout: int) -> None:
        super().__init__(network, timeout, join_timeout)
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
            rule = self.network.rule if absent else ""
            self._end(f"{self._name(*absent or late)} {what} within {self.join_timeout} s (--join-timeout){rule}")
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
        if isinstance(error, KeyboardInterrupt | BrokenPipeError):  # the user's wish, and no fault
            self.stop()
        else:
            self._end(f"{self._name(0)} failed: {first_line(error)}", status_of(error))

    def check(self) -> None:
        super().check()
        if self._stopping:
            raise HostError("the other hosts have been stopped")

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
            case ["drain"] if host:
                self.asked_to_stop = True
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
        if self._stopping or len(self._names) == self.membership.hosts:  # it belongs to the next run, or to none
            self._control.send(peer, "taken")
        elif self.failure:
            self._control.send(peer, "failed", *self.failure[:2])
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


def end_with_this_process(driver: Driver) -> None:
    process = os.getpid()  # a forked child inherits both hooks

    def at_exit() -> None:
        if os.getpid() != process:
            return
        if isinstance(error := getattr(sys, "last_value", None), Exception):
            driver.fail(error)
        driver.stop()
        if driver.failure:
            leave(driver.failure.status, "" if driver.raised else driver.failure.message)

    def on_signal(number: int, _: object) -> None:
        if os.getpid() == process:
            driver.stop()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    atexit.register(at_exit)
    for number in (signal.SIGINT, signal.SIGTERM):
        # A program's own handler stays. It leads to an exit, and so to the hook above.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, on_signal)
