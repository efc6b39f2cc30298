"""Validates and preprocesses every request, so that the engine's core never sees a bad one."""

import asyncio
import io
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from tpu_mm.engine.bans import Bans
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.structured_output import Grammar
from tpu_mm.errors import RequestError, UserError
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.containers import opened
from tpu_mm.inputs.image_files import open_file
from tpu_mm.inputs.multimodal import check_processor_options
from tpu_mm.request import Prompt
from tpu_mm.sampling_params import PoolingParams, SamplingParams

T = TypeVar("T")
UrlReader = Callable[[str, str], bytes]  # gives the bytes at a URL. The second argument is the item's name, for errors

# Limits on a request whose media is fetched.
MAX_ITEMS = 256  # of a modality that --limit-mm-per-prompt does not name
MAX_MEDIA_BYTES = 2**30
MAX_TEXT_BYTES = 2**23
MAX_FETCHES_AT_ONCE = 4

# A request is heavy if it has more than one of these amounts, or a mix of them, or any video.
# It then takes a good part of a second to preprocess, and has its own threads, so that light ones can pass it.
LIGHT_PIXELS = 2**24
LIGHT_AUDIO_SECONDS = 120
LIGHT_TEXT_BYTES = 2**16
LIGHT_ITEMS = 32


class ProcessedRequest(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    grammar: Grammar | None = None


class ProcessedPoolingRequest(NamedTuple):
    prompt: Prompt  # up to the token that is scored
    params: PoolingParams
    token_ids: list[int]  # the whole prompt's


class MediaSource(NamedTuple):
    modality: str
    name: str  # such as "image 2"
    url: str


class Download(NamedTuple):
    data: bytes
    cost: float  # of preprocessing it, where 1 is the most that is light


class InputProcessor:
    """`process_inputs` blocks. A caller on an event loop first calls `fetch_media`, and then runs it through `run`."""

    def __init__(self, engine_config: EngineConfig) -> None:
        self._engine_config = engine_config
        self.max_open_requests = engine_config.limits.max_num_seqs + engine_config.config.max_queued_requests

    def process_inputs(self, prompt: Any, params: SamplingParams, cache_salt: str = "") -> ProcessedRequest:
        """`prompt` is a string, one of vLLM's prompt dicts, or a `Chat`."""
        engine_config = self._engine_config
        if engine_config.model.num_labels:
            raise RequestError(f"{engine_config.config.model} is a classifier, and writes no text; use LLM.classify")
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
        params = params.clone()
        self._check_token_ids(params)
        self._apply_generation_config(params)
        grammar = engine_config.grammars.start(params.structured_outputs) if params.structured_outputs else None

        prepared = engine_config.preprocessor.prepare(prompt, cache_salt)
        prepared = engine_config.model.decoder.with_rope_length(prepared)
        max_tokens = self._max_tokens(params, len(prepared.token_ids))
        engine_config.limits.check(prepared, max_tokens)

        generation_config = engine_config.checkpoint.generation_config
        if Bans.are_in(generation_config, len(prepared.token_ids)):
            eos_token_ids = engine_config.checkpoint.eos_token_ids
            vocab_size = engine_config.model.decoder.vocab_size
            grammar = Bans(
                settings=generation_config,
                params=params,
                prompt_token_ids=prepared.token_ids,
                max_tokens=max_tokens,
                eos_token_ids=eos_token_ids,
                vocab_size=vocab_size,
                grammar=grammar,
            )
            prepared = replace(prepared, has_bans=True)
        return ProcessedRequest(prompt=prepared, params=params, max_tokens=max_tokens, grammar=grammar)

    def process_pooling_inputs(self, prompt: Any, params: PoolingParams) -> ProcessedPoolingRequest:
        engine_config = self._engine_config
        if not engine_config.model.num_labels:
            raise RequestError(
                f"{engine_config.config.model} is not a classifier: its architecture is no ForSequenceClassification"
            )
        if not isinstance(params, PoolingParams):
            raise RequestError(f"pooling_params must be a PoolingParams, not {type(params).__name__}")
        whole = engine_config.preprocessor.prepare(prompt)
        whole = engine_config.model.decoder.with_rope_length(whole)

        # As in training, the last token that is not padding is scored.
        pad_token_id = getattr(engine_config.checkpoint.config, "pad_token_id", None)
        end = len(whole.token_ids)
        while end > 1 and whole.token_ids[end - 1] == pad_token_id:
            end -= 1
        scored = Prompt(whole.token_ids[:end], whole.positions[:, :end], rope_length=whole.rope_length)
        engine_config.limits.check(scored, 1)
        return ProcessedPoolingRequest(prompt=scored, params=params, token_ids=whole.token_ids)

    async def run(self, work: Callable[[], T], heavy: bool = False) -> T:
        """Runs a request's blocking work on a thread."""
        threads = self._heavy_threads if heavy else self._light_threads
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except UserError:
            raise
        except (ValueError, OverflowError, RecursionError) as error:  # a library has refused a value of the client's
            raise RequestError(f"the request cannot be read: {str(error)[:200]}") from error

    async def fetch_media(
        self, prompt: Any, *, body_size: int, read: UrlReader, on_download: Callable[[int], None] | None = None
    ) -> bool:
        """Reads a chat's URLs into its `downloads`, and returns whether the request is heavy.

        `body_size` is the whole request's, in bytes. `on_download` is told each download's size, and may raise.
        """
        sources = await self.run(partial(self._list_sources, prompt)) if isinstance(prompt, Chat) else []
        url_bytes = sum(len(source.url) for source in sources) * 9 // 8  # JSON's escapes add up to an eighth
        cost_of_text = text_cost(max(body_size - url_bytes, 0))

        first_uses: dict[str, MediaSource] = {}
        for source in sources:
            first_uses.setdefault(source.url, source)
        distinct = list(first_uses.values())

        event_loop = asyncio.get_running_loop()
        costs: dict[str, float] = {}
        media_bytes = 0
        for start in range(0, len(distinct), MAX_FETCHES_AT_ONCE):
            batch = distinct[start : start + MAX_FETCHES_AT_ONCE]
            futures = [event_loop.run_in_executor(self._fetch_threads, self._fetch, source, read) for source in batch]
            for source, download in zip(batch, await asyncio.gather(*futures)):
                prompt.downloads[source.url] = download.data
                costs[source.url] = download.cost
                media_bytes += len(download.data)
                if media_bytes > MAX_MEDIA_BYTES:
                    raise RequestError(f"the request has over {MAX_MEDIA_BYTES >> 30} GiB of media")
                if on_download:
                    on_download(len(download.data))
        return cost_of_text + sum(costs[source.url] for source in sources) > 1

    def _check_token_ids(self, params: SamplingParams) -> None:
        vocab_size = self._engine_config.model.decoder.vocab_size
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            largest = max(getattr(params, name) or [0])
            if largest >= vocab_size:
                raise RequestError(f"{name} has the token id {largest}, outside the vocabulary of {vocab_size}")
        stop_token_ids = self._engine_config.checkpoint.eos_token_ids.union(params.stop_token_ids or ())
        if params.min_tokens and params.allowed_token_ids and stop_token_ids.issuperset(params.allowed_token_ids):
            raise RequestError("min_tokens cannot be met: every one of allowed_token_ids stops the answer")

    def _apply_generation_config(self, params: SamplingParams) -> None:
        """Adds to `params` those of the checkpoint's settings that hold beside whatever the request sets."""
        settings = self._engine_config.checkpoint.generation_config
        if settings.lacking_filters and params.temperature:
            raise RequestError(
                f"{settings.source} sets {settings.lacking_filters[0]}, which is not supported; set temperature to 0"
            )
        allowed_token_ids = params.allowed_token_ids
        if allowed_token_ids and all(settings.biases.get(token_id) == -math.inf for token_id in allowed_token_ids):
            raise RequestError(f"{settings.source} suppresses every one of allowed_token_ids")

        if settings.biases:
            vocab_size = self._engine_config.model.decoder.vocab_size
            logit_bias = dict(params.logit_bias or {})
            for token_id, bias in settings.biases.items():
                if token_id < vocab_size:
                    logit_bias[token_id] = bias if math.isinf(bias) else bias + logit_bias.get(token_id, 0.0)
            params.logit_bias = logit_bias

        if settings.stop_strings and not (params.ignore_eos or params.structured_outputs):
            if not params.detokenize:
                raise RequestError(f"{settings.source} sets stop_strings, which need detokenize=True")
            params.stop = [*(params.stop or ()), *settings.stop_strings]

    def _max_tokens(self, params: SamplingParams, num_prompt_tokens: int) -> int:
        """The request's limit, or else what the checkpoint's max_length leaves. The context bounds both."""
        budget = self._engine_config.shapes.max_model_len - num_prompt_tokens
        if params.min_tokens > budget:
            raise RequestError(
                f"min_tokens is {params.min_tokens}, but --max-model-len leaves room for {budget} tokens"
            )
        if params.max_tokens:
            return min(params.max_tokens, budget)
        published_budget = self._engine_config.checkpoint.generation_config.max_length - num_prompt_tokens
        if published_budget > 0:
            return min(max(published_budget, params.min_tokens), budget)
        return budget

    def _list_sources(self, chat: Chat) -> list[MediaSource]:
        """All that can be refused without fetching is refused here."""
        engine_config = self._engine_config
        urls_by_modality = engine_config.preprocessor.chats.sources(chat)
        sources = []
        for modality, urls in urls_by_modality.items():
            engine_config.mm_processor.check_count(modality, len(urls))
            if len(urls) > MAX_ITEMS and modality not in (engine_config.config.limit_mm_per_prompt or {}):
                raise RequestError(f"the prompt has {len(urls)} {modality}s; --limit-mm-per-prompt allows {MAX_ITEMS}")
            for number, url in enumerate(urls, 1):
                name = f"{modality} {number}"
                if not isinstance(url, str):
                    raise RequestError(f"{name} must be a URL or base64; embeddings and arrays are not taken")
                sources.append(MediaSource(modality, name, url))
        check_processor_options(engine_config.mm_processor, chat.mm_processor_kwargs, urls_by_modality)
        return sources

    def _fetch(self, source: MediaSource, read: UrlReader) -> Download:
        data = read(source.url, source.name)
        cost = 1 / LIGHT_ITEMS
        with suppress(OSError, ValueError):  # the decoder will name the fault
            cost += self._cost_by_header(source.modality, data)
        return Download(data, cost)

    def _cost_by_header(self, modality: str, data: bytes) -> float:
        if modality == "image":
            image = open_file(io.BytesIO(data), MediaLimits.of(self._engine_config.config))
            return image.width * image.height / LIGHT_PIXELS
        if modality == "audio":
            with opened(data, modality) as container:
                microseconds = container.duration or 1000 * len(data)  # with no duration, as if at 8 kbit/s
            return microseconds / 1e6 / LIGHT_AUDIO_SECONDS
        return 1.0

    @cached_property
    def _fetch_threads(self) -> ThreadPoolExecutor:
        """Enough that every open request can wait for its URLs at once."""
        return ThreadPoolExecutor(self.max_open_requests * MAX_FETCHES_AT_ONCE, "tpu-mm fetch")

    @cached_property
    def _light_threads(self) -> ThreadPoolExecutor:
        num_cores = len(os.sched_getaffinity(0))
        return ThreadPoolExecutor(min(max(num_cores // 2, 2), 16), "tpu-mm input")

    @cached_property
    def _heavy_threads(self) -> ThreadPoolExecutor:
        """Few, since each may take GiBs."""
        num_cores = len(os.sched_getaffinity(0))
        return ThreadPoolExecutor(min(max(num_cores // 8, 1), 4), "tpu-mm large input")


def process_inputs(engine_config: EngineConfig, prompt: Any, params: SamplingParams) -> ProcessedRequest:
    """For a command that checks its prompt before it starts an engine."""
    return InputProcessor(engine_config).process_inputs(prompt, params)


def model_defaults(engine_config: EngineConfig) -> dict[str, Any]:
    """The checkpoint's values for options that a request leaves out. `InputProcessor` applies its other settings."""
    return dict(engine_config.checkpoint.generation_config.defaults)


def text_cost(num_bytes: int) -> float:
    """The cost of preprocessing a request's text, where 1 is the most that is light. Too much text is refused."""
    if num_bytes > MAX_TEXT_BYTES:
        raise RequestError(f"the request has over {MAX_TEXT_BYTES >> 20} MiB of text")
    return num_bytes / LIGHT_TEXT_BYTES


@contextmanager
def naming_prompt(index: int, num_prompts: int) -> Iterator[None]:
    """Where a call has several prompts, an error says which one is at fault."""
    try:
        yield
    except RequestError as error:
        if num_prompts == 1:
            raise
        raise error.within(f"prompt {index + 1} of {num_prompts}") from error


def processed_media_bytes(prompt: Prompt) -> int:
    """The memory that a prompt's media takes until its answers end."""
    return sum(placeholder.item.nbytes for placeholder in prompt.placeholders)
