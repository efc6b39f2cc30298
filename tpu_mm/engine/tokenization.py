"""The options that change a prompt's tokens: truncation, and whether it gets the tokenizer's special tokens."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tpu_mm.engine.input_config import InputConfig
from tpu_mm.errors import RequestError, readable_errors
from tpu_mm.inputs.chat import Chat
from tpu_mm.request import Placeholder, Prompt
from tpu_mm.sampling_params import PoolingParams, SamplingParams

TRUNCATE = "truncate_prompt_tokens"


class TokenOptions(NamedTuple):
    max_length: int | None = None
    keeps_start: bool = False  # of a prompt that is cut
    add_special_tokens: bool | None = None

    @property
    def change_nothing(self) -> bool:
        return self.max_length is None and self.add_special_tokens is None


def token_options(params: SamplingParams | PoolingParams, max_model_len: int) -> TokenOptions:
    """A prompt to answer keeps its end, where the question is, and one to embed keeps its start."""
    max_length = params.truncate_prompt_tokens
    if max_length and max_length > max_model_len:
        raise RequestError(f"{TRUNCATE} is {max_length}, more than --max-model-len ({max_model_len})", param=TRUNCATE)
    if isinstance(params, PoolingParams):
        return TokenOptions(
            max_length=max_model_len if max_length == -1 else max_length,
            keeps_start=params.truncation_side != "left",
            add_special_tokens=params.add_special_tokens,
        )
    if max_length == -1:
        max_length = max_model_len - (params.max_tokens or 1)
        if max_length < 1:
            message = f"{TRUNCATE} is -1, but max_tokens leaves no room for a prompt in {max_model_len} tokens"
            raise RequestError(message, param=TRUNCATE)
    return TokenOptions(max_length, keeps_start=params.truncation_side == "right")


def options_in(tokenization_kwargs: Any) -> dict[str, Any]:
    """vLLM's `tokenization_kwargs`, as fields of `SamplingParams` or `PoolingParams`."""
    if not isinstance(tokenization_kwargs, Mapping | None):
        raise RequestError("tokenization_kwargs must be a dict")
    others = {name: value for name, value in (tokenization_kwargs or {}).items() if value is not None}
    options = {name: others.pop(name) for name in (TRUNCATE, "truncation_side", "add_special_tokens") if name in others}
    max_length = others.pop("max_length", -1)
    if others.pop("truncation", False) not in (False, "do_not_truncate"):
        options.setdefault(TRUNCATE, max_length)
    for name in others:
        raise RequestError(f"tokenization_kwargs has {name}, which is not supported")
    return options


class Affixes(NamedTuple):
    """What the tokenizer puts around a text, such as BOS before it."""

    prefix: list[int]
    suffix: list[int]


class PromptEditor:
    """Applies `TokenOptions`. Text is edited before it is prepared, since it may be too long until it is cut."""

    def __init__(self, input_config: InputConfig) -> None:
        self._input_config = input_config

    def edit_text(self, prompt: Any, options: TokenOptions) -> Any:
        """For a prompt with no media. One that is malformed is left for `InputPreprocessor` to refuse."""
        fields = {"prompt": prompt} if isinstance(prompt, str | Chat) else prompt
        if not isinstance(fields, Mapping):
            return prompt
        text = fields.get("prompt")
        token_ids: Any = fields.get("prompt_token_ids")
        suffix: list[int] = []
        if token_ids is None and isinstance(text, str | Chat):
            token_ids, suffix = self._tokenize(text, options)
        elif not isinstance(token_ids, list | tuple) and not getattr(token_ids, "ndim", 0):
            return prompt

        max_length = options.max_length
        if max_length is None or len(token_ids) <= max_length:
            return {**fields, "prompt": text if isinstance(text, str) else None, "prompt_token_ids": token_ids}
        if not options.keeps_start:
            token_ids = token_ids[-max_length:]
        elif 0 < len(suffix) < max_length:  # an embedding model is trained to be read at that token
            token_ids = token_ids[: max_length - len(suffix)] + suffix
        else:
            token_ids = token_ids[:max_length]
        return {**fields, "prompt": None, "prompt_token_ids": token_ids}

    def edit_prepared(self, prepared: Prompt, options: TokenOptions, *, is_chat: bool) -> Prompt:
        """For a prompt with media, which is never cut, since a part of an item means nothing."""
        if is_chat and options.add_special_tokens:
            prepared = self._with_affixes(prepared)
        if not is_chat and options.add_special_tokens is False and any(self._affixes):
            message = "add_special_tokens cannot be False for a text with media; pass prompt_token_ids"
            raise RequestError(message, param="add_special_tokens")
        num_tokens = len(prepared.token_ids)
        if options.max_length and num_tokens > options.max_length:
            message = f"{TRUNCATE} cannot cut a prompt with media, and this one has {num_tokens} tokens"
            raise RequestError(message, param=TRUNCATE)
        max_model_len = self._input_config.shapes.max_model_len
        if num_tokens > max_model_len:
            raise RequestError(f"with its special tokens the prompt is longer than --max-model-len ({max_model_len})")
        return prepared

    def _tokenize(self, text: str | Chat, options: TokenOptions) -> tuple[list[int], list[int]]:
        """The ids, and those at their end that the tokenizer has added."""
        preprocessor = self._input_config.preprocessor
        is_chat = isinstance(text, Chat)
        with readable_errors():
            token_ids = preprocessor.tokenize(
                text, add_special_tokens=is_chat or options.add_special_tokens is not False
            )
        if is_chat and options.add_special_tokens:
            token_ids = self._missing_prefix(token_ids) + token_ids + self._affixes.suffix
        has_affixes = not is_chat if options.add_special_tokens is None else options.add_special_tokens
        return token_ids, self._affixes.suffix if has_affixes else []

    def _missing_prefix(self, token_ids: list[int]) -> list[int]:
        """Many chat templates write BOS themselves."""
        prefix = self._affixes.prefix
        return [] if token_ids[: len(prefix)] == prefix else prefix

    def _with_affixes(self, prepared: Prompt) -> Prompt:
        model = self._input_config.model
        prefix = self._missing_prefix(prepared.token_ids)
        suffix = self._affixes.suffix
        token_ids = prefix + prepared.token_ids + suffix
        placeholders = tuple(Placeholder(each.item, each.start + len(prefix)) for each in prepared.placeholders)
        span_ends = prepared.bidirectional_ends
        if span_ends is not None:
            span_ends = np.pad(np.where(span_ends, span_ends + len(prefix), 0), (len(prefix), len(suffix)))
        return replace(
            prepared,
            token_ids=token_ids,
            positions=model.prompt_positions(token_ids, placeholders),
            placeholders=placeholders,
            bidirectional_ends=span_ends,
            seen_items=model.seen_items(len(token_ids), placeholders) if prepared.seen_items else None,
        )

    @cached_property
    def _affixes(self) -> Affixes:
        checkpoint = self._input_config.checkpoint
        bare = checkpoint.tokenizer.encode("a", add_special_tokens=False)
        framed = checkpoint.tokenizer.encode("a", add_special_tokens=checkpoint.hf_adapter.adds_special_tokens)
        start = framed.index(bare[0])
        return Affixes(prefix=framed[:start], suffix=framed[start + len(bare) :])
