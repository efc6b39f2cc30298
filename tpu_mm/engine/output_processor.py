"""Turns each step's tokens into outputs: text, logprobs and stop strings.

It may run on another thread than the steps, and any number of steps behind. The further behind it is, the more tokens
share each call of the tokenizer. The outputs are the same either way.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tpu_mm.engine.detokenizer import Detokenizer, token_decoder
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.outputs import (
    AnswerError,
    AnyRequestOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    Logprob,
    RequestOutput,
    report_exception,
)
from tpu_mm.request import EngineCoreRequest
from tpu_mm.sampling_params import PoolingParams
from tpu_mm.scheduling.output import ModelRunnerOutput, PoolerOutput, SamplerOutput, StepTokens


@dataclass(slots=True)
class EngineCoreOutputs:
    """What one call of `EngineCore.step` gives."""

    step_time: float  # when the call began, by time.monotonic
    started: dict[str, int]  # the requests that it first scheduled, each with its count of cached tokens
    tokens: StepTokens | None = None  # of the step before, if there was one
    model_output: ModelRunnerOutput | None = None  # the same step's, with a row for each of `tokens`
    errors: dict[str, AnswerError] = field(default_factory=dict)  # for each request whose finish reason is "error"


class OutputProcessor:
    """The stepping thread adds to `backlog` and takes from `stopped`. `process_outputs` does the opposite."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.request_states: dict[str, RequestState | PoolingState] = {}  # the unfinished ones, by their id in the core
        self.backlog: deque[EngineCoreOutputs] = deque()
        self.stopped: deque[str] = deque()  # ended here, as by a stop string, and still running in the core
        self.num_generated_tokens = 0
        # When each request that started in the latest call of `process_outputs` was first scheduled, by its parent id.
        self.scheduled_times: dict[str, float] = {}
        self._checkpoint = checkpoint
        self._decode_token = token_decoder(checkpoint.tokenizer)

    def add_request(self, request: EngineCoreRequest, *, parent: RequestOutput, index: int, streamed: bool) -> None:
        state = RequestState(
            request,
            parent=parent,
            index=index,
            streamed=streamed,
            tokenizer=self._checkpoint.tokenizer,
            decode_token=self._decode_token,
        )
        parent.outputs.append(state.output)
        self.request_states[request.request_id] = state

    def add_pooling_request(
        self, request: EngineCoreRequest, parent: ClassificationRequestOutput, params: PoolingParams
    ) -> None:
        self.request_states[request.request_id] = PoolingState(parent, params, self._checkpoint.config)

    def abort_request(self, request_id: str) -> None:
        self.request_states.pop(request_id, None)

    def process_outputs(
        self, give_way: Callable[[], None] = lambda: None, max_seconds: float = math.inf
    ) -> list[AnyRequestOutput]:
        """Takes steps from the backlog for up to `max_seconds`. Returns the outputs that have grown.

        It calls `give_way` between small pieces of its work, so that the stepping thread can go first.
        """
        deadline = time.monotonic() + max_seconds
        self.scheduled_times = {}
        grown: dict[str, RequestState | PoolingState] = {}
        finish_reasons: dict[str, str] = {}
        errors: dict[str, AnswerError] = {}
        for _ in range(len(self.backlog)):
            give_way()
            step = self.backlog.popleft()
            self._note_started(step)
            if step.tokens and step.model_output:
                self._append_tokens(step.tokens, step.model_output, grown)
                finish_reasons |= step.tokens.finish_reasons
                errors |= step.errors
            if time.monotonic() > deadline:
                break

        parents: dict[str, AnyRequestOutput] = {}
        for request_id, state in grown.items():
            give_way()
            parents[state.parent_id] = state.parent
            finished = state.make_output(finish_reasons.get(request_id), errors.get(request_id))
            if finished:
                self.request_states.pop(request_id, None)
                if request_id not in finish_reasons:
                    self.stopped.append(request_id)
        return list(parents.values())

    def _note_started(self, step: EngineCoreOutputs) -> None:
        """A request's first answer speaks for it. The others find the first one's pages in the prefix cache."""
        for request_id, num_cached_tokens in step.started.items():
            state = self.request_states.get(request_id)
            if state and state.index == 0:
                state.parent.num_cached_tokens = num_cached_tokens
                self.scheduled_times[state.parent_id] = step.step_time

    def _append_tokens(
        self, tokens: StepTokens, model_output: ModelRunnerOutput, grown: dict[str, "RequestState | PoolingState"]
    ) -> None:
        for row, request_id in enumerate(tokens.request_ids):
            state = self.request_states.get(request_id) if request_id else None
            if request_id and state:
                state.append_token(tokens.token_ids[row], model_output, row)
                grown[request_id] = state
                self.num_generated_tokens += 1


class RequestState:
    """One unfinished answer: number `index` of the request `parent_id`."""

    def __init__(
        self,
        request: EngineCoreRequest,
        *,
        parent: RequestOutput,
        index: int,
        streamed: bool,
        tokenizer: Any,
        decode_token: Callable[[int], str],
    ) -> None:
        self.parent = parent
        self.parent_id = parent.request_id
        self.index = index
        self.output = CompletionOutput(index=index, text="", token_ids=[], cumulative_logprob=None, logprobs=None)
        if request.params.logprobs is not None:
            self.output.cumulative_logprob = 0.0
            self.output.logprobs = []
        self._params = request.params
        self._tokenizer = tokenizer
        self._decode_token = decode_token
        self._needs_text_early = streamed or bool(request.params.stop)
        self._num_processed_tokens = 0  # those that `make_output` has seen

    def append_token(self, token_id: int, model_output: ModelRunnerOutput, row: int) -> None:
        self.output.token_ids.append(token_id)
        if self.output.logprobs is not None:
            assert isinstance(model_output, SamplerOutput)
            self.output.logprobs.append(self._read_logprobs(token_id, model_output, row))

    def make_output(self, finish_reason: str | None, error: AnswerError | None) -> bool:
        """Brings the output up to date with the appended tokens, and returns whether the answer has finished.

        The arguments are the core's. A stop string or a failure here can finish the answer before the core does.
        """
        if not (finish_reason or self._needs_text_early):
            return False
        output = self.output
        stop_reason: int | str | None = None
        if finish_reason and not error and output.token_ids[-1] in (self._params.stop_token_ids or ()):
            stop_reason = output.token_ids[-1]

        if self._params.detokenize:
            try:
                stop_string = self._detokenize(finish_reason)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as exception:  # a panic in the tokenizer's Rust code is no Exception
                finish_reason = "error"
                stop_reason = None
                error = report_exception("the detokenizer", exception)
            else:
                if stop_string:  # it comes before the token that the core ended the answer with
                    finish_reason = "stop"
                    stop_reason = stop_string
                    error = None

        self._add_to_cumulative_logprob()
        self._num_processed_tokens = len(output.token_ids)
        if finish_reason is None:
            return False
        output.finish_reason = finish_reason
        output.stop_reason = stop_reason
        output.error = error
        self.parent.finished = all(answer.finished() for answer in self.parent.outputs)
        return True

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """On demand, so that the stepping thread does not pay for it when it adds the request."""
        return Detokenizer(self._tokenizer, self.parent.prompt_token_ids, self._params)

    def _detokenize(self, finish_reason: str | None) -> str | None:
        """Gives the new tokens their text. Returns the stop string that they complete, if any."""
        hides_last_token = finish_reason == "error" or (
            finish_reason == "stop" and not self._params.include_stop_str_in_output
        )
        new_token_ids = self.output.token_ids[self._num_processed_tokens :]
        if hides_last_token:
            new_token_ids.pop()
        stop_string = self._extend_text(new_token_ids)
        if finish_reason or stop_string:
            self._detokenizer.finish()
        self.output.text = self._detokenizer.text

        if self.output.logprobs:
            for logprobs in self.output.logprobs[self._num_processed_tokens :]:
                for token_id, logprob in logprobs.items():
                    logprob.decoded_token = self._decode_token(token_id)
        return stop_string

    def _extend_text(self, new_token_ids: list[int]) -> str | None:
        """At a stop string, it drops the tokens that were sampled after it, and returns the string."""
        if len(new_token_ids) > 2 and self._detokenizer.add_at_once(new_token_ids):
            return None
        for num_tokens, token_id in enumerate(new_token_ids, self._num_processed_tokens + 1):
            stop_string = self._detokenizer.add(token_id, may_stop=num_tokens > self._params.min_tokens)
            if stop_string:
                del self.output.token_ids[num_tokens:]
                if self.output.logprobs:
                    del self.output.logprobs[num_tokens:]
                return stop_string
        return None

    def _read_logprobs(self, token_id: int, sampled: SamplerOutput, row: int) -> dict[int, Logprob]:
        """The sampled token first, then the likeliest ones. `_detokenize` fills in their text."""
        logprobs = {token_id: Logprob(float(sampled.logprob[row]), int(sampled.rank[row]), None)}
        top_token_ids = sampled.top_tokens[row, : self._params.logprobs].tolist()
        top_logprobs = sampled.top_logprobs[row, : self._params.logprobs].tolist()
        for rank, (top_token_id, logprob) in enumerate(zip(top_token_ids, top_logprobs), 1):
            logprobs[top_token_id] = Logprob(logprob, rank, None)
        return logprobs

    def _add_to_cumulative_logprob(self) -> None:
        output = self.output
        if output.logprobs is None or output.cumulative_logprob is None:
            return
        start = self._num_processed_tokens
        for token_id, logprobs in zip(output.token_ids[start:], output.logprobs[start:]):
            output.cumulative_logprob += logprobs[token_id].logprob


class PoolingState:
    """A classifier's request, with the methods of `RequestState`. Its one "token" brings the labels' logits."""

    index = 0

    def __init__(self, parent: ClassificationRequestOutput, params: PoolingParams, hf_config: Any) -> None:
        self.parent = parent
        self.parent_id = parent.request_id
        self._problem_type = "regression" if params.use_activation is False else hf_config.problem_type

    def append_token(self, token_id: int, model_output: ModelRunnerOutput, row: int) -> None:
        assert isinstance(model_output, PoolerOutput)
        logits = model_output.logits[row].astype(np.float64)
        self.parent.outputs.probs = self._activate(logits).tolist()

    def make_output(self, finish_reason: str | None, error: AnswerError | None) -> bool:
        self.parent.finished = True
        self.parent.error = error
        return True

    def _activate(self, logits: np.ndarray) -> np.ndarray:
        """As in vLLM."""
        if self._problem_type == "regression":
            return logits
        if self._problem_type == "multi_label_classification" or len(logits) == 1:
            return np.exp(logits - np.logaddexp(0, logits))  # a sigmoid for each label
        return np.exp(logits - np.logaddexp.reduce(logits))  # a softmax
