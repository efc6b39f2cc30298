"""Turns each step's tokens into outputs: text, logprobs and stop strings.

It may be any number of steps behind. The further behind it is, the more tokens share each call of the tokenizer. The
outputs are the same either way.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tpu_mm.engine.detokenizer import Detokenizer, token_decoder
from tpu_mm.engine.input_pool import Job
from tpu_mm.engine.input_processor import ProcessedRequest, child_id
from tpu_mm.engine.logprobs import fill_in_prompt_logprobs, read_logprobs
from tpu_mm.engine.messages import EngineCoreOutputs
from tpu_mm.engine.pooling import Pooling
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.outputs import (
    AnswerError,
    AnyRequestOutput,
    CompletionDelta,
    CompletionOutput,
    ErrorCause,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    report_exception,
)
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.output import ModelRunnerOutput, PoolerOutput, ReadOutput, SamplerOutput, StepTokens


@dataclass(eq=False)
class ParentState:
    """What a request's answers share."""

    output: AnyRequestOutput
    num_unfinished: int
    media_job: Job | None = None
    scheduled_time: float = 0.0  # when its prompt first ran, by time.monotonic

    def release_media(self) -> None:
        if self.media_job:
            self.media_job.close()
            self.media_job = None


class OutputProcessor:
    """One thread calls its methods. Another may add to `backlog`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.request_states: dict[str, AnswerState] = {}  # the unfinished ones, by their id in the core
        self.backlog: deque[EngineCoreOutputs] = deque()
        self.num_generated_tokens = 0
        self._grown: OrderedDict[str, AnswerState] = OrderedDict()  # whose outputs are behind their tokens
        self._stopped_ids: list[str] = []
        self._checkpoint = checkpoint
        self._decode_token = token_decoder(checkpoint.tokenizer)

    @property
    def has_work(self) -> bool:
        return bool(self.backlog or self._grown)

    def add_request(self, processed: ProcessedRequest, request_id: str, streamed: bool) -> RequestOutput:
        """Returns the request's output, which grows in place. Unless it is streamed, its text may wait for its end."""
        prompt = processed.prompt
        output = RequestOutput(request_id, prompt=prompt.text, prompt_token_ids=list(prompt.token_ids), outputs=[])
        if processed.params.prompt_logprobs is not None:
            output.prompt_logprobs = [None] * len(prompt.token_ids)
        parent = ParentState(output, num_unfinished=processed.params.n, media_job=processed.media_job)
        for index in range(processed.params.n):
            state = RequestState(
                processed.params,
                parent=parent,
                index=index,
                streamed=streamed,
                tokenizer=self._checkpoint.tokenizer,
                decode_token=self._decode_token,
            )
            output.outputs.append(state.output)
            self.request_states[child_id(request_id, index)] = state
        return output

    def add_pooling_request(self, processed: ProcessedRequest, request_id: str) -> PoolingRequestOutput[PoolingOutput]:
        """Returns the request's output, which has its data once it has finished."""
        assert processed.pooling
        token_ids = [*processed.prompt.token_ids, *processed.padding_ids]
        output = PoolingRequestOutput(request_id, PoolingOutput(np.zeros(0, np.float32)), token_ids)
        parent = ParentState(output, num_unfinished=1, media_job=processed.media_job)
        self.request_states[child_id(request_id, 0)] = PoolingState(processed.pooling, parent)
        return output

    def abort_request(self, output: AnyRequestOutput) -> list["AnswerState"]:
        """Ends the request's unfinished answers with the tokens that they have, and returns them."""
        aborted = []
        for index in range(len(output.outputs) if isinstance(output, RequestOutput) else 1):
            request_id = child_id(output.request_id, index)
            if state := self.request_states.get(request_id):
                if state.core_finish_reason is None:
                    state.core_finish_reason = "abort"
                    self._stopped_ids.append(request_id)
                self._grown.pop(request_id, None)
                self._make_output(request_id, state)
                aborted.append(state)
        return aborted

    def take_stopped_ids(self) -> list[str]:
        """The answers that have ended here, as by a stop string, and that the core must be told of."""
        stopped_ids = self._stopped_ids
        self._stopped_ids = []
        return stopped_ids

    def process_outputs(self, max_seconds: float = math.inf) -> list["AnswerState"]:
        """Returns the answers whose outputs have grown. Each of its two parts stops after `max_seconds`."""
        deadline = time.monotonic() + max_seconds
        for _ in range(len(self.backlog)):
            self._take_step(self.backlog.popleft())
            if time.monotonic() > deadline:
                break

        deadline = time.monotonic() + max_seconds
        updated = []
        while self._grown:
            request_id, state = self._grown.popitem(last=False)
            self._make_output(request_id, state)
            updated.append(state)
            if time.monotonic() > deadline:
                break
        return updated

    def _take_step(self, step: EngineCoreOutputs) -> None:
        for request_id, num_cached_tokens in step.started.items():
            state = self.request_states.get(request_id)
            # A request's first answer speaks for it. The others find the first one's pages in the prefix cache.
            if state and state.index == 0:
                state.parent.output.num_cached_tokens = num_cached_tokens
                state.parent.scheduled_time = step.step_time
                state.parent.release_media()
        for read in step.reads:
            if read.request_id not in step.errors and (state := self.request_states.get(read.request_id)):
                state.append_read(read)
        finish_reasons = dict.fromkeys(step.errors, "error")
        if step.tokens and step.model_output:
            self._append_tokens(step.tokens, step.model_output)
            finish_reasons |= step.tokens.finish_reasons
        for request_id, finish_reason in finish_reasons.items():
            if state := self.request_states.get(request_id):
                state.core_finish_reason = finish_reason
                state.core_error = step.errors.get(request_id)
                self._grown[request_id] = state

    def _append_tokens(self, tokens: StepTokens, model_output: ModelRunnerOutput) -> None:
        for row, request_id in enumerate(tokens.request_ids):
            state = self.request_states.get(request_id) if request_id else None
            if request_id and state:
                state.append_token(tokens.token_ids[row], model_output, row)
                self.num_generated_tokens += 1
                if state.needs_text_early:
                    self._grown[request_id] = state

    def _make_output(self, request_id: str, state: "AnswerState") -> None:
        if not state.make_output():
            return
        del self.request_states[request_id]
        if state.core_finish_reason is None:
            self._stopped_ids.append(request_id)
        parent = state.parent
        parent.num_unfinished -= 1
        parent.output.finished = not parent.num_unfinished
        parent.release_media()


class RequestState:
    """One unfinished answer."""

    def __init__(
        self,
        params: SamplingParams,
        *,
        parent: ParentState,
        index: int,
        streamed: bool,
        tokenizer: Any,
        decode_token: Callable[[int], str],
    ) -> None:
        self.parent = parent
        self.index = index
        self.output = CompletionOutput(index=index, text="", token_ids=[], cumulative_logprob=None, logprobs=None)
        if params.logprobs is not None:
            self.output.cumulative_logprob = 0.0
            self.output.logprobs = []
        self.needs_text_early = streamed or bool(params.stop)
        self.core_finish_reason: str | None = None
        self.core_error: AnswerError | None = None
        self._params = params
        self._tokenizer = tokenizer
        self._decode_token = decode_token
        self._num_processed_tokens = 0  # those that `make_output` has seen
        self._num_sent_tokens = 0  # those that are in deltas
        self._num_sent_chars = 0

    def take_delta(self) -> CompletionDelta:
        """What `make_output` has added since the last delta."""
        output = self.output
        delta = CompletionDelta(
            index=self.index,
            text=output.text[self._num_sent_chars :],
            token_ids=output.token_ids[self._num_sent_tokens :],
            logprobs=output.logprobs and output.logprobs[self._num_sent_tokens :],
            cumulative_logprob=output.cumulative_logprob,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            error=output.error,
        )
        self._num_sent_tokens = len(output.token_ids)
        self._num_sent_chars = len(output.text)
        return delta

    def append_token(self, token_id: int, model_output: ModelRunnerOutput, row: int) -> None:
        self.output.token_ids.append(token_id)
        if self.output.logprobs is not None:
            assert isinstance(model_output, SamplerOutput)
            logprobs = read_logprobs(model_output, row, token_id=token_id, num_top=self._params.logprobs)
            self.output.logprobs.append(logprobs)  # `_detokenize` fills in their text

    def append_read(self, read: ReadOutput) -> None:
        whole = self.parent.output
        assert isinstance(whole, RequestOutput) and whole.prompt_logprobs
        decode_token = self._decode_token if self._params.detokenize else None
        num_top = self._params.prompt_logprobs
        fill_in_prompt_logprobs(whole.prompt_logprobs, read, num_top=num_top, decode_token=decode_token)

    def make_output(self) -> bool:
        """Brings the output up to date with the appended tokens, and returns whether the answer has finished.

        A stop string or a failure here can finish the answer before the core does.
        """
        finish_reason = self.core_finish_reason
        error = self.core_error
        output = self.output
        stop_reason: int | str | None = None
        if finish_reason == "stop" and output.token_ids[-1] in (self._params.stop_token_ids or ()):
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
        return True

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """On demand, so that a request with many answers is quick to add."""
        return Detokenizer(self._tokenizer, self.parent.output.prompt_token_ids, self._params)

    def _detokenize(self, finish_reason: str | None) -> str | None:
        """Gives the new tokens their text. Returns the stop string that they complete, if any."""
        is_no_token = self.core_error and self.core_error.cause is ErrorCause.LOGITS_NOT_FINITE
        hides_last_token = is_no_token or (finish_reason == "stop" and not self._params.include_stop_str_in_output)
        new_token_ids = self.output.token_ids[self._num_processed_tokens :]
        if hides_last_token:
            del new_token_ids[-1:]  # it has none if its prompt's logits were not finite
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

    def _add_to_cumulative_logprob(self) -> None:
        output = self.output
        if output.logprobs is None or output.cumulative_logprob is None:
            return
        start = self._num_processed_tokens
        for token_id, logprobs in zip(output.token_ids[start:], output.logprobs[start:]):
            output.cumulative_logprob += logprobs[token_id].logprob


class PoolingState:
    """A request for an embedding or a classification, with the methods of `RequestState`."""

    index = 0
    needs_text_early = False

    def __init__(self, pooling: Pooling, parent: ParentState) -> None:
        self.parent = parent
        self.core_finish_reason: str | None = None
        self.core_error: AnswerError | None = None
        self._pooling = pooling
        self._total: Any = 0.0
        self._count = 0

    def take_delta(self) -> CompletionDelta:
        """Its only one, which says that it has finished."""
        return CompletionDelta(
            index=0,
            text="",
            token_ids=[],
            logprobs=None,
            cumulative_logprob=None,
            finish_reason=self.core_finish_reason if self.core_finish_reason in ("abort", "error") else "stop",
            stop_reason=None,
            error=self.core_error,
        )

    def append_read(self, read: ReadOutput) -> None:
        assert isinstance(read.output, PoolerOutput)
        self._total += read.output.data[0].astype(np.float64)
        self._count += len(read.positions)

    def append_token(self, token_id: int, model_output: ModelRunnerOutput, row: int) -> None:
        """Its one "token" brings its last position's output, which counts unless other positions were read."""
        assert isinstance(model_output, PoolerOutput)
        if not self._count:
            self._total = model_output.data[row]
            self._count = 1

    def make_output(self) -> bool:
        output = self.parent.output
        assert isinstance(output, PoolingRequestOutput)
        output.error = self.core_error
        if self._count and self.core_finish_reason not in ("abort", "error"):
            output.outputs.data = self._pooling.apply(self._total / self._count)
        return True


AnswerState = RequestState | PoolingState
