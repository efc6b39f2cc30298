"""Answers rows with one engine, through the server's own code."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from typing import Any

from precompile.errors import PrecompileError
from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.api.serving import OpenAIServing, RequestContext
from tpu_mm.batch.requests import Row, RowResult, failed, fingerprint
from tpu_mm.batch.result_ids import Contents, join_marks
from tpu_mm.batch.results import RowSource
from tpu_mm.batch.row_files import RowFiles
from tpu_mm.config.options import Config
from tpu_mm.engine.async_llm import AsyncLLM, CompletionDelta
from tpu_mm.engine.config import EngineConfig, create_engine_config
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import ProcessedRequest
from tpu_mm.errors import CheckpointError

log = logging.getLogger(__name__)

PREPARING = 32  # rows whose files are being fetched and processed
HELD_BYTES = 2**31  # of processed media, past which no more rows are begun
TICK_SECONDS = 0.5

_marks: ContextVar[dict[str, str]] = ContextVar("marks")  # of the files that the present row has read


def checked_setup(config: Config) -> EngineConfig:
    return OpenAIServing.checked(create_engine_config(config))


class LocalEngine:
    """A job's engine in this process. It starts only if there are rows to answer."""

    def __init__(self, config: Config) -> None:
        self._engine_config = checked_setup(config)
        self._worker: Worker | None = None
        self.contents = Contents.of(self._engine_config)

    def answer(self, source: RowSource, finished: Collection[str], left: int) -> Iterator[list[RowResult]]:
        self._worker = Worker(self._engine_config, source.base, self.contents)
        return self._worker.answer(row for row in source.rows() if row.key not in finished)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


class _Events(asyncio.SelectorEventLoop):
    """A thread that fetches for a row runs in that row's context, which asyncio does not arrange."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        return super().run_in_executor(executor, copy_context().run, func, *args)


class Worker:
    def __init__(self, engine_config: EngineConfig, base: str, contents: Contents) -> None:
        """`contents` is what the results' ids will say of the model."""
        self._config, self._events, self._held = engine_config.config, _Events(), 0
        self._files = RowFiles(base, engine_config.config)
        engine = LLMEngine(engine_config)
        if difference := Contents.of(engine_config).difference(contents):
            raise CheckpointError(f"since the job began, {difference}")
        self._loop = AsyncLLM(engine, self._events)
        self._service = OpenAIServing(self._loop, self._hold, self._read)
        self._preparing, self._failure = asyncio.Semaphore(PREPARING), list[BaseException]()
        self._ahead = 2 * self._loop.engine.engine_config.limits.max_num_seqs + PREPARING
        self._stepping = threading.Thread(target=self._step, name="tpu-mm steps", daemon=True)
        self._stepping.start()
        threading.Thread(target=self._events.run_forever, name="tpu-mm rows", daemon=True).start()

    def answer(self, rows: Iterable[Row]) -> Iterator[list[RowResult]]:
        """Results as they finish, and at least an empty list each tick. Several threads may call it at once."""
        rows, done, begun = iter(rows), queue.SimpleQueue[Future[RowResult]](), 0
        while True:
            for row in itertools.islice(rows, self._ahead - begun):
                asyncio.run_coroutine_threadsafe(self._answer(row), self._events).add_done_callback(done.put)
                begun += 1
            if not begun:
                return
            try:
                ready = [done.get(timeout=TICK_SECONDS), *(done.get() for _ in range(done.qsize()))]
            except queue.Empty:
                ready = []
            begun -= len(ready)
            self._failure += filter(None, (each.exception() for each in ready))
            yield [each.result() for each in ready if not each.exception()]
            if self._failure:
                raise self._failure[0]

    def close(self) -> None:
        """Python must not exit in the middle of a step."""
        self._loop.stop()
        self._stepping.join()

    def _step(self) -> None:
        try:
            self._loop.run()
        except BaseException as error:
            self._failure.append(error)

    def _read(self, source: str, name: str) -> bytes:
        data = self._files.read(source, name)
        _marks.get().update(self._files.mark(source, data))
        return data

    async def _answer(self, row: Row) -> RowResult:
        marks: dict[str, str] = {}
        _marks.set(marks)
        result = await self._complete(row)
        return result._replace(files=join_marks(marks.copy()))  # a failed row's other fetches may still be running

    async def _complete(self, row: Row) -> RowResult:
        if row.fault:
            return failed(row, ApiError(400, row.fault))
        # A row's draw does not depend on which rows ran before it, or where.
        seed = int(fingerprint([self._config.seed, row.custom_id], 15), 16)
        body = row.body | {"stream": False} | ({"seed": seed} if row.body.get("seed") in (None, -1) else {})
        try:
            with ExitStack() as cleanup:
                async with self._preparing:
                    while self._held > HELD_BYTES:
                        await asyncio.sleep(0.01)
                    call = RequestContext(body, row.size, time.monotonic(), lambda _: None, cleanup)
                    completion = await self._service.complete(call, row.chat)
                return RowResult(
                    row.key, row.custom_id, completion.reply.whole([x async for x in completion.deltas]), None
                )
        except PrecompileError:  # Cloud Storage is down, which would fail every row
            raise
        except Exception as error:
            if (fault := as_api_error(error)).status == 500:
                log.exception("the row %r failed", row.custom_id)
            return failed(row, fault)

    def _hold(self, call: RequestContext, admitted: ProcessedRequest) -> Callable[[CompletionDelta], None]:
        size = sum(each.item.nbytes for each in admitted.prompt.placeholders)
        self._held += size
        call.cleanup.callback(lambda: setattr(self, "_held", self._held - size))
        return lambda _: None
