"""A caller's end of `AsyncLLM`: the deltas that wait for it, and the outputs that `generate` makes of them."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from tpu_mm.errors import EngineDeadError
from tpu_mm.outputs import (
    CompletionDelta,
    CompletionOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    join_deltas,
)
from tpu_mm.sampling_params import RequestOutputKind


@dataclass
class RequestStats:
    """What is known of a prompt besides its answers. `AsyncLLM` keeps it up to date. Times are by time.monotonic."""

    num_prompt_tokens: int
    num_answers: int
    arrival_time: float
    scheduled_time: float = 0.0  # when the prompt first ran
    output_time: float = 0.0  # when the latest deltas were made
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    num_generated_tokens: int = 0


class RequestOutputCollector:
    """Holds the deltas of one call's prompts until the caller takes them. Prompt p's answer a has index p * n + a."""

    def __init__(self, num_answers: int, abort: "Callable[[RequestOutputCollector], None]") -> None:
        self.outputs: list[RequestOutput] = []  # for each prompt. They grow in place
        self.pooled: list[PoolingRequestOutput[PoolingOutput]] = []  # in their place, from a model that pools
        self.stats: list[RequestStats] = []
        self.deltas: deque[CompletionDelta] = deque()
        self.num_unfinished = num_answers
        self._abort = abort
        self._error: EngineDeadError | None = None
        self._changed = asyncio.Event()

    async def wait(self) -> bool:
        """Waits until there is a delta. False if no more will come."""
        while not self.deltas and self.num_unfinished:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        return bool(self.deltas)

    async def all_pooled(self) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Waits until every prompt has finished."""
        while await self.wait():
            self.deltas.clear()
        return self.pooled

    def put(self, delta: CompletionDelta) -> None:
        self.deltas.append(delta)
        if delta.finish_reason:
            self.num_unfinished -= 1
        self._changed.set()

    def fail(self, error: EngineDeadError) -> None:
        self._error = error
        self._changed.set()

    def close(self) -> None:
        """Aborts the unfinished answers. Their pages are free before the step after next."""
        if self.num_unfinished:
            self._abort(self)


class OutputAssembler:
    """Turns a prompt's deltas into the outputs of `AsyncLLM.generate`. An output never changes once it is yielded."""

    def __init__(self, whole: RequestOutput, request_id: str, kind: RequestOutputKind) -> None:
        self._whole = whole
        self._request_id = request_id
        self._kind = kind
        self._has_yielded = False
        self._answers: dict[int, CompletionDelta] = {}  # each from its start, by index

    def take(self, collector: RequestOutputCollector) -> RequestOutput | None:
        by_index: dict[int, list[CompletionDelta]] = {}
        while collector.deltas:
            delta = collector.deltas.popleft()
            by_index.setdefault(delta.index, []).append(delta)
        finished = not collector.num_unfinished
        if self._kind == RequestOutputKind.FINAL_ONLY:
            return replace(self._whole, request_id=self._request_id) if finished else None

        answers = {index: join_deltas(deltas) for index, deltas in by_index.items()}
        if self._kind == RequestOutputKind.CUMULATIVE:
            for index, delta in answers.items():
                self._answers[index] = join_deltas([self._answers[index], delta]) if index in self._answers else delta
            answers = self._answers
        outputs = [_as_completion_output(answers[index]) for index in sorted(answers)]
        output = replace(self._whole, request_id=self._request_id, outputs=outputs, finished=finished)
        if self._kind == RequestOutputKind.DELTA and self._has_yielded:
            output.prompt_logprobs = None
        self._has_yielded = True
        return output


def _as_completion_output(delta: CompletionDelta) -> CompletionOutput:
    return CompletionOutput(**{name: getattr(delta, name) for name in delta.__slots__})
