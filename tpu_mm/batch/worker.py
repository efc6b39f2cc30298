"""Answers a job's rows with one engine. A row gets the response that the server would give its request."""

import asyncio
import itertools
import logging
import queue
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, nullcontext
from typing import NamedTuple

from precompile.errors import PrecompileError
from tpu_mm.api.endpoints import Caller, Endpoints
from tpu_mm.api.errors import ApiError, as_api_error, is_unexpected
from tpu_mm.api.fetching import UrlReader
from tpu_mm.api.responses import Json
from tpu_mm.api.routes import AUDIO_ROUTES, EMBEDDINGS_ROUTE, TRANSLATIONS_ROUTE
from tpu_mm.api.serving import OpenAIServing
from tpu_mm.api.transcription import TranscriptionRequest, TranslationRequest
from tpu_mm.batch.folders import NEEDS_PROMPT, MediaFiles, Recordings
from tpu_mm.batch.requests import Row, RowResult, failed, fingerprint
from tpu_mm.batch.result_ids import Contents, join_marks
from tpu_mm.batch.results import RowSource
from tpu_mm.batch.row_files import RECORDING, RowFiles
from tpu_mm.engine.async_llm import AsyncLLM
from tpu_mm.engine.core_client import CoreClient
from tpu_mm.engine.input_config import InputConfig
from tpu_mm.engine.messages import Start
from tpu_mm.engine.transcriber import can_transcribe, check_params, transcription_format
from tpu_mm.errors import EngineDeadError, OptionError
from tpu_mm.sampling_params import StructuredOutputsParams

log = logging.getLogger(__name__)

MAX_PREPARING_ROWS = 32  # whose files are being fetched and processed
TICK_SECONDS = 0.5
# A recording in a bucket is copied to disk while it is transcribed, so only a few large ones are open at once.
LARGE_DOWNLOAD_BYTES = 2**24
MAX_LARGE_DOWNLOADS = 8


class RowReply(NamedTuple):
    body: Json
    num_output_tokens: int


def check_source(source: RowSource, input_config: InputConfig) -> None:
    """Refuses a folder that the model cannot answer, since every row would fail."""
    model = input_config.config.model
    if isinstance(source, MediaFiles | Recordings) and "generate" not in input_config.supported_tasks:
        raise OptionError(
            f"{model} runs as a pooling model, which answers no folder; "
            f"give it a file of requests, such as for {EMBEDDINGS_ROUTE}"
        )
    if isinstance(source, MediaFiles) and source.json_schema is not None:
        input_config.grammars.check(StructuredOutputsParams(json=source.json_schema))
    if isinstance(source, MediaFiles) and input_config.model.is_encoder_decoder:
        raise OptionError(f"{model} only transcribes, so it takes no --prompt; --initial-prompt gives it earlier text")
    if isinstance(source, Recordings):
        if not can_transcribe(input_config):
            raise OptionError(NEEDS_PROMPT)
        request = _transcription_type(source.route).parse(source.options)
        check_params(transcription_format(input_config), request.to_params())


def _transcription_type(route: str) -> type[TranscriptionRequest]:
    return TranslationRequest if route == TRANSLATIONS_ROUTE else TranscriptionRequest


class LocalEngine:
    """A job's engine on this machine. It starts only if there are rows to answer."""

    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self.contents = core.inspect(Contents.of)

    def answer(self, source: RowSource, finished: Collection[str], left: int) -> Iterator[list[RowResult]]:
        worker = Worker(self._core, source.base, self.contents)
        return worker.answer(row for row in source.rows() if row.key not in finished)


class Worker:
    """One engine, and a thread for the event loop on which each row is a coroutine. The caller shuts `core` down."""

    def __init__(self, core: CoreClient, base: str, contents: Contents) -> None:
        """Relative paths start at `base`. `contents` is what the results' ids will say of the model."""
        self._async_llm = AsyncLLM(core, Start(fair=False, check=contents.require))
        config = core.input_config.config
        self._seed = config.seed
        self._files = RowFiles(base, config)
        self._max_open_rows = 2 * core.input_config.limits.max_num_seqs + MAX_PREPARING_ROWS
        self._preparing = asyncio.Semaphore(MAX_PREPARING_ROWS)
        self._large_downloads = asyncio.Semaphore(MAX_LARGE_DOWNLOADS)
        self._failure: BaseException | None = None  # the first error that ends the whole job
        self._serving = OpenAIServing(self._async_llm)
        self._endpoints = Endpoints(self._serving)
        self._event_loop = asyncio.new_event_loop()
        threading.Thread(target=self._event_loop.run_forever, name="tpu-mm rows", daemon=True).start()

    def answer(self, rows: Iterable[Row]) -> Iterator[list[RowResult]]:
        """Yields results as they finish, and at least an empty list each tick. Several threads may call it at once."""
        rows = iter(rows)
        finished: queue.SimpleQueue[Future[RowResult]] = queue.SimpleQueue()
        open_rows: set[Future[RowResult]] = set()
        try:
            while True:
                for row in itertools.islice(rows, self._max_open_rows - len(open_rows)):
                    future = asyncio.run_coroutine_threadsafe(self._answer_row(row), self._event_loop)
                    future.add_done_callback(finished.put)
                    open_rows.add(future)
                if not open_rows:
                    return

                results = []
                for future in _take_all(finished):
                    open_rows.remove(future)
                    if error := future.exception():
                        self._fail(error)
                    else:
                        results.append(future.result())
                yield results
                if self._failure:
                    raise self._failure
        finally:
            for future in open_rows:  # or asyncio would report each at exit, after the job's own error
                future.cancel()

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error

    async def _answer_row(self, row: Row) -> RowResult:
        marks: dict[str, str] = {}  # of the files that this row reads, for its result's id

        def read(source: str, name: str) -> bytes:
            data = self._files.read(source, name)
            marks.update(self._files.mark(source, data))
            return data

        try:
            reply = await (self._transcribe(row, marks) if row.route in AUDIO_ROUTES else self._complete(row, read))
            result = RowResult(row.key, row.custom_id, reply.body, None, num_output_tokens=reply.num_output_tokens)
        except (PrecompileError, EngineDeadError):  # Cloud Storage or the engine is down, which would fail every row
            raise
        except Exception as error:
            if is_unexpected(error):
                log.exception("the row %r failed", row.custom_id)
            result = failed(row, as_api_error(error))
        return result._replace(files=join_marks(marks.copy()))  # a failed row's other fetches may still add marks

    async def _complete(self, row: Row, read: UrlReader) -> RowReply:
        """The row's whole response, even if it asks for a stream."""
        if row.fault:
            raise ApiError(400, row.fault)
        caller = Caller(body_size=row.size, read=read, default_seed=self._seed_of(row))
        async with self._preparing:
            reply = await self._endpoints.start(row.route, row.body, caller)
        with closing(reply):
            whole = await reply.whole()
        return RowReply(whole.to_json(), sum(stats.num_generated_tokens for stats in reply.stats))

    async def _transcribe(self, row: Row, marks: dict[str, str]) -> RowReply:
        """A format that is no JSON comes as the reply's `text`."""
        fields = {"seed": self._seed_of(row), **row.body}
        source = fields.pop("file")
        request = _transcription_type(row.route).parse(fields)
        with closing(await asyncio.to_thread(self._files.open_recording, source)) as recording:
            async with self._large_downloads if recording.download_bytes > LARGE_DOWNLOAD_BYTES else nullcontext():
                marks.update(await asyncio.to_thread(recording.fetch))
                with closing(await self._serving.create_transcription(request, recording.path, RECORDING)) as job:
                    response = request.to_response(await job.whole())
        num_output_tokens = sum(stats.num_generated_tokens for stats in job.stats)
        return RowReply({"text": response} if isinstance(response, str) else response, num_output_tokens)

    def _seed_of(self, row: Row) -> int:
        """A row's samples must not depend on which rows ran before it, or where."""
        return int(fingerprint([self._seed, row.custom_id], 15), 16)


def _take_all(finished: "queue.SimpleQueue[Future[RowResult]]") -> list[Future[RowResult]]:
    """Waits up to a tick for the first."""
    try:
        futures = [finished.get(timeout=TICK_SECONDS)]
    except queue.Empty:
        return []
    for _ in range(finished.qsize()):
        futures.append(finished.get())
    return futures
