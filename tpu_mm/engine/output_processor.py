"""Turns each step's tokens into outputs. It may run on another thread, any number of steps behind.

The further behind it is, the more tokens share each decode. Its outputs do not depend on that.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tpu_mm.engine.detokenizer import Detokenizer
from tpu_mm.outputs import AnyRequestOutput, ClassificationRequestOutput, CompletionOutput, Logprob, RequestOutput
from tpu_mm.request import EngineCoreRequest
from tpu_mm.sampling_params import PoolingParams
from tpu_mm.scheduling.output import ModelRunnerOutput, PoolerOutput, SamplerOutput, StepTokens


class RequestState:
    def __init__(
        self,
        request: EngineCoreRequest,
        parent: RequestOutput,
        tokenizer: Any,
        spell: Callable[[int], str],
        streamed: bool,
    ) -> None:
        """`spell` gives one token's text."""
        self._spell = spell
        self.parent, self._params, self._tokenizer = parent, request.params, tokenizer
        self._eager, self._settled = streamed or bool(request.params.stop), 0
        wanted = request.params.logprobs is not None
        self.output = CompletionOutput(len(parent.outputs), "", [], 0.0 if wanted else None, [] if wanted else None)
        parent.outputs.append(self.output)

    def append_token(self, token: int, sampled: ModelRunnerOutput, row: int) -> None:
        self.output.token_ids.append(token)
        if self.output.logprobs is not None:
            assert isinstance(sampled, SamplerOutput)
            self.output.logprobs.append(self._logprobs(token, sampled, row))

    def make_output(self, reason: str | None) -> bool:
        """Bring the output up to the tokens taken. True if the answer is done, which a stop string may decide."""
        if not (reason or self._eager):
            return False
        output, params, start = self.output, self._params, self._settled
        tokens = output.token_ids
        stop: int | str | None = tokens[-1] if reason and tokens[-1] in (params.stop_token_ids or ()) else None
        if params.detokenize:
            hidden = reason in ("stop", "error") and not params.include_stop_str_in_output
            if string := self._write(len(tokens) - hidden):
                reason, stop = "stop", string
            if reason:
                self._detokenizer.finish()
            output.text = self._detokenizer.text
        for token, top in zip(tokens[start:], (output.logprobs or [])[start:]):
            output.cumulative_logprob = (output.cumulative_logprob or 0) + top[token].logprob
        output.finish_reason, output.stop_reason, self._settled = reason, stop, len(tokens)
        self.parent.finished = output.finished() and all(each.finished() for each in self.parent.outputs)
        return output.finished()

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, self.parent.prompt_token_ids or [], self._params)

    def _write(self, end: int) -> str | None:
        """The stop string among the new tokens, if any. The tokens that were drawn after it are dropped."""
        output, new = self.output, self.output.token_ids[self._settled : end]
        if len(new) > 2 and self._detokenizer.add_at_once(new):
            return None
        for count, token in enumerate(new, self._settled + 1):
            if stop := self._detokenizer.add(token, count > self._params.min_tokens):
                del output.token_ids[count:], (output.logprobs or [])[count:]
                return stop
        return None

    def _logprobs(self, token: int, sampled: SamplerOutput, row: int) -> dict[int, Logprob]:
        """The chosen token first, then the likeliest."""
        count = self._params.logprobs
        found = {token: (float(sampled.logprob[row]), int(sampled.rank[row]))}
        top = zip(sampled.top_tokens[row, :count].tolist(), sampled.top_logprobs[row, :count].tolist())
        found |= {each: (logprob, rank) for rank, (each, logprob) in enumerate(top, 1)}
        return {
            each: Logprob(logprob, rank, self._spell(each) if self._params.detokenize else None)
            for each, (logprob, rank) in found.items()
        }


class PoolingState:
    def __init__(self, parent: ClassificationRequestOutput, params: PoolingParams, config: Any) -> None:
        self.parent, self._problem = parent, "regression" if params.use_activation is False else config.problem_type

    def append_token(self, token: int, result: ModelRunnerOutput, row: int) -> None:
        assert isinstance(result, PoolerOutput)
        self.parent.outputs.probs = self._activated(result.logits[row].astype(np.float64)).tolist()

    def make_output(self, reason: str | None) -> bool:
        self.parent.finished = True
        return True

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        """As in vLLM: nothing, a sigmoid for each label, or a softmax over them."""
        if self._problem == "regression":
            return logits
        apart = self._problem == "multi_label_classification" or len(logits) == 1
        return np.exp(logits - (np.logaddexp(0, logits) if apart else np.logaddexp.reduce(logits)))


class EngineCoreOutputs(NamedTuple):
    """From one turn of the step loop."""

    began: float  # by time.monotonic
    started: dict[str, int]  # the requests that first ran, and their cached tokens
    drawn: StepTokens | None
    sampled: ModelRunnerOutput | None


class OutputProcessor:
    def __init__(self) -> None:
        self.answers: dict[str, RequestState | PoolingState] = {}  # the open ones
        self.backlog: deque[EngineCoreOutputs] = deque()
        self.stopped: deque[str] = deque()  # answers that met a stop string, for the step loop to end
        self.tokens = 0  # taken so far
        self.began: dict[str, float] = {}  # when each request that started in the latest `write` first ran

    def write(self, give_way: Callable[[], None] = lambda: None, seconds: float = math.inf) -> list[AnyRequestOutput]:
        """Take the backlog, or as many steps of it as take `seconds`. Returns the outputs that have grown."""
        answers, grown, ends = self.answers, dict[str, RequestState | PoolingState](), dict[str, str]()
        self.began, deadline = {}, time.monotonic() + seconds
        for _ in range(len(self.backlog)):
            give_way()
            began, started, drawn, sampled = self.backlog.popleft()
            for name, cached in started.items():
                if name.endswith(".0") and (first := answers.get(name)):
                    first.parent.num_cached_tokens, self.began[first.parent.request_id] = cached, began
            if drawn and sampled:
                ends |= drawn.finish_reasons
                for row, owner in enumerate(drawn.request_ids):
                    if owner and (answer := answers.get(owner)):
                        answer.append_token(drawn.token_ids[row], sampled, row)
                        grown[owner] = answer
                        self.tokens += 1
            if time.monotonic() > deadline:
                break
        for name, answer in grown.items():
            give_way()
            if answer.make_output(ends.get(name)):
                answers.pop(name, None)
                if name not in ends:
                    self.stopped.append(name)
        return list({answer.parent.request_id: answer.parent for answer in grown.values()}.values())
