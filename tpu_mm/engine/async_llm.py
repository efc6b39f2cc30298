"""The step loop on a thread of its own, for callers on an event loop. Their text is written on the event loop."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import ProcessedRequest
from tpu_mm.engine.right_of_way import quick_switches
from tpu_mm.outputs import Logprob, RequestOutput

REST = 3  # after writing, the event loop has so many times as long to send, and to take new requests
TURN_SECONDS = 0.05  # the longest that it takes steps for, and half the longest rest
IDLE_SECONDS = 0.2  # a signal that another thread took is handled only when this one wakes


class CompletionDelta(NamedTuple):
    """What one step or several added to one answer."""

    answer: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None
    cached: int  # prompt tokens that came from the prefix cache
    scheduled: float  # when the prompt first ran, by time.monotonic
    time: float


class RequestOutputCollector:
    """One prompt's answers, numbered from `first`. `listen` is called on the event loop."""

    def __init__(self, admitted: ProcessedRequest, first: int, listen: Callable[[CompletionDelta], None]) -> None:
        self.admitted, self.listen, self._first = admitted, listen, first
        self.output: RequestOutput | None = None
        self.scheduled = 0.0
        self._told = [(0, 0)] * admitted.params.n  # tokens and characters

    def news(self, now: float) -> Iterator[CompletionDelta]:
        assert self.output
        for each in self.output.outputs:
            tokens, characters = self._told[each.index]
            if len(each.token_ids) > tokens:
                self._told[each.index] = len(each.token_ids), len(each.text)
                new = each.text[characters:], each.token_ids[tokens:], each.logprobs and each.logprobs[tokens:]
                end = each.finish_reason, each.stop_reason
                yield CompletionDelta(
                    self._first + each.index, *new, *end, self.output.num_cached_tokens, self.scheduled, now
                )


class AsyncLLM:
    def __init__(self, engine: LLMEngine, events: asyncio.AbstractEventLoop) -> None:
        self.engine, self._events = engine, events
        self.stepping_since: float | None = None
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopped = self._writing = False
        self._orders: dict[str, RequestOutputCollector] = {}

    def submit(self, order: RequestOutputCollector) -> None:
        self._work.put(partial(self._add, order))

    def cancel(self, order: RequestOutputCollector) -> None:
        """Its pages are free before the next step. One that has finished is left alone."""
        self._work.put(partial(self._abort, order))

    def stop(self) -> None:
        """`run` returns after the step that it is in."""
        self._stopped = True

    def run(self) -> None:
        with quick_switches():
            while not self._stopped:
                self._take_work()
                if self.engine.has_unfinished_requests:
                    self._step()

    def _take_work(self) -> None:
        try:
            while True:
                self._work.get(not self.engine.has_unfinished_requests, IDLE_SECONDS)()
        except queue.Empty:
            pass

    def _step(self) -> None:
        self.stepping_since = time.monotonic()
        self.engine.advance()
        self.stepping_since = None
        if not self._writing:  # while the event loop is busy, steps pile up and then share a delta
            self._writing = True
            self._events.call_soon_threadsafe(self._write)

    def _write(self) -> None:
        if not self.engine.output_processor.backlog:
            self._writing = False
            if (
                not self.engine.output_processor.backlog
            ):  # else a step has ended meanwhile, and may have seen the flag set
                return
            self._writing = True
        start, began_at = time.thread_time(), time.monotonic()
        try:
            grown, now = (
                self.engine.output_processor.write(self.engine.right_of_way.give, TURN_SECONDS),
                time.monotonic(),
            )
            for name, began in self.engine.output_processor.began.items():
                if order := self._orders.get(name):
                    order.scheduled = began
            for output in grown:
                self.engine.right_of_way.give()
                find = self._orders.pop if output.finished else self._orders.get
                if order := find(output.request_id, None):
                    for delta in order.news(now):
                        order.listen(delta)
        except Exception as error:
            self._work.put(partial(_raise, error))  # the event loop would only log it, and callers would wait for ever
        backlog = self.engine.output_processor.backlog
        behind = bool(backlog) and backlog[0].began < began_at - TURN_SECONDS  # resting would only add to that
        rest = 0 if behind else min(REST * (time.thread_time() - start), 2 * TURN_SECONDS)
        self._events.call_later(rest, self._write)

    def _add(self, order: RequestOutputCollector) -> None:
        order.output = self.engine.add_request(order.admitted)
        self._orders[order.output.request_id] = order

    def _abort(self, order: RequestOutputCollector) -> None:
        if order.output and self._orders.pop(order.output.request_id, None):
            self.engine.abort_request(order.output)


def _raise(error: Exception) -> None:
    raise error
