"""Answers OpenAI's requests with one engine. It knows nothing of HTTP: the server and the batch job both call it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tpu_mm.api.errors import ApiError, failed_answer
from tpu_mm.api.fields import field_error
from tpu_mm.api.protocol import (
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    OpenAIRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)
from tpu_mm.api.responses import Json, ResponseBuilder, ServedPrompt
from tpu_mm.engine.async_llm import AsyncLLM, RequestStats
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.input_processor import UrlReader, model_defaults, naming_prompt, text_cost
from tpu_mm.errors import OptionError, RequestError
from tpu_mm.outputs import CompletionDelta
from tpu_mm.sampling_params import SamplingParams

AnyRequest = TypeVar("AnyRequest", bound=OpenAIRequest)


class Completion(NamedTuple):
    """A request that has passed every check. It starts to run when its first delta is asked for."""

    prompts: list[ServedPrompt]
    builder: ResponseBuilder
    deltas: AsyncGenerator[CompletionDelta, None]  # raises an ApiError if an answer fails. Closing it aborts the rest


class OpenAIServing:
    def __init__(self, async_llm: AsyncLLM) -> None:
        self.async_llm = async_llm
        self.input_processor = async_llm.engine.input_processor
        self._engine_config = async_llm.engine.engine_config
        self._model_names = served_model_names(self._engine_config)
        self._created = int(time.time())
        self._sampling_defaults = model_defaults(self._engine_config)
        self._token_bytes = _token_bytes_reader(self._engine_config)

    @staticmethod
    def checked(engine_config: EngineConfig) -> EngineConfig:
        """Refuses a model that the API cannot serve. Call it before anything is compiled."""
        if engine_config.model.num_labels:
            raise OptionError(
                f"{engine_config.config.model} is a classifier, which the API has no route for; use LLM.classify"
            )
        return engine_config

    def list_models(self) -> list[Json]:
        return [self.describe_model(name) for name in self._model_names]

    def describe_model(self, name: str) -> Json:
        return {
            "id": self._model_name(name),
            "object": "model",
            "created": self._created,
            "owned_by": "tpu-mm",
            "root": self._engine_config.config.model,
            "max_model_len": self._engine_config.shapes.max_model_len,
        }

    async def parse_request(self, request_type: type[AnyRequest], body: Any) -> AnyRequest:
        """Validates a body off the event loop. A request for another model is told so first, whatever else it has."""
        if isinstance(body, dict) and isinstance(body.get("model"), str):
            self._model_name(body["model"])
        return await self.input_processor.run(partial(request_type.parse, body))

    async def create_completion(
        self,
        request: GenerationRequest,
        *,
        body_size: int,
        read: UrlReader,
        on_download: Callable[[int], None] | None = None,
        cache_salt: str = "",
        arrival_time: float | None = None,
    ) -> Completion:
        """Fetches the request's media and preprocesses its prompts. Any fault is raised here, before a stream begins.

        `body_size`, `read` and `on_download` are those of `InputProcessor.fetch_media`.
        """
        arrival_time = arrival_time or time.monotonic()
        model = self._model_name(request.model)
        raw_prompts, params = await self.input_processor.run(partial(self._read_request, request))
        heavy = await self.input_processor.fetch_media(
            raw_prompts[0],  # only a chat has media, and it is the request's one prompt
            body_size=body_size,
            read=read,
            on_download=on_download,
        )
        echo = isinstance(request, CompletionRequest) and request.echo
        process = partial(
            self._process_prompts, raw_prompts, params, echo=echo, cache_salt=cache_salt, arrival_time=arrival_time
        )
        prompts = await self.input_processor.run(process, heavy)
        builder = ResponseBuilder(request, model=model, prompts=prompts, token_bytes=self._token_bytes)
        return Completion(prompts, builder, self._generate(prompts))

    async def tokenize(
        self,
        request: TokenizeChatRequest | TokenizeCompletionRequest,
        *,
        body_size: int,
        read: UrlReader,
        on_download: Callable[[int], None] | None = None,
        cache_salt: str = "",
    ) -> Json:
        preprocessor = self._engine_config.preprocessor
        prompt: Any
        if isinstance(request, TokenizeChatRequest):
            prompt = await self.input_processor.run(request.to_chat)
            encode = partial(preprocessor.tokenize, prompt, cache_salt=cache_salt)
        else:
            prompt = request.prompt
            encode = partial(preprocessor.tokenize, prompt, request.add_special_tokens)
        heavy = await self.input_processor.fetch_media(prompt, body_size=body_size, read=read, on_download=on_download)
        token_ids = await self.input_processor.run(encode, heavy)

        token_strs = None
        if request.return_token_strs:
            tokenizer = self._engine_config.checkpoint.tokenizer
            token_strs = await self.input_processor.run(partial(tokenizer.convert_ids_to_tokens, token_ids))
        return {
            "count": len(token_ids),
            "max_model_len": self._engine_config.shapes.max_model_len,
            "tokens": token_ids,
            "token_strs": token_strs,
        }

    async def detokenize(self, request: DetokenizeRequest, body_size: int) -> Json:
        tokenizer = self._engine_config.checkpoint.tokenizer

        def decode() -> str:
            vocab_size = max(len(tokenizer), self._engine_config.model.decoder.vocab_size)
            if not all(type(token_id) is int and 0 <= token_id < vocab_size for token_id in request.tokens):
                raise field_error("tokens", f"must have whole numbers from 0 to {vocab_size - 1}")
            return tokenizer.decode(request.tokens, clean_up_tokenization_spaces=False)

        heavy = text_cost(body_size) > 1
        return {"prompt": await self.input_processor.run(decode, heavy)}

    def _model_name(self, requested: str | None) -> str:
        if requested and requested not in self._model_names:
            message = f"the model {requested[:100]} is not served here; {', '.join(self._model_names)} is"
            raise ApiError(404, message, code="model_not_found", param="model")
        return requested or self._model_names[0]

    def _read_request(self, request: GenerationRequest) -> tuple[list[Any], SamplingParams]:
        return request.to_prompts(), request.to_sampling_params(self._sampling_defaults)

    def _process_prompts(
        self, raw_prompts: list[Any], params: SamplingParams, *, echo: bool, cache_salt: str, arrival_time: float
    ) -> list[ServedPrompt]:
        prompts = []
        for index, raw_prompt in enumerate(raw_prompts):
            with naming_prompt(index, len(raw_prompts)):
                processed = self.input_processor.process_inputs(raw_prompt, params, cache_salt)
            token_ids = processed.prompt.token_ids
            echo_text = ""
            if echo:
                echo_text = processed.prompt.text or self._engine_config.checkpoint.tokenizer.decode(token_ids)
            stats = RequestStats(num_prompt_tokens=len(token_ids), arrival_time=arrival_time)
            prompts.append(ServedPrompt(processed, stats, echo_text))
        return prompts

    async def _generate(self, prompts: list[ServedPrompt]) -> AsyncGenerator[CompletionDelta, None]:
        if len(prompts) == 1:
            deltas = self.async_llm.generate(prompts[0].processed, prompts[0].stats)
        else:
            deltas = self._generate_together(prompts)
        async with aclosing(deltas):
            async for delta in deltas:
                if delta.error:
                    raise failed_answer(delta.error)
                yield delta

    async def _generate_together(self, prompts: list[ServedPrompt]) -> AsyncGenerator[CompletionDelta, None]:
        """Runs the prompts side by side, and numbers their answers as the response's choices."""
        n = prompts[0].processed.params.n
        merged: asyncio.Queue[CompletionDelta] = asyncio.Queue()

        async def forward(prompt: ServedPrompt, first_index: int) -> None:
            async for delta in self.async_llm.generate(prompt.processed, prompt.stats):
                merged.put_nowait(replace(delta, index=first_index + delta.index))

        tasks = [asyncio.create_task(forward(prompt, index * n)) for index, prompt in enumerate(prompts)]
        num_unfinished = len(prompts) * n
        try:
            while num_unfinished:
                delta = await merged.get()
                if delta.finish_reason:
                    num_unfinished -= 1
                yield delta
        finally:
            for task in tasks:
                task.cancel()


def served_model_names(engine_config: EngineConfig) -> tuple[str, ...]:
    """The first is the one that responses and metrics carry by default."""
    return engine_config.config.served_model_name or (engine_config.config.model,)


def _token_bytes_reader(engine_config: EngineConfig) -> Callable[[int], bytes]:
    """Only llguidance's tokenizer knows the bytes of a token that holds part of a character."""
    with suppress(RequestError):  # it cannot read this model's tokenizer. A request for structured output is told why
        grammar_tokenizer = engine_config.grammars.tokenizer()
        return lambda token_id: grammar_tokenizer.decode_bytes([token_id])
    return lambda token_id: engine_config.checkpoint.tokenizer.decode([token_id]).encode()
