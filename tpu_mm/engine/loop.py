"""The step loop on a thread of its own, for callers on an event loop. Their text is written on the event loop."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tpu_mm.engine.admission import Admitted
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.right_of_way import quick_switches
from tpu_mm.records.outputs import Logprob, RequestOutput

REST = 3  # after writing, the event loop has so many times as long to send, and to take new requests
TURN_SECONDS = 0.05  # the longest that it takes steps for, and half the longest rest
IDLE_SECONDS = 0.2  # a signal that another thread took is handled only when this one wakes


class Delta(NamedTuple):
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


class Order:
    """One prompt's answers, numbered from `first`. `listen` is called on the event loop."""

    def __init__(self, admitted: Admitted, first: int, listen: Callable[[Delta], None]) -> None:
        self.admitted, self.listen, self._first = admitted, listen, first
        self.output: RequestOutput | None = None
        self.scheduled = 0.0
        self._told = [(0, 0)] * admitted.params.n  # tokens and characters

    def news(self, now: float) -> Iterator[Delta]:
        assert self.output
        for each in self.output.outputs:
            tokens, characters = self._told[each.index]
            if len(each.token_ids) > tokens:
                self._told[each.index] = len(each.token_ids), len(each.text)
                new = each.text[characters:], each.token_ids[tokens:], each.logprobs and each.logprobs[tokens:]
                end = each.finish_reason, each.stop_reason
                yield Delta(self._first + each.index, *new, *end, self.output.num_cached_tokens, self.scheduled, now)


class StepLoop:
    def __init__(self, engine: Engine, events: asyncio.AbstractEventLoop) -> None:
        self.engine, self._events = engine, events
        self.stepping_since: float | None = None
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopped = self._writing = False
        self._orders: dict[str, Order] = {}

    def submit(self, order: Order) -> None:
        self._work.put(partial(self._add, order))

    def cancel(self, order: Order) -> None:
        """Its pages are free before the next step. One that has finished is left alone."""
        self._work.put(partial(self._abort, order))

    def stop(self) -> None:
        """`run` returns after the step that it is in."""
        self._stopped = True

    def run(self) -> None:
        with quick_switches():
            while not self._stopped:
                self._take_work()
                if self.engine.busy:
                    self._step()

    def _take_work(self) -> None:
        try:
            while True:
                self._work.get(not self.engine.busy, IDLE_SECONDS)()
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
        if not self.engine.writer.backlog:
            self._writing = False
            if not self.engine.writer.backlog:  # else a step has ended meanwhile, and may have seen the flag set
                return
            self._writing = True
        start, began_at = time.thread_time(), time.monotonic()
        try:
            grown, now = self.engine.writer.write(self.engine.way.give, TURN_SECONDS), time.monotonic()
            for name, began in self.engine.writer.began.items():
                if order := self._orders.get(name):
                    order.scheduled = began
            for output in grown:
                self.engine.way.give()
                find = self._orders.pop if output.finished else self._orders.get
                if order := find(output.request_id, None):
                    for delta in order.news(now):
                        order.listen(delta)
        except Exception as error:
            self._work.put(partial(_raise, error))  # the event loop would only log it, and callers would wait for ever
        backlog = self.engine.writer.backlog
        behind = bool(backlog) and backlog[0].began < began_at - TURN_SECONDS  # resting would only add to that
        rest = 0 if behind else min(REST * (time.thread_time() - start), 2 * TURN_SECONDS)
        self._events.call_later(rest, self._write)

    def _add(self, order: Order) -> None:
        order.output = self.engine.add(order.admitted)
        self._orders[order.output.request_id] = order

    def _abort(self, order: Order) -> None:
        if order.output and self._orders.pop(order.output.request_id, None):
            self.engine.abort(order.output)


def _raise(error: Exception) -> None:
    raise error
