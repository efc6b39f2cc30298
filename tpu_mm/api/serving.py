"""Answers OpenAI's requests with one engine."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from tpu_mm.api.errors import ApiError
from tpu_mm.api.protocol import Fields, Form, Job, chat_job, completion_job, read_chat
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.async_llm import AsyncLLM, CompletionDelta, RequestOutputCollector
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.input_processor import InputProcessor, ProcessedRequest, Read, model_defaults, process_inputs
from tpu_mm.errors import OptionError, RequestError
from tpu_mm.outputs import Logprob

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder:
    def __init__(
        self,
        form: Form,
        model: str,
        prompts: Sequence[ProcessedRequest],
        echoes: Sequence[str],
        spell: Callable[[int], bytes],
    ) -> None:
        """`echoes` is the text that each prompt's answers start with. `spell` gives a token's bytes."""
        self._form, self._echoes, self._spell, self._params = form, echoes, spell, prompts[0].params
        self._token_ids = [each.prompt.token_ids for each in prompts]
        self._head = {
            "id": f"{'chatcmpl' if form.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._media: Counter[str] = Counter()
        for placeholder in (placeholder for each in prompts for placeholder in each.prompt.placeholders):
            self._media[placeholder.item.modality] += len(placeholder.item.token_ids)
        self._cached, self._generated = [0] * len(prompts), 0
        self._offsets: dict[int, int] = {}  # of each answer that has begun: where its next token starts
        self.unfinished = len(prompts) * self._params.n

    def count(self, delta: CompletionDelta) -> CompletionDelta:
        self._cached[delta.answer // self._params.n] = delta.cached
        self._generated += len(delta.token_ids)
        self.unfinished -= delta.finish_reason is not None
        return delta

    def chunks(self, delta: CompletionDelta) -> Iterator[Json]:
        first, form = delta.answer not in self._offsets, self._form
        usage = {"usage": self._usage() if form.usage_always else None} if form.usage else {}
        if first and form.chat:  # by itself, or OpenAI's client counts the first logprobs of a later answer twice
            opening = {"index": delta.answer, "delta": {"role": "assistant", "content": ""}}
            yield self._wrap([opening | {"logprobs": None, "finish_reason": None}], True) | usage
        choice = self._choice(delta)
        if choice["text"] or delta.finish_reason or delta.logprobs or form.token_ids:
            if form.chat:
                choice["delta"] = {"content": choice.pop("text")}
            yield self._wrap([choice], False) | usage

    def closing_chunk(self) -> Json:
        return self._wrap([], False) | {"usage": self._usage()}

    def whole(self, deltas: Iterable[CompletionDelta]) -> Json:
        answers: dict[int, list[CompletionDelta]] = {}
        for delta in deltas:
            answers.setdefault(delta.answer, []).append(delta)
        choices = [self._choice(_joined(answers[number])) for number in sorted(answers)]
        for choice in choices if self._form.chat else ():
            choice["message"] = {"role": "assistant", "content": choice.pop("text"), "refusal": None}
        return self._wrap(choices, True) | {"usage": self._usage()}

    def _wrap(self, choices: list[Json], first: bool) -> Json:
        form = self._form
        kind = "text_completion" if not form.chat else "chat.completion.chunk" if form.stream else "chat.completion"
        prompt = {"prompt_token_ids": self._token_ids[0]} if form.token_ids and form.chat and first else {}
        return self._head | {"object": kind, "choices": choices} | prompt

    def _choice(self, delta: CompletionDelta) -> Json:
        prompt, first = delta.answer // self._params.n, delta.answer not in self._offsets
        self._offsets.setdefault(delta.answer, 0)
        logprobs = self._chat_logprobs if self._form.chat else self._text_logprobs
        choice = {
            "index": delta.answer,
            "text": self._echoes[prompt] * first + delta.text,
            "logprobs": logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._form.token_ids:
            choice["token_ids"] = delta.token_ids
            choice |= {"prompt_token_ids": self._token_ids[prompt]} if first and not self._form.chat else {}
        return choice

    def _chat_logprobs(self, delta: CompletionDelta) -> Json:
        def entry(token: int, found: Logprob) -> Json:
            text = found.decoded_token or ""
            spelled = self._spell(token) if "\ufffd" in text else text.encode()
            return {"token": text, "logprob": _finite(found), "bytes": list(spelled)}

        content = []
        for token, top in zip(delta.token_ids, delta.logprobs or ()):
            likeliest = sorted(top.items(), key=lambda each: each[1].rank)[: self._params.logprobs]
            content.append(entry(token, top[token]) | {"top_logprobs": [entry(*each) for each in likeliest]})
        return {"content": content, "refusal": None}

    def _text_logprobs(self, delta: CompletionDelta) -> Json:
        tops = delta.logprobs or []
        chosen, offsets = [top[token] for token, top in zip(delta.token_ids, tops)], []
        for each in chosen:
            offsets.append(self._offsets[delta.answer])
            self._offsets[delta.answer] += len(each.decoded_token or "")
        return {
            "tokens": [each.decoded_token for each in chosen],
            "token_logprobs": list(map(_finite, chosen)),
            # Several tokens may read alike, and the first of them stands.
            "top_logprobs": [{each.decoded_token: _finite(each) for each in reversed(top.values())} for top in tops],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt = sum(map(len, self._token_ids))
        details = {f"{modality}_tokens": self._media[modality] for modality in MODALITIES}
        details |= {"text_tokens": prompt - self._media.total(), "cached_tokens": sum(self._cached)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": details,
        }


def _joined(deltas: list[CompletionDelta]) -> CompletionDelta:
    return deltas[-1]._replace(
        text="".join(each.text for each in deltas),
        token_ids=[token for each in deltas for token in each.token_ids],
        logprobs=[top for each in deltas for top in each.logprobs or ()],
    )


def _finite(found: Logprob) -> float:
    return max(LEAST_LOGPROB, found.logprob)


TOO_COMPLEX = "structured output failed in the middle of the answer: the schema or regex is too complex; simplify it"


class RequestContext(NamedTuple):
    """One request, for as long as it is open."""

    body: Any
    size: int  # in bytes, as it came
    arrived: float
    hold: Callable[[int], None]  # told of the bytes fetched for it. It may refuse them
    cleanup: ExitStack  # closed when the caller has its reply, or has gone
    cache_salt: str = ""  # of its client


Watcher = Callable[
    [RequestContext, ProcessedRequest], Callable[[CompletionDelta], None]
]  # hears of a prompt, and then of its deltas


class Completion(NamedTuple):
    form: Form
    reply: ResponseBuilder
    deltas: AsyncIterator[CompletionDelta]  # raises an ApiError if an answer ends in an error


class OpenAIServing:
    def __init__(self, loop: AsyncLLM, watch: Watcher, read: Read) -> None:
        self.loop, self._watch, self._engine_config = loop, watch, loop.engine.engine_config
        config = self._engine_config.config
        self.names, self._created = config.served_model_name or (config.model,), int(time.time())
        self.capacity = self._engine_config.limits.max_num_seqs + config.max_queued_requests
        self.intake, self._defaults = (
            InputProcessor(self._engine_config, self.capacity, read),
            model_defaults(self._engine_config),
        )
        self._spell: Callable[[int], bytes] = lambda token: self._engine_config.checkpoint.tokenizer.decode(
            [token]
        ).encode()
        with suppress(RequestError):  # a request for structured output is told why
            tokens = self._engine_config.grammars.tokens()
            self._spell = lambda token: tokens.decode_bytes([token])

    @staticmethod
    def checked(engine_config: EngineConfig) -> EngineConfig:
        """Before anything is compiled."""
        if engine_config.model.num_labels:
            raise OptionError(
                f"{engine_config.config.model} is a classifier, which the API has no route for; use LLM.classify"
            )
        return engine_config

    def models(self) -> list[Json]:
        common = {
            "object": "model",
            "created": self._created,
            "owned_by": "tpu-mm",
            "root": self._engine_config.config.model,
        }
        return [
            {"id": name, **common, "max_model_len": self._engine_config.shapes.max_model_len} for name in self.names
        ]

    def model(self, name: str | None) -> str:
        if name and name not in self.names:
            served = ", ".join(self.names)
            raise ApiError(404, f"the model {name[:100]} is not served here; {served} is", "model_not_found", "model")
        return name or self.names[0]

    async def complete(self, call: RequestContext, chat: bool) -> Completion:
        """Any fault that the request shows is raised here, before a stream begins."""
        body = Fields(call.body)
        model = self.model(body.take("model", str))
        job = await self.intake.run(partial(chat_job if chat else completion_job, body, self._defaults))
        heavy = await self.intake.fetch(job.prompts[0], call.size, call.hold)
        prompts, echoes = await self.intake.run(partial(self._admit, job, call.cache_salt), heavy)
        reply, arrivals = (
            ResponseBuilder(job.form, model, prompts, echoes, self._spell),
            asyncio.Queue[CompletionDelta](),
        )

        def listen(watch: Callable[[CompletionDelta], None], delta: CompletionDelta) -> None:
            watch(delta)
            arrivals.put_nowait(delta)

        async def deltas() -> AsyncIterator[CompletionDelta]:
            while reply.unfinished:
                delta = await arrivals.get()
                self.loop.engine.right_of_way.give()
                if delta.finish_reason == "error":
                    raise ApiError(400, TOO_COMPLEX, "structured_output_failed")
                yield reply.count(delta)

        for number, admitted in enumerate(prompts):
            order = RequestOutputCollector(
                admitted, number * job.params.n, partial(listen, self._watch(call, admitted))
            )
            call.cleanup.callback(self.loop.cancel, order)
            self.loop.submit(order)
        return Completion(job.form, reply, deltas())

    async def tokenize(self, call: RequestContext) -> Json:
        body, tokenizer = Fields(call.body), self._engine_config.checkpoint.tokenizer
        self.model(body.take("model", str))
        if call.body.get("messages") is not None:
            prompt = read_chat(body)
            encode = partial(self._engine_config.preprocessor.tokenize, prompt, cache_salt=call.cache_salt)
        else:
            prompt, special = body.need("prompt", str), body.take("add_special_tokens", bool, True)
            encode = partial(self._engine_config.preprocessor.tokenize, prompt, special)
        spelled = body.take("return_token_strs", bool)
        body.finish()
        tokens = await self.intake.run(encode, await self.intake.fetch(prompt, call.size, call.hold))
        strings = await self.intake.run(partial(tokenizer.convert_ids_to_tokens, tokens)) if spelled else None
        longest = self._engine_config.shapes.max_model_len
        return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": strings}

    async def detokenize(self, call: RequestContext) -> Json:
        body, tokenizer = Fields(call.body), self._engine_config.checkpoint.tokenizer
        self.model(body.take("model", str))
        tokens = body.need("tokens", list)
        body.finish()

        def decode() -> str:
            vocab = max(len(tokenizer), self._engine_config.model.decoder.vocab_size)
            if not all(type(token) is int and 0 <= token < vocab for token in tokens):
                raise body.fault("tokens", f"must have whole numbers from 0 to {vocab - 1}")
            return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

        return {"prompt": await self.intake.run(decode, await self.intake.fetch(tokens, call.size, call.hold))}

    def _admit(self, job: Job, cache_salt: str) -> tuple[list[ProcessedRequest], list[str]]:
        prompts = []
        for number, given in enumerate(job.prompts, 1):
            try:
                prompts.append(process_inputs(self._engine_config, given, job.params, cache_salt))
            except RequestError as error:
                if len(job.prompts) == 1:
                    raise
                raise RequestError(f"prompt {number} of {len(job.prompts)}: {error}") from error
        decode = self._engine_config.checkpoint.tokenizer.decode
        return prompts, [(x.prompt.text or decode(x.prompt.token_ids)) if job.form.echo else "" for x in prompts]
