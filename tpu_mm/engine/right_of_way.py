"""The step loop shares Python's interpreter with the threads that write text and speak HTTP. It goes first."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_SECONDS = 2e-4
LONGEST_WAIT, LEAST_TURN = 0.01, 0.002  # seconds; so a step loop that never waits starves nobody


class RightOfWay:
    def __init__(self) -> None:
        self._clear, self._turn_ends = threading.Event(), 0.0
        self._clear.set()

    def take(self) -> None:
        """The step loop has work that the device will wait for."""
        self._clear.clear()

    def release(self) -> None:
        self._clear.set()

    def give(self) -> None:
        """Another thread calls this between small pieces of its work."""
        if not self._clear.is_set() and time.monotonic() > self._turn_ends:
            self._clear.wait(LONGEST_WAIT)
            self._turn_ends = time.monotonic() + LEAST_TURN


_lock, _usual = threading.Lock(), list[float]()  # the interval that each caller found, the outermost's first


@contextmanager
def quick_switches() -> Iterator[None]:
    """Python lets a thread keep the interpreter for 5 ms while another waits, which is a whole step on a TPU."""
    with _lock:
        _usual.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_usual[0], SWITCH_SECONDS))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_usual.pop())
