"""The bodies of OpenAI's responses, whole or as the chunks of a stream."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from tpu_mm.api.protocol import ChatCompletionRequest, GenerationRequest
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.input_processor import ProcessedRequest
from tpu_mm.engine.output_collector import RequestStats
from tpu_mm.outputs import CompletionDelta, Logprob, join_deltas
from tpu_mm.sampling_params import SamplingParams

Json = dict[str, Any]

MIN_LOGPROB = -9999.0  # JSON has no infinity


class ServedPrompt(NamedTuple):
    """One of a request's prompts, without its media."""

    token_ids: list[int]
    num_media_tokens: Counter[str]  # by modality
    stats: RequestStats
    echo: str  # the text that its answers start with

    @classmethod
    def of(cls, processed: ProcessedRequest, stats: RequestStats, echo: str) -> Self:
        num_media_tokens: Counter[str] = Counter()
        for placeholder in processed.prompt.placeholders:
            num_media_tokens[placeholder.item.modality] += len(placeholder.item.token_ids)
        return cls(token_ids=processed.prompt.token_ids, num_media_tokens=num_media_tokens, stats=stats, echo=echo)


class ResponseBuilder:
    """Builds one response from its deltas. A delta's index is its choice's: prompt p's answer a is choice p * n + a."""

    def __init__(
        self,
        request: GenerationRequest,
        *,
        request_id: str,
        model: str,
        prompts: Sequence[ServedPrompt],
        params: SamplingParams,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._is_chat = isinstance(request, ChatCompletionRequest)
        self._stream_options = request.stream_options
        self._return_token_ids = request.return_token_ids
        self._prompts = prompts
        self._params = params
        self._token_bytes = token_bytes
        id_prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._header = {"id": f"{id_prefix}-{request_id}", "created": int(time.time()), "model": model}

        self._num_media_tokens = sum((prompt.num_media_tokens for prompt in prompts), Counter[str]())
        self._num_completion_tokens = 0
        self._text_offsets: dict[int, int] = {}  # for each choice that has begun, where its next token's text starts

    def full_response(self, deltas: Iterable[CompletionDelta]) -> Json:
        choices = list(self.whole_choices(deltas))
        return self.envelope() | {"choices": choices}

    def whole_choices(self, deltas: Iterable[CompletionDelta]) -> Iterator[Json]:
        deltas_by_choice: dict[int, list[CompletionDelta]] = {}
        for delta in deltas:
            deltas_by_choice.setdefault(delta.index, []).append(delta)
        for index in sorted(deltas_by_choice):
            choice = self._choice(join_deltas(deltas_by_choice[index]))
            if self._is_chat:
                choice["message"] = {"role": "assistant", "content": choice.pop("text"), "refusal": None}
            yield choice

    def envelope(self) -> Json:
        """A whole response, less its choices. Those must be made first, since they count its tokens."""
        response = self._header | {"object": "chat.completion" if self._is_chat else "text_completion"}
        self._add_chat_prompt_token_ids(response)
        response["usage"] = self._usage()
        return response

    def stream_chunks(self, delta: CompletionDelta) -> Iterator[Json]:
        is_first = delta.index not in self._text_offsets
        choice = self._choice(delta)
        if is_first and self._is_chat:
            # The role has a chunk of its own, or OpenAI's client counts the first logprobs of a later choice twice.
            role = {"role": "assistant", "content": ""}
            opening = self._chunk([{"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}])
            self._add_chat_prompt_token_ids(opening)
            yield opening
        if choice["text"] or delta.finish_reason or delta.logprobs or self._return_token_ids:
            if self._is_chat:
                choice["delta"] = {"content": choice.pop("text")}
            yield self._chunk([choice])

    def usage_chunk(self) -> Json:
        """The last chunk of a stream that has `include_usage`."""
        return self._chunk([]) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = self._header | {"object": kind, "choices": choices}
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return chunk

    def _add_chat_prompt_token_ids(self, response: Json) -> None:
        """A chat has one prompt, so its token ids stand beside the choices and not in them."""
        if self._is_chat and self._return_token_ids:
            response["prompt_token_ids"] = self._prompts[0].token_ids

    def _choice(self, delta: CompletionDelta) -> Json:
        """It also counts the delta's tokens, so each delta passes here once."""
        self._num_completion_tokens += len(delta.token_ids)
        prompt = self._prompts[delta.index // self._params.n]
        is_first = delta.index not in self._text_offsets
        self._text_offsets.setdefault(delta.index, 0)

        logprobs = None
        if delta.logprobs:
            logprobs = self._chat_logprobs(delta) if self._is_chat else self._completion_logprobs(delta)
        choice: Json = {
            "index": delta.index,
            "text": prompt.echo + delta.text if is_first else delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
            if is_first and not self._is_chat:
                choice["prompt_token_ids"] = prompt.token_ids
        return choice

    def _chat_logprobs(self, delta: CompletionDelta) -> Json:
        content = []
        for token_id, logprobs in zip(delta.token_ids, delta.logprobs or ()):
            by_rank = sorted(logprobs, key=lambda candidate: logprobs[candidate].rank)
            likeliest = by_rank[: self._params.logprobs]
            entry = self._chat_logprob(token_id, logprobs[token_id])
            entry["top_logprobs"] = [self._chat_logprob(candidate, logprobs[candidate]) for candidate in likeliest]
            content.append(entry)
        return {"content": content, "refusal": None}

    def _chat_logprob(self, token_id: int, logprob: Logprob) -> Json:
        text = logprob.decoded_token or ""
        is_whole = "\ufffd" not in text  # a token may hold only some of a character's bytes
        data = text.encode() if is_whole else self._token_bytes(token_id)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

    def _completion_logprobs(self, delta: CompletionDelta) -> Json:
        tokens = []
        token_logprobs = []
        top_logprobs = []
        text_offsets = []
        for token_id, logprobs in zip(delta.token_ids, delta.logprobs or ()):
            sampled = logprobs[token_id]
            tokens.append(sampled.decoded_token)
            token_logprobs.append(_finite(sampled))
            # Several tokens may have the same text. In reverse, the first of them is the one that stays.
            top_logprobs.append({logprob.decoded_token: _finite(logprob) for logprob in reversed(logprobs.values())})
            text_offsets.append(self._text_offsets[delta.index])
            self._text_offsets[delta.index] += len(sampled.decoded_token or "")
        return {
            "tokens": tokens,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }

    def _usage(self) -> Json:
        num_prompt_tokens = sum(prompt.stats.num_prompt_tokens for prompt in self._prompts)
        details = {f"{modality}_tokens": self._num_media_tokens[modality] for modality in MODALITIES}
        details["text_tokens"] = num_prompt_tokens - self._num_media_tokens.total()
        details["cached_tokens"] = sum(prompt.stats.num_cached_tokens for prompt in self._prompts)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": num_prompt_tokens + self._num_completion_tokens,
            "prompt_tokens_details": details,
        }


def _finite(logprob: Logprob) -> float:
    return max(MIN_LOGPROB, logprob.logprob)
