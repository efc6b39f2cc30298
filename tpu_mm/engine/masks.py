"""Computes the grammars' masks on threads of their own, while the device runs the decoder.

A step does not wait for a slow grammar: its request sits the step out, and the others go on.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tpu_mm.engine.grammars import Grammar
from tpu_mm.records.plan import Drawn

THREADS = 4
# Sitting out costs a request a whole step, and a long wait leaves no time to queue the next one.
LEAST_WAIT, SHARE_OF_A_STEP = 1e-3, 0.25
POLL_SECONDS = 1e-4


class Masks:
    def __init__(self) -> None:
        self.grammars: dict[str, Grammar] = {}  # by request
        self._last_wait = 0.0  # when it began
        self._due: deque[tuple[Grammar, int]] = deque()
        self._threads, self._jobs = ThreadPoolExecutor(THREADS, "tpu-mm grammar"), list[Future[None]]()

    def follow(self, drawn: Drawn) -> list[str]:
        """Start on the masks after these tokens. Returns the requests whose grammar has broken."""
        broken = []
        for name, token in zip(drawn.names, drawn.ids) if self.grammars else ():
            if name and (grammar := self.grammars.get(name)):
                if grammar.broken:
                    broken.append(name)
                elif name not in drawn.ends:
                    grammar.allowed = None
                    self._due.append((grammar, token))
        self._jobs += [self._threads.submit(self._work) for _ in range(min(len(self._due), THREADS))]
        return broken

    def wait(self, constrained: Mapping[int, str], device_done: Callable[[], bool]) -> dict[int, np.ndarray | None]:
        """Each row's mask, or None if it is not known in time."""
        grammars = {row: self.grammars[name] for row, name in constrained.items() if name in self.grammars}
        start = time.monotonic()
        longest, self._last_wait = SHARE_OF_A_STEP * (start - self._last_wait), start
        while any(each.allowed is None for each in grammars.values()):
            if (waited := time.monotonic() - start) > LEAST_WAIT and (waited > longest or device_done()):
                break
            time.sleep(POLL_SECONDS)
        for job in [job for job in self._jobs if job.done()]:
            self._jobs.remove(job)
            job.result()  # a thread's error shows only here
        return {row: each.allowed for row, each in grammars.items()}

    def _work(self) -> None:
        with suppress(IndexError):  # none is left
            while True:
                grammar, token = self._due.popleft()
                grammar.accept(token)
