"""However host 0's process ends, the followers hear of it first."""

import atexit
import os
import signal
import sys
import threading

from tpu_mm.hosts.driver import Driver
from tpu_mm.hosts.group import leave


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
