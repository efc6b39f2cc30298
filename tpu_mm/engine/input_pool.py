"""The threads that prepare requests, and the budget for the media that they make.

Each kind of work has threads of its own, so no kind waits behind another.
"""

import asyncio
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum, auto
from typing import Generic, TypeVar

from tpu_mm.request import MultiModalItem

T = TypeVar("T")

# Of processed media whose requests have not started to run. Past it, no more media is processed until some have.
MAX_WAITING_MEDIA_BYTES = 2**28
MAX_GRAMMAR_CHECKS = 32  # at once. Each only waits for a worker process


class Work(Enum):
    TEXT = auto()
    LONG_TEXT = auto()
    GRAMMAR = auto()
    MEDIA = auto()
    LARGE_MEDIA = auto()

    @property
    def makes_media(self) -> bool:
        return self in (Work.MEDIA, Work.LARGE_MEDIA)

    @property
    def num_threads(self) -> int:
        num_cores = len(os.sched_getaffinity(0))
        if self is Work.GRAMMAR:
            return MAX_GRAMMAR_CHECKS
        if self in (Work.LONG_TEXT, Work.LARGE_MEDIA):  # few, since each may take GiBs
            return min(max(num_cores // 8, 1), 4)
        return min(max(num_cores // 2, 2), 16)


class Job(Generic[T]):
    """A piece of one request's work. Whoever submits a job that makes media must close it."""

    def __init__(self, pool: "InputPool", kind: Work, work: "Callable[[Job[T]], T]") -> None:
        self.kind = kind
        self.future: Future[T] = Future()
        self.work: Callable[[Job[T]], T] | None = work
        self._pool = pool
        self._is_closed = False
        self._interrupt: Callable[[], None] | None = None
        self._held_keys: list[bytes] = []

    def close(self) -> None:
        """Stops the work if it is unfinished, and takes its media out of the budget. Any thread may call it."""
        with self._pool.lock:
            self._is_closed = True
            if self.future.cancel():
                self.work = None  # it holds the request's files, and the job may stay in its queue for long
            if self._interrupt:
                self._interrupt()
            self._pool.release(self._held_keys)
            self._held_keys = []

    def hold(self, items: Iterable[MultiModalItem]) -> None:
        """The work calls it with the media that it has made, once for each prompt."""
        with self._pool.lock:
            if not self._is_closed:
                self._held_keys += self._pool.hold(items)

    @contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """If the job is closed while the work is in this block, `interrupt` is called."""
        with self._pool.lock:
            if self._is_closed:
                raise CancelledError
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._pool.lock:
                self._interrupt = None

    async def wait(self) -> T:
        """If this fails or is cancelled, the job is closed."""
        try:
            return await asyncio.wrap_future(self.future)
        except BaseException:
            self.close()
            raise
        finally:
            self.forget_result()

    def forget_result(self) -> None:
        """A job may outlive its result, which holds the media."""
        if self.future.done():
            self.future = Future()


class InputPool:
    """Jobs of one kind start in the order of their submission."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held_bytes = 0
        self._item_bytes: dict[bytes, int] = {}  # by key, so that an item that several prompts share counts once
        self._num_holders: Counter[bytes] = Counter()
        self._queues: dict[Work, deque[Job]] = {kind: deque() for kind in Work}
        self._num_free_threads = {kind: kind.num_threads for kind in Work}
        self._threads = ThreadPoolExecutor(sum(self._num_free_threads.values()), "tpu-mm input")

    @property
    def has_room_for_media(self) -> bool:
        return self.held_bytes < MAX_WAITING_MEDIA_BYTES

    def submit(self, kind: Work, work: Callable[[Job[T]], T]) -> Job[T]:
        job = Job(self, kind, work)
        with self.lock:
            self._queues[kind].append(job)
            self._start_jobs(kind)
        return job

    def hold(self, items: Iterable[MultiModalItem]) -> list[bytes]:
        """Returns the keys to release."""
        keys = []
        for item in items:
            if item.key not in self._item_bytes:
                self._item_bytes[item.key] = item.nbytes
                self.held_bytes += item.nbytes
            self._num_holders[item.key] += 1
            keys.append(item.key)
        return keys

    def release(self, keys: list[bytes]) -> None:
        for key in keys:
            self._num_holders[key] -= 1
            if not self._num_holders[key]:
                del self._num_holders[key]
                self.held_bytes -= self._item_bytes.pop(key)
        if keys:
            self._start_jobs(Work.MEDIA)
            self._start_jobs(Work.LARGE_MEDIA)

    def _start_jobs(self, kind: Work) -> None:
        queue = self._queues[kind]
        while queue and self._num_free_threads[kind] and (self.has_room_for_media or not kind.makes_media):
            job = queue.popleft()
            if job.future.set_running_or_notify_cancel():
                self._num_free_threads[kind] -= 1
                self._threads.submit(self._run, job, job.future, kind)

    def _run(self, job: Job[T], future: Future[T], kind: Work) -> None:
        try:
            assert job.work
            future.set_result(job.work(job))
        except BaseException as error:  # a panic in Rust code is no Exception
            future.set_exception(error)
        job.work = None
        with self.lock:
            self._num_free_threads[kind] += 1
            self._start_jobs(kind)
