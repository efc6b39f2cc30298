"""Answers the API's requests with one engine."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import Fields
from tpu_mm.api.intake import Intake, Read
from tpu_mm.api.jobs import Form, Job, chat_job, completion_job, read_chat
from tpu_mm.api.replies import Json, Reply
from tpu_mm.engine.admission import Admitted, admit, model_defaults
from tpu_mm.engine.loop import Delta, Order, StepLoop
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import OptionError, RequestError

TOO_COMPLEX = "structured output failed in the middle of the answer: the schema or regex is too complex; simplify it"


class Call(NamedTuple):
    """One request, for as long as it is open."""

    body: Any
    size: int  # in bytes, as it came
    arrived: float
    hold: Callable[[int], None]  # told of the bytes fetched for it. It may refuse them
    cleanup: ExitStack  # closed when the caller has its reply, or has gone
    cache_salt: str = ""  # of its client


Watcher = Callable[[Call, Admitted], Callable[[Delta], None]]  # hears of a prompt, and then of its deltas


class Completion(NamedTuple):
    form: Form
    reply: Reply
    deltas: AsyncIterator[Delta]  # raises an ApiError if an answer ends in an error


class Service:
    def __init__(self, loop: StepLoop, watch: Watcher, read: Read) -> None:
        self.loop, self._watch, self._setup = loop, watch, loop.engine.setup
        config = self._setup.config
        self.names, self._created = config.served_model_name or (config.model,), int(time.time())
        self.capacity = self._setup.limits.slots + config.max_queued_requests
        self.intake, self._defaults = Intake(self._setup, self.capacity, read), model_defaults(self._setup)
        self._spell: Callable[[int], bytes] = lambda token: self._setup.checkpoint.tokenizer.decode([token]).encode()
        with suppress(RequestError):  # a request for structured output is told why
            tokens = self._setup.grammars.tokens()
            self._spell = lambda token: tokens.decode_bytes([token])

    @staticmethod
    def checked(setup: Setup) -> Setup:
        """Before anything is compiled."""
        if setup.model.labels:
            raise OptionError(f"{setup.config.model} is a classifier, which the API has no route for; use LLM.classify")
        return setup

    def models(self) -> list[Json]:
        common = {"object": "model", "created": self._created, "owned_by": "tpu-mm", "root": self._setup.config.model}
        return [{"id": name, **common, "max_model_len": self._setup.shapes.max_length} for name in self.names]

    def model(self, name: str | None) -> str:
        if name and name not in self.names:
            served = ", ".join(self.names)
            raise ApiError(404, f"the model {name[:100]} is not served here; {served} is", "model_not_found", "model")
        return name or self.names[0]

    async def complete(self, call: Call, chat: bool) -> Completion:
        """Any fault that the request shows is raised here, before a stream begins."""
        body = Fields(call.body)
        model = self.model(body.take("model", str))
        job = await self.intake.run(partial(chat_job if chat else completion_job, body, self._defaults))
        heavy = await self.intake.fetch(job.prompts[0], call.size, call.hold)
        prompts, echoes = await self.intake.run(partial(self._admit, job, call.cache_salt), heavy)
        reply, arrivals = Reply(job.form, model, prompts, echoes, self._spell), asyncio.Queue[Delta]()

        def listen(watch: Callable[[Delta], None], delta: Delta) -> None:
            watch(delta)
            arrivals.put_nowait(delta)

        async def deltas() -> AsyncIterator[Delta]:
            while reply.unfinished:
                delta = await arrivals.get()
                self.loop.engine.way.give()
                if delta.finish_reason == "error":
                    raise ApiError(400, TOO_COMPLEX, "structured_output_failed")
                yield reply.count(delta)

        for number, admitted in enumerate(prompts):
            order = Order(admitted, number * job.params.n, partial(listen, self._watch(call, admitted)))
            call.cleanup.callback(self.loop.cancel, order)
            self.loop.submit(order)
        return Completion(job.form, reply, deltas())

    async def tokenize(self, call: Call) -> Json:
        body, tokenizer = Fields(call.body), self._setup.checkpoint.tokenizer
        self.model(body.take("model", str))
        if call.body.get("messages") is not None:
            prompt = read_chat(body)
            encode = partial(self._setup.prompts.tokenize, prompt, cache_salt=call.cache_salt)
        else:
            prompt, special = body.need("prompt", str), body.take("add_special_tokens", bool, True)
            encode = partial(self._setup.prompts.tokenize, prompt, special)
        spelled = body.take("return_token_strs", bool)
        body.finish()
        tokens = await self.intake.run(encode, await self.intake.fetch(prompt, call.size, call.hold))
        strings = await self.intake.run(partial(tokenizer.convert_ids_to_tokens, tokens)) if spelled else None
        longest = self._setup.shapes.max_length
        return {"count": len(tokens), "max_model_len": longest, "tokens": tokens, "token_strs": strings}

    async def detokenize(self, call: Call) -> Json:
        body, tokenizer = Fields(call.body), self._setup.checkpoint.tokenizer
        self.model(body.take("model", str))
        tokens = body.need("tokens", list)
        body.finish()

        def decode() -> str:
            vocab = max(len(tokenizer), self._setup.model.decoder.vocab)
            if not all(type(token) is int and 0 <= token < vocab for token in tokens):
                raise body.fault("tokens", f"must have whole numbers from 0 to {vocab - 1}")
            return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

        return {"prompt": await self.intake.run(decode, await self.intake.fetch(tokens, call.size, call.hold))}

    def _admit(self, job: Job, cache_salt: str) -> tuple[list[Admitted], list[str]]:
        prompts = []
        for number, given in enumerate(job.prompts, 1):
            try:
                prompts.append(admit(self._setup, given, job.params, cache_salt))
            except RequestError as error:
                if len(job.prompts) == 1:
                    raise
                raise RequestError(f"prompt {number} of {len(job.prompts)}: {error}") from error
        decode = self._setup.checkpoint.tokenizer.decode
        return prompts, [(x.prompt.text or decode(x.prompt.token_ids)) if job.form.echo else "" for x in prompts]
