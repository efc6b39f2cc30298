"""The stepping thread shares Python's interpreter with the threads that write text and speak HTTP. It goes first."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_SECONDS = 2e-4
# With these two, steps that never wait for the device still cannot starve the other threads.
MAX_WAIT_SECONDS = 0.01
MIN_TURN_SECONDS = 0.002

_intervals_lock = threading.Lock()
_found_intervals: list[float] = []  # the switch interval that each open `quick_switches` found, the oldest first


class RightOfWay:
    def __init__(self) -> None:
        self._free = threading.Event()
        self._free.set()
        self._turn_end = 0.0  # until then, the other threads do not wait again

    def take(self) -> None:
        """The stepping thread calls this when it has work that the device will wait for."""
        self._free.clear()

    def release(self) -> None:
        self._free.set()

    def give(self) -> None:
        """Another thread calls this between small pieces of its work. It waits while the stepping thread is busy."""
        if not self._free.is_set() and time.monotonic() > self._turn_end:
            self._free.wait(MAX_WAIT_SECONDS)
            self._turn_end = time.monotonic() + MIN_TURN_SECONDS


@contextmanager
def quick_switches() -> Iterator[None]:
    """Shortens Python's switch interval. Its default lets a thread wait 5 ms, which is a whole step on a TPU."""
    with _intervals_lock:
        _found_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_found_intervals[0], SWITCH_SECONDS))
    try:
        yield
    finally:
        with _intervals_lock:
            sys.setswitchinterval(_found_intervals.pop())
