"""The step loop on a thread of its own, for callers on an event loop."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tpu_mm.engine.admission import Admitted
from tpu_mm.engine.engine import Engine
from tpu_mm.records.outputs import Logprob, RequestOutput

IDLE_SECONDS = 0.2  # a signal that another thread took is handled only when this one wakes


class Delta(NamedTuple):
    """What a step added to one answer."""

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
        self._stopped = False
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
        self.stepping_since = start = time.monotonic()
        grown = {output.request_id: output.finished for output in self.engine.step()}
        self.stepping_since, now = None, time.monotonic()
        for name in self.engine.scheduler.started:
            order = self._orders[name.partition(".")[0]]
            order.scheduled = order.scheduled or start
        news = []
        for name, finished in grown.items():
            order = self._orders.pop(name) if finished else self._orders[name]
            news += [(order.listen, delta) for delta in order.news(now)]
        if news:
            self._events.call_soon_threadsafe(_tell, news)  # once a step, however many streams there are

    def _add(self, order: Order) -> None:
        order.output = self.engine.add(order.admitted)
        self._orders[order.output.request_id] = order

    def _abort(self, order: Order) -> None:
        if order.output and self._orders.pop(order.output.request_id, None):
            self.engine.abort(order.output)


def _tell(news: list[tuple[Callable[[Delta], None], Delta]]) -> None:
    for listen, delta in news:
        listen(delta)
