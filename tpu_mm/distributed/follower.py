"""Any host but host 0. It exits at once when host 0 stops, is lost, or tells of a failure."""

import logging
import socket
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from precompile.errors import PrecompileError, first_line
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
from tpu_mm.distributed.transport import DRIVER, TICK_SECONDS
from tpu_mm.errors import HostError, UserError

log = logging.getLogger(__name__)
T = TypeVar("T")


class Follower(Group):
    def __init__(self, network: Network, timeout: int, join_timeout: int) -> None:
        super().__init__(network, timeout, join_timeout)
        self._stall = Stall((STALL_FACTOR + 1) * timeout)  # host 0 sees more, so its verdict comes first
        self._welcomed, self._taken, self._greeted, self._reported = False, False, 0.0, (Mark(), 0.0)
        self._passed_on = False
        self._control.start()

    def gather(self, value: Any) -> list[Any]:
        if not self._until(lambda: self._welcomed, self.join_timeout):
            what = "had no room for this host" if self._taken else "did not answer"
            where = f"at {self.membership.coordinator} within {self.join_timeout} s (--join-timeout)"
            leave(1, f"host 0 {what} {where}{'' if self._taken else self.network.rule}")
        self._control.send(DRIVER, "gather", value)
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
        if not isinstance(error, UserError | PrecompileError | HostError | KeyboardInterrupt):
            traceback.print_exception(error)
        self.failure = Failure(first_line(error), status_of(error), time.monotonic())
        self._control.send(DRIVER, "failed", *self.failure[:2])
        time.sleep(FAREWELL_SECONDS)  # host 0's echo ends this sooner
        leave(self.failure.status, self.failure.message)

    def received(self, peer: bytes, message: Any) -> None:
        match message:
            case ["welcome"]:
                self._welcomed = True
            case ["taken"] if not self._taken:
                self._taken = True
                log.warning("%s belongs to another run; waiting for that to end", self.membership.coordinator)
            case ["gathered", values]:
                self._inbox[0].append(values)
            case ["failed", cause, status]:
                self._leave(status, cause)
            case ["stop"]:
                log.info("host 0 has stopped, and so does host %d", self.membership.host)
                self._leave(0, "")
        self._notify()

    def lost(self, peer: bytes) -> None:
        if self._welcomed:
            self._leave(1, self._gone(0))

    def tick(self) -> None:
        # Again and again, since the host 0 of the run before may still hold the port.
        if not self._welcomed and time.monotonic() > self._greeted + TICK_SECONDS:
            self._greeted = time.monotonic()
            self._control.send(DRIVER, "hello", self.membership.hosts, self.membership.host, socket.gethostname())
        if self.asked_to_stop and not self._passed_on:
            self._passed_on = True
            self._control.send(DRIVER, "drain")
        mark, (reported, when) = self.progress.mark, self._reported
        if mark != reported and time.monotonic() > when + 0.25:
            self._reported = mark, time.monotonic()
            self._control.send(DRIVER, "mark", tuple(mark))
        if self._stall.culprits({0: mark}):
            leave(1, f"a step has hung for {self._stall.seconds} s, and {self._name(0)} does not say why")

    def _leave(self, status: int, message: str) -> NoReturn:
        leave(*((self.failure.status, self.failure.message) if self.failure else (status, message)))
