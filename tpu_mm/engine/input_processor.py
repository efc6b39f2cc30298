"""Validates and preprocesses a request, so that the step loop never sees a bad one."""

import asyncio
import io
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tpu_mm.engine.bans import Bans
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.structured_output import Grammar
from tpu_mm.errors import RequestError, UserError
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.containers import opened
from tpu_mm.inputs.image_files import POSTSCRIPT, open_file
from tpu_mm.inputs.multimodal import check_processor_options
from tpu_mm.loader.generation_config import GenerationConfig
from tpu_mm.request import Prompt
from tpu_mm.sampling_params import PoolingParams, SamplingParams


class ProcessedRequest(NamedTuple):
    prompt: Prompt
    params: SamplingParams
    max_tokens: int
    grammar: Grammar | None = None


class ProcessedPoolingRequest(NamedTuple):
    prompt: Prompt  # up to the token that is scored
    params: PoolingParams
    token_ids: list[int]  # all of them


def model_defaults(engine_config: EngineConfig) -> dict[str, Any]:
    """The checkpoint's values for the options that a request leaves out. `admit` applies its other settings."""
    return dict(engine_config.checkpoint.generation_config.defaults)


def process_pooling_inputs(engine_config: EngineConfig, given: Any, params: PoolingParams) -> ProcessedPoolingRequest:
    if not engine_config.model.num_labels:
        raise RequestError(
            f"{engine_config.config.model} is not a classifier: its architecture is no ForSequenceClassification"
        )
    if not isinstance(params, PoolingParams):
        raise RequestError(f"pooling_params must be a PoolingParams, not {type(params).__name__}")
    whole, pad = (
        engine_config.preprocessor.prepare(given),
        getattr(engine_config.checkpoint.config, "pad_token_id", None),
    )
    # As in training, the last token that is not padding is scored.
    end = max((place for place, token in enumerate(whole.token_ids) if token != pad), default=0) + 1
    whole = engine_config.model.decoder.with_rope_length(whole)
    prompt = Prompt(whole.token_ids[:end], whole.positions[:, :end], rope_length=whole.rope_length)
    engine_config.limits.check(prompt, 1)
    return ProcessedPoolingRequest(prompt, params, whole.token_ids)


def process_inputs(
    engine_config: EngineConfig, given: Any, params: SamplingParams, cache_salt: str = ""
) -> ProcessedRequest:
    if engine_config.model.num_labels:
        raise RequestError(f"{engine_config.config.model} is a classifier, and writes no text; use LLM.classify")
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling_params must be a SamplingParams, not {type(params).__name__}")
    params, vocab = params.clone(), engine_config.model.decoder.vocab_size
    for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        if (token := max(getattr(params, field) or [0])) >= vocab:
            raise RequestError(f"{field} has the token id {token}, outside the vocabulary of {vocab}")
    stops = engine_config.checkpoint.eos_token_ids.union(params.stop_token_ids or ())
    if params.min_tokens and params.allowed_token_ids and stops.issuperset(params.allowed_token_ids):
        raise RequestError("min_tokens cannot be met: every one of allowed_token_ids stops the answer")
    settings = engine_config.checkpoint.generation_config
    _add_settings(params, settings, vocab)
    grammar = engine_config.grammars.start(params.structured_outputs) if params.structured_outputs else None

    prompt = engine_config.model.decoder.with_rope_length(engine_config.preprocessor.prepare(given, cache_salt))
    room = engine_config.shapes.max_model_len - len(prompt.token_ids)
    if params.min_tokens > room:
        raise RequestError(f"min_tokens is {params.min_tokens}, but --max-model-len leaves room for {room} tokens")
    published_room = max(settings.max_length - len(prompt.token_ids), 0)
    usual = max(published_room, params.min_tokens) if published_room else room
    max_tokens = min(params.max_tokens or usual, room)
    engine_config.limits.check(prompt, max_tokens)
    if Bans.are_in(settings, len(prompt.token_ids)):
        grammar = Bans(
            settings, params, prompt.token_ids, max_tokens, engine_config.checkpoint.eos_token_ids, vocab, grammar
        )
        prompt = replace(prompt, has_bans=True)
    return ProcessedRequest(prompt, params, max_tokens, grammar)


def _add_settings(params: SamplingParams, settings: GenerationConfig, vocab: int) -> None:
    """Those of the checkpoint that hold beside whatever the request sets."""
    if settings.lacking_filters and params.temperature:
        raise RequestError(
            f"{settings.source} sets {settings.lacking_filters[0]}, which is not supported; set temperature to 0"
        )
    if params.allowed_token_ids and all(settings.biases.get(token) == -math.inf for token in params.allowed_token_ids):
        raise RequestError(f"{settings.source} suppresses every one of allowed_token_ids")
    if settings.biases:
        biases = dict(params.logit_bias or {})
        for token, bias in settings.biases.items():
            if token < vocab:
                biases[token] = bias if math.isinf(bias) else bias + biases.get(token, 0.0)
        params.logit_bias = biases
    if settings.stop_strings and not (params.ignore_eos or params.structured_outputs):
        if not params.detokenize:
            raise RequestError(f"{settings.source} sets stop_strings, which need detokenize=True")
        params.stop = [*(params.stop or ()), *settings.stop_strings]


T = TypeVar("T")
Read = Callable[[str, str], bytes]  # from a URL, and its item's name for errors

MOST_ITEMS = 256  # of a modality, where --limit-mm-per-prompt has none
MOST_MEDIA_BYTES, MOST_TEXT_BYTES = 2**30, 2**23  # in a request
# A request with more than this of any, or a mix of them, takes a good part of a second. So does any video.
LIGHT_PIXELS, LIGHT_SECONDS, LIGHT_TEXT_BYTES, LIGHT_ITEMS = 2**24, 120, 2**16, 32
FETCHES_AT_ONCE = 4  # for a request


class InputProcessor:
    def __init__(self, engine_config: EngineConfig, requests: int, read: Read) -> None:
        """`requests` is the most that are open at once, each of which may be waiting for its URLs."""
        self._engine_config, self._read_source, cores = engine_config, read, len(os.sched_getaffinity(0))
        self._fetching = ThreadPoolExecutor(requests * FETCHES_AT_ONCE, "tpu-mm fetch")
        self._light = ThreadPoolExecutor(min(max(cores // 2, 2), 16), "tpu-mm input")
        self._heavy = ThreadPoolExecutor(min(max(cores // 8, 1), 4), "tpu-mm large input")  # each may take GiBs

    async def run(self, work: Callable[[], T], heavy: bool = False) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._heavy if heavy else self._light, work)
        except UserError:
            raise
        except (ValueError, OverflowError, RecursionError) as error:  # a library's word on a value from the client
            raise RequestError(f"the request cannot be read: {str(error)[:200]}") from error

    async def fetch(self, prompt: Any, size: int, hold: Callable[[int], None]) -> bool:
        """Gets a chat's media, and says whether the rest is heavy work. `size` is the body's, in bytes."""
        sources = await self.run(lambda: self._sources(prompt)) if isinstance(prompt, Chat) else []
        if (text := size - sum(len(url) for _, _, url in sources) * 9 // 8) > MOST_TEXT_BYTES:  # JSON's escapes add
            raise RequestError(f"the request has over {MOST_TEXT_BYTES >> 20} MiB of text")
        urls = list({url: (kind, name, url) for kind, name, url in reversed(sources)}.values())[::-1]
        costs, total, events = dict[str, float](), 0, asyncio.get_running_loop()
        for start in range(0, len(urls), FETCHES_AT_ONCE):
            batch = urls[start : start + FETCHES_AT_ONCE]
            reads = await asyncio.gather(*(events.run_in_executor(self._fetching, self._read, *x) for x in batch))
            for (_, _, url), (data, cost) in zip(batch, reads):
                prompt.downloads[url], costs[url], total = data, cost, total + len(data)
                if total > MOST_MEDIA_BYTES:
                    raise RequestError(f"the request has over {MOST_MEDIA_BYTES >> 30} GiB of media")
                hold(len(data))
        return max(text, 0) / LIGHT_TEXT_BYTES + sum(costs[url] for _, _, url in sources) > 1

    def _sources(self, chat: Chat) -> list[tuple[str, str, str]]:
        """Each item's modality, name and URL. All that can be refused without fetching is refused here."""
        engine_config, listed = self._engine_config, []
        sources = engine_config.preprocessor.chats.sources(chat)
        for kind, each in sources.items():
            engine_config.mm_processor.check_count(kind, len(each))
            if len(each) > MOST_ITEMS and kind not in (engine_config.config.limit_mm_per_prompt or {}):
                raise RequestError(f"the prompt has {len(each)} {kind}s; --limit-mm-per-prompt allows {MOST_ITEMS}")
            for number, url in enumerate(each, 1):
                if not isinstance(url, str):
                    raise RequestError(f"{kind} {number} must be a URL or base64; embeddings and arrays are not taken")
                listed.append((kind, f"{kind} {number}", url))
        check_processor_options(engine_config.mm_processor, chat.mm_processor_kwargs, sources)
        return listed

    def _read(self, kind: str, name: str, url: str) -> tuple[bytes, float]:
        """With its cost by its header, where 1 is the most that is light."""
        data, cost = self._read_source(url, name), 1.0 if kind == "video" else 0.0
        if kind == "image" and data.startswith(POSTSCRIPT):
            raise RequestError(f"cannot read {name}: PostScript is not supported")
        with suppress(OSError, ValueError):  # the decoder names the fault
            if kind == "image":
                image = open_file(io.BytesIO(data), MediaLimits.of(self._engine_config.config))
                cost = image.width * image.height / LIGHT_PIXELS
            elif kind == "audio":
                with opened(data, kind) as container:
                    cost = (container.duration or 1000 * len(data)) / 1e6 / LIGHT_SECONDS  # else as if at 8 kbit/s
        return data, cost + 1 / LIGHT_ITEMS
