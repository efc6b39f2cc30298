"""The bodies of OpenAI's responses, whole or as the chunks of a stream."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Self

from tpu_mm.api import logprobs
from tpu_mm.api.chat_deltas import ChatDelta, ToolCall, Usage
from tpu_mm.api.logprobs import Run, TokenReader
from tpu_mm.api.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from tpu_mm.api.replies.plan import ReplyPlan
from tpu_mm.api.replies.reader import ReplyReader
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.input_processor import ProcessedRequest
from tpu_mm.engine.output_collector import RequestStats
from tpu_mm.outputs import CompletionDelta, PromptLogprobs, RequestOutput, join_deltas
from tpu_mm.sampling_params import SamplingParams

Json = dict[str, Any]


class ServedPrompt(NamedTuple):
    """One of a request's prompts, without its media."""

    token_ids: list[int]
    num_media_tokens: Counter[str]  # by modality
    stats: RequestStats
    echo: str  # the text that its answers start with
    logprobs: PromptLogprobs  # if they were asked for. The engine fills them in before any answer has a token

    @classmethod
    def of(cls, processed: ProcessedRequest, output: RequestOutput, stats: RequestStats, echo: str) -> Self:
        num_media_tokens: Counter[str] = Counter()
        for placeholder in processed.prompt.placeholders:
            num_media_tokens[placeholder.item.modality] += len(placeholder.item.token_ids)
        return cls(
            token_ids=processed.prompt.token_ids,
            num_media_tokens=num_media_tokens,
            stats=stats,
            echo=echo,
            logprobs=output.prompt_logprobs or [],
        )


class ResponseBuilder:
    """Builds one response from its deltas. A delta's index is its choice's: prompt p's answer a is choice p * n + a.

    Each delta passes through it once, since it counts their tokens. Only a chat has a `plan`.
    """

    def __init__(
        self,
        request: GenerationRequest,
        *,
        request_id: str,
        model: str,
        prompts: Sequence[ServedPrompt],
        params: SamplingParams,
        tokens: TokenReader,
        plan: ReplyPlan | None,
    ) -> None:
        self.request_id = request_id
        self.model = model
        self.params = params
        self._request = request
        self._is_chat = isinstance(request, ChatCompletionRequest)
        self._prompts = prompts
        self._tokens = tokens
        self._plan = plan
        id_prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._header = {"id": f"{id_prefix}-{request_id}", "created": int(time.time()), "model": model}

        self._num_media_tokens = sum((prompt.num_media_tokens for prompt in prompts), Counter[str]())
        self._num_completion_tokens = 0
        # These are by the index of each choice that has begun.
        self._readers: dict[int, ReplyReader] = {}
        self._num_sent_calls: Counter[int] = Counter()
        self._text_offsets: dict[int, int] = {}  # where a completion's next token starts

    @property
    def num_prompt_values(self) -> int:
        """About how many of the prompts' logprobs a whole response has: a measure of the work."""
        num_tokens = sum(len(prompt.logprobs) for prompt in self._prompts)
        return num_tokens * (1 + (self.params.prompt_logprobs or 0)) * (1 if self._is_chat else self.params.n)

    def whole_choices(self, deltas: Iterable[CompletionDelta]) -> Iterator[Json]:
        deltas_by_choice: dict[int, list[CompletionDelta]] = {}
        for delta in deltas:
            deltas_by_choice.setdefault(delta.index, []).append(delta)
        for index in sorted(deltas_by_choice):
            answer = join_deltas(deltas_by_choice[index])
            if self._is_chat:
                parsed = self.parse(answer)
                yield self._chat_choice(parsed) | {"message": _message(parsed)}
            else:
                yield self._text_choice(answer)

    def envelope(self) -> Json:
        """A whole response, less its choices. Those must be made first, since they count its tokens."""
        response = self._header | {"object": "chat.completion" if self._is_chat else "text_completion"}
        if self._is_chat:  # it has one prompt, whose fields stand beside the choices and not in them
            response |= self._prompt_fields(self._prompts[0])
        response["usage"] = self._usage_json()
        return response

    def stream_chunks(self, delta: CompletionDelta) -> Iterator[Json]:
        if self._is_chat:
            yield from self._chat_chunks(delta)
            return
        choice = self._text_choice(delta)
        if choice["text"] or self._has_more_than_text(delta):
            yield self._chunk([choice])

    def usage_chunk(self) -> Json:
        """The last chunk of a stream that has `include_usage`."""
        return self._chunk([]) | {"usage": self._usage_json()}

    def parse(self, delta: CompletionDelta) -> ChatDelta:
        """Takes a chat's delta apart."""
        assert self._plan and isinstance(self._request, ChatCompletionRequest)
        self._num_completion_tokens += len(delta.token_ids)
        if delta.index not in self._readers:
            prompt_token_ids = self._prompts[0].token_ids
            self._readers[delta.index] = ReplyReader(self._plan, prompt_token_ids, self._request.include_reasoning)
        return self._readers[delta.index].read(delta)

    def chat_logprobs(self, delta: ChatDelta) -> Json:
        num_top = self.params.logprobs or 0
        return logprobs.chat_logprobs(delta.token_ids, delta.logprobs or (), num_top=num_top, tokens=self._tokens)

    def usage(self) -> Usage:
        """So far."""
        return Usage(
            prompt_tokens=sum(prompt.stats.num_prompt_tokens for prompt in self._prompts),
            cached_tokens=sum(prompt.stats.num_cached_tokens for prompt in self._prompts),
            completion_tokens=self._num_completion_tokens,
            reasoning_tokens=sum(reader.num_reasoning_tokens for reader in self._readers.values()),
        )

    def _chat_chunks(self, delta: CompletionDelta) -> Iterator[Json]:
        """Reasoning, text and calls never share a chunk, since many clients read only one of them from each."""
        is_first = delta.index not in self._readers
        parsed = self.parse(delta)
        bare_choice = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if is_first:
            # The role has a chunk of its own, or OpenAI's client counts the first logprobs of a later choice twice.
            opening = self._chunk([bare_choice | {"delta": {"role": "assistant", "content": ""}}])
            yield opening | self._prompt_fields(self._prompts[0])
        pieces = [self._piece(replace(parsed, parts=list(run))) for _, run in groupby(parsed.parts, key=type)]
        if not (pieces or self._has_more_than_text(delta)):
            return
        *earlier_pieces, last_piece = pieces or [{"content": ""}]
        for piece in earlier_pieces:
            yield self._chunk([bare_choice | {"delta": piece}])
        yield self._chunk([self._chat_choice(parsed) | {"delta": last_piece}])

    def _piece(self, delta: ChatDelta) -> Json:
        """A chunk's `delta`, for parts of one kind."""
        if calls := delta.tool_calls:
            first_index = self._num_sent_calls[delta.index]
            self._num_sent_calls[delta.index] += len(calls)
            return {"tool_calls": [{"index": index} | _call(call) for index, call in enumerate(calls, first_index)]}
        return _reasoning_fields(delta) or {"content": delta.text}

    def _has_more_than_text(self, delta: CompletionDelta) -> bool:
        return bool(delta.finish_reason or delta.logprobs or self._request.return_token_ids)

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = self._header | {"object": kind, "choices": choices}
        stream_options = self._request.stream_options
        if stream_options.include_usage:
            chunk["usage"] = self._usage_json() if stream_options.continuous_usage_stats else None
        return chunk

    def _chat_choice(self, delta: ChatDelta) -> Json:
        return self._choice(delta) | {"logprobs": self.chat_logprobs(delta) if delta.logprobs else None}

    def _text_choice(self, delta: CompletionDelta) -> Json:
        assert isinstance(self._request, CompletionRequest)
        if self._request.only_echoes:
            delta = replace(delta, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None)
        self._num_completion_tokens += len(delta.token_ids)
        prompt = self._prompts[delta.index // self.params.n]
        choice = self._choice(delta) | {"text": delta.text, "logprobs": None}

        runs = []
        if delta.index not in self._text_offsets:
            self._text_offsets[delta.index] = len(prompt.echo)
            choice["text"] = prompt.echo + delta.text
            choice |= self._prompt_fields(prompt)
            if self._request.echoes_logprobs:
                runs.append(Run(prompt.token_ids, prompt.logprobs, end=len(prompt.echo)))
        if delta.logprobs:
            self._text_offsets[delta.index] += sum(map(self._tokens.num_chars, delta.token_ids))
            runs.append(Run(delta.token_ids, delta.logprobs, end=self._text_offsets[delta.index]))
        if runs:
            num_top = self.params.logprobs or 0
            choice["logprobs"] = logprobs.completion_logprobs(runs, num_top=num_top, tokens=self._tokens)
        return choice

    def _choice(self, delta: ChatDelta | CompletionDelta) -> Json:
        choice: Json = {"index": delta.index, "finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _prompt_fields(self, prompt: ServedPrompt) -> Json:
        fields: Json = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if (num_top := self._request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(prompt.token_ids, prompt.logprobs, num_top=num_top)
        return fields

    def _usage_json(self) -> Json:
        usage = self.usage()
        details = {f"{modality}_tokens": self._num_media_tokens[modality] for modality in MODALITIES}
        details["text_tokens"] = usage.prompt_tokens - self._num_media_tokens.total()
        details["cached_tokens"] = usage.cached_tokens
        fields = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": details,
        }
        if self._plan and self._plan.syntax.reasoning:
            fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return fields


def _message(answer: ChatDelta) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None, **_reasoning_fields(answer)}
    if answer.tool_calls:
        message["content"] = answer.text or None
        message["tool_calls"] = list(map(_call, answer.tool_calls))
    return message


def _reasoning_fields(delta: ChatDelta) -> Json:
    """vLLM has had both names, and each client reads one."""
    return dict.fromkeys(["reasoning", "reasoning_content"], delta.reasoning) if delta.reasoning else {}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
