"""The engine for callers on an event loop.

One thread calls `AsyncLLM.run`, which steps the engine, and nothing else touches the core. The event loop sends that
thread commands through a queue, turns its tokens into text, and hands each caller its deltas.
"""

import asyncio
import queue
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial

from tpu_mm.engine.input_processor import ProcessedRequest
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.engine.right_of_way import quick_switches
from tpu_mm.outputs import CompletionDelta, RequestOutput

# The event loop processes outputs in turns. After each it rests from them, to send and to take new requests.
MAX_TURN_SECONDS = 0.05
REST_RATIO = 3  # a rest's length, as a multiple of the turn's
MAX_REST_SECONDS = 0.1
IDLE_SECONDS = 0.2  # an idle stepping thread wakes this often, or it would not handle a signal that another thread took


@dataclass
class RequestStats:
    """What is known of a request besides its answers. `AsyncLLM` keeps it up to date. Times are by time.monotonic."""

    num_prompt_tokens: int
    arrival_time: float = field(default_factory=time.monotonic)
    scheduled_time: float = 0.0  # when the prompt first ran
    output_time: float = 0.0  # when the latest deltas were made
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache


# It is called for each request, and returns a function that hears of each delta at once, however slow the caller is.
Watcher = Callable[[RequestStats], Callable[[CompletionDelta], None]]


class AsyncLLM:
    def __init__(self, engine: LLMEngine, event_loop: asyncio.AbstractEventLoop, watch: Watcher | None = None) -> None:
        self.engine = engine
        self.step_start_time: float | None = None  # None between steps
        self._event_loop = event_loop
        self._watch = watch
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # for the stepping thread
        self._collectors: dict[str, RequestOutputCollector] = {}  # of the unfinished requests, by id
        self._stopped = False
        self._turn_is_due = False  # whether the event loop has a call of `_take_turn` ahead of it

    async def generate(self, request: ProcessedRequest, stats: RequestStats) -> AsyncGenerator[CompletionDelta, None]:
        """Yields what the steps add to each of the request's n answers, until all have finished.

        Closing the generator or cancelling its task aborts the request, whose pages are free before the next step.
        """
        on_delta = self._watch(stats) if self._watch else None
        collector = RequestOutputCollector(request.params.n, stats, on_delta)
        self._commands.put(partial(self._add_request, request, collector))
        num_unfinished = request.params.n
        try:
            while num_unfinished:
                delta = await collector.deltas.get()
                self.engine.right_of_way.give()
                if delta.finish_reason:
                    num_unfinished -= 1
                yield delta
        finally:
            if num_unfinished:
                self._commands.put(partial(self._abort_request, collector))

    def run(self) -> None:
        """Steps the engine on the calling thread, until `stop`."""
        with quick_switches():
            while not self._stopped:
                self._run_commands()
                if self.engine.has_unfinished_requests:
                    self._step()

    def stop(self) -> None:
        """`run` returns after the step that it is in."""
        self._stopped = True

    # These run on the stepping thread.

    def _run_commands(self) -> None:
        """With nothing to step, it waits a while for one."""
        while True:
            try:
                command = self._commands.get(block=not self.engine.has_unfinished_requests, timeout=IDLE_SECONDS)
            except queue.Empty:
                return
            command()

    def _add_request(self, request: ProcessedRequest, collector: "RequestOutputCollector") -> None:
        collector.output = self.engine.add_request(request)
        self._collectors[collector.output.request_id] = collector

    def _abort_request(self, collector: "RequestOutputCollector") -> None:
        """A request that has finished meanwhile is left alone."""
        if collector.output and self._collectors.pop(collector.output.request_id, None):
            self.engine.abort_request(collector.output)

    def _step(self) -> None:
        self.step_start_time = time.monotonic()
        self.engine.step_core()
        self.step_start_time = None
        if not self._turn_is_due:  # while the event loop is busy, steps pile up and then share a delta
            self._turn_is_due = True
            self._event_loop.call_soon_threadsafe(self._take_turn)

    # These run on the event loop.

    def _take_turn(self) -> None:
        """Processes the backlog of steps for a while, and comes back after a rest."""
        backlog = self.engine.output_processor.backlog
        if not backlog:
            self._turn_is_due = False
            # Look again: a step may have ended just now, and seen the flag still set.
            if not backlog:
                return
            self._turn_is_due = True

        turn_start = time.monotonic()
        cpu_start = time.thread_time()
        try:
            self._process_outputs()
        except Exception as error:
            # This is no one request's fault. The event loop would only log it, and callers would wait for ever.
            self._commands.put(partial(_raise, error))

        rest = min(REST_RATIO * (time.thread_time() - cpu_start), MAX_REST_SECONDS)
        if backlog and backlog[0].step_time < turn_start - MAX_TURN_SECONDS:
            rest = 0  # it is falling behind
        self._event_loop.call_later(rest, self._take_turn)

    def _process_outputs(self) -> None:
        output_processor = self.engine.output_processor
        give_way = self.engine.right_of_way.give
        grown = output_processor.process_outputs(give_way, MAX_TURN_SECONDS)
        now = time.monotonic()
        for request_id, scheduled_time in output_processor.scheduled_times.items():
            if collector := self._collectors.get(request_id):
                collector.stats.scheduled_time = scheduled_time
        for output in grown:
            give_way()
            if collector := self._collectors.get(output.request_id):
                collector.collect(now)
            if output.finished:
                self._collectors.pop(output.request_id, None)


@dataclass(slots=True)
class SentCounts:
    """How much of an answer is already in deltas."""

    num_tokens: int = 0
    num_chars: int = 0


class RequestOutputCollector:
    """Cuts a request's growing output into deltas, and holds them until the caller takes them."""

    def __init__(self, n: int, stats: RequestStats, on_delta: Callable[[CompletionDelta], None] | None) -> None:
        self.output: RequestOutput | None = None  # set when the stepping thread has added the request
        self.stats = stats
        self.deltas: asyncio.Queue[CompletionDelta] = asyncio.Queue()
        self._on_delta = on_delta
        self._sent = [SentCounts() for _ in range(n)]

    def collect(self, now: float) -> None:
        """Queues a delta for each answer that has new tokens."""
        assert self.output
        self.stats.output_time = now
        self.stats.num_cached_tokens = self.output.num_cached_tokens
        for answer, sent in zip(self.output.outputs, self._sent):
            if len(answer.token_ids) == sent.num_tokens:
                continue
            delta = CompletionDelta(
                index=answer.index,
                text=answer.text[sent.num_chars :],
                token_ids=answer.token_ids[sent.num_tokens :],
                logprobs=answer.logprobs and answer.logprobs[sent.num_tokens :],
                finish_reason=answer.finish_reason,
                stop_reason=answer.stop_reason,
                error=answer.error,
            )
            sent.num_tokens = len(answer.token_ids)
            sent.num_chars = len(answer.text)
            if self._on_delta:
                self._on_delta(delta)
            self.deltas.put_nowait(delta)


def _raise(error: Exception) -> None:
    raise error
