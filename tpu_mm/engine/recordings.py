"""Reads recordings a window at a time, in the media workers if there are any.

A recording keeps its worker from its first window to its last, so only a few are read at once. Those of one window
have turns of their own, and never wait for a long one to end.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing
from typing import Protocol

from tpu_mm.engine.input_pool import Job, Work
from tpu_mm.engine.input_processor import InputProcessor
from tpu_mm.engine.media_workers import WorkerWindows
from tpu_mm.inputs.windows import Recording, Window

MAX_LONG_RECORDINGS = 16


class WindowSource(Protocol):
    def read(self, job: Job) -> Window:
        """The next window. It blocks."""

    def close(self) -> None:
        """It never blocks, and may come while another thread reads."""


class LocalWindows:
    def __init__(self, recording: Recording) -> None:
        self._windows = recording.windows()

    def read(self, job: Job) -> Window:
        return next(self._windows)

    def close(self) -> None:
        self._windows = iter(())  # a generator that is running cannot be closed, but closes once it is dropped


class RecordingReader:
    def __init__(self, input_processor: InputProcessor) -> None:
        self._input_processor = input_processor
        self._first_turns = asyncio.Semaphore(Work.MEDIA.num_threads)
        self._long_turns = asyncio.Semaphore(MAX_LONG_RECORDINGS)

    async def windows(self, recording: Recording) -> AsyncGenerator[Window, None]:
        """A turn lasts until the caller asks for more, which bounds the windows that wait in memory."""
        async with self._first_turns:
            with self._open(recording) as source:
                window = await self._read(source)
            if window.is_last:
                yield window
                return
        del window
        async with self._long_turns:
            with self._open(recording) as source:
                while True:
                    window = await self._read(source)
                    yield window
                    if window.is_last:
                        return

    def _open(self, recording: Recording) -> closing[WindowSource]:
        workers = self._input_processor.media_workers
        return closing(WorkerWindows(workers, recording) if workers else LocalWindows(recording))

    async def _read(self, source: WindowSource) -> Window:
        return await self._input_processor.run_job(Work.MEDIA, source.read)
