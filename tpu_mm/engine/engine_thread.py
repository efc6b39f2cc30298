"""The thread on which `LLM` runs its calls, one after the other.

Python raises KeyboardInterrupt only on the main thread. So Ctrl-C finds the caller waiting, and can never land in the
engine, in its clean-up, or while a lock is held. The caller's side uses only operations that C makes atomic.
"""

import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

SIGNAL_POLL_SECONDS = 0.1  # a signal that another thread has taken does not end the main thread's wait

_pid_with_devices: int | None = None


class Call(Generic[T]):
    def __init__(self, work: "Callable[[Call[T]], T]") -> None:
        self.is_abandoned = False  # the work looks often, and then returns early
        self.outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._work = work
        self._context = contextvars.copy_context()  # a notebook finds the cell that a progress bar is for in it

    def run(self) -> None:
        try:
            self.outcome.put((self._context.run(self._work, self), None))
        except BaseException as error:
            self.outcome.put((None, error))


class EngineThread:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._open_calls: dict[int, Call] = {}  # by the thread that has made each
        thread = threading.Thread(target=_run_calls, args=[self._calls], name="tpu-mm engine", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, thread, self._calls, self._open_calls)

    def run(self, work: Callable[[Call[T]], T]) -> T:
        refuse_forked_child()
        caller = threading.get_ident()
        if earlier := self._open_calls.get(caller):  # a second Ctrl-C came before the first was noted
            earlier.is_abandoned = True
        call = Call(work)
        self._open_calls[caller] = call
        try:
            self._calls.put(call)
            while True:
                try:
                    result, error = call.outcome.get(timeout=SIGNAL_POLL_SECONDS)
                    break
                except queue.Empty:
                    continue
        finally:
            call.is_abandoned = True
            del self._open_calls[caller]
        if error:
            raise error
        return result


def refuse_forked_child() -> None:
    """A fork has none of the threads that the devices need, so it would wait for ever."""
    global _pid_with_devices
    if _pid_with_devices is None:
        _pid_with_devices = os.getpid()
    if _pid_with_devices != os.getpid():
        raise RuntimeError(
            "LLM cannot be used in a process that was forked after one had started; "
            'use multiprocessing\'s "spawn" method, and create the LLM in the child'
        )


def _run_calls(calls: "queue.SimpleQueue[Call | None]") -> None:
    while call := calls.get():
        if not call.is_abandoned:
            call.run()
        del call  # it holds the engine


def _stop(thread: threading.Thread, calls: "queue.SimpleQueue[Call | None]", open_calls: dict[int, Call]) -> None:
    """It waits for the step under way, since Python must not exit in the middle of one."""
    for call in list(open_calls.values()):
        call.is_abandoned = True
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join()
