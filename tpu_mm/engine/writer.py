"""Turns what steps yield into outputs. It may run on another thread than the step loop, and any number of steps behind.

The further behind it is, the more tokens share each decode. Its outputs do not depend on that.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tpu_mm.engine.answer import Answer
from tpu_mm.engine.verdict import Verdict
from tpu_mm.records.outputs import Output
from tpu_mm.records.plan import Drawn, Result


class News(NamedTuple):
    """From one turn of the step loop."""

    began: float  # by time.monotonic
    started: dict[str, int]  # the requests that first ran, and their cached tokens
    drawn: Drawn | None
    sampled: Result | None


class Writer:
    def __init__(self) -> None:
        self.answers: dict[str, Answer | Verdict] = {}  # the open ones
        self.backlog: deque[News] = deque()
        self.stopped: deque[str] = deque()  # answers that met a stop string, for the step loop to end
        self.tokens = 0  # taken so far
        self.began: dict[str, float] = {}  # when each request that started in the latest `write` first ran

    def write(self, give_way: Callable[[], None] = lambda: None, seconds: float = math.inf) -> list[Output]:
        """Take the backlog, or as many steps of it as take `seconds`. Returns the outputs that have grown."""
        answers, grown, ends = self.answers, dict[str, Answer | Verdict](), dict[str, str]()
        self.began, deadline = {}, time.monotonic() + seconds
        for _ in range(len(self.backlog)):
            give_way()
            began, started, drawn, sampled = self.backlog.popleft()
            for name, cached in started.items():
                if name.endswith(".0") and (first := answers.get(name)):
                    first.parent.num_cached_tokens, self.began[first.parent.request_id] = cached, began
            if drawn and sampled:
                ends |= drawn.ends
                for row, owner in enumerate(drawn.names):
                    if owner and (answer := answers.get(owner)):
                        answer.take(drawn.ids[row], sampled, row)
                        grown[owner] = answer
                        self.tokens += 1
            if time.monotonic() > deadline:
                break
        for name, answer in grown.items():
            give_way()
            if answer.settle(ends.get(name)):
                answers.pop(name, None)
                if name not in ends:
                    self.stopped.append(name)
        return list({answer.parent.request_id: answer.parent for answer in grown.values()}.values())
