"""What a checkpoint says about how its answers are drawn, with the meanings that transformers gives it."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_mm.errors import CheckpointError

# transformers' names for what a request can set -> ours.
DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# Settings that we lack, at the value that asks for nothing.
LACKING = {
    "num_beams": 1,
    "constraints": None,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
}
LACKING_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}  # only a random draw has them
OLD_MAX_LENGTH = 20  # transformers wrote its own default into config.json

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class GenerationConfig:
    source: str  # the file, for messages
    defaults: Mapping[str, Any]  # for SamplingParams
    eos_token_ids: Tokens
    stop_strings: tuple[str, ...]
    max_length: int  # of the prompt and the answer; 0 for no limit
    min_length: int  # the same
    min_new_tokens: int
    biases: Mapping[int, float]  # minus infinity for a token that is never drawn
    bad_words: tuple[Tokens, ...]  # of several tokens
    begin_suppress_tokens: Tokens
    forced_bos_token_ids: Tokens
    forced_eos_token_ids: Tokens
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int  # for runs that the prompt has
    lacking_filters: tuple[str, ...]


def settings_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What stands in for generation_config.json: the top of config.json, and then its text model's part."""
    settings = _given(config.get("text_config") or {}) | _given(config)
    if settings.get("max_length") == OLD_MAX_LENGTH:
        del settings["max_length"]
    return settings


def read_generation_config(source: str, published: Mapping[str, Any], usual_ends: Any) -> GenerationConfig:
    """`usual_ends` is for a file that has no eos_token_id."""
    settings = _given({"eos_token_id": usual_ends}) | _given(published)
    if lacking := _in_use(settings, LACKING):
        raise CheckpointError(f"{source} sets {lacking[0]}, which is not supported; use a copy without it")

    def read(name: str, convert: Callable[[Any], Any], absent: Any) -> Any:
        try:
            return convert(settings[name]) if name in settings else absent
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{source} has a bad {name}: {error}") from error

    ends = read("eos_token_id", _tokens, ())
    biased = read("sequence_bias", _biased_words, {})
    biased |= {word: -math.inf for word in read("bad_words_ids", _words, ()) if len(word) > 1 or word[0] not in ends}
    biased |= {(token,): -math.inf for token in read("suppress_tokens", _tokens, ())}
    if any(len(word) > 1 and bias > -math.inf for word, bias in biased.items()):
        raise CheckpointError(
            f"{source} sets sequence_bias on a run of several tokens, which is not supported; use a copy without it"
        )

    defaults = {ours: settings[name] for name, ours in DEFAULTS.items() if name in settings}
    greedy = settings.get("do_sample") is False
    if greedy:
        defaults["temperature"] = 0.0
    max_length = 0 if "max_new_tokens" in settings else read("max_length", _count, 0)
    if max_length:
        defaults["max_tokens"] = None  # it follows from each prompt's length
    return GenerationConfig(
        source=source,
        defaults=defaults,
        eos_token_ids=ends,
        stop_strings=read("stop_strings", _strings, ()),
        max_length=max_length,
        min_length=0 if "min_new_tokens" in settings else read("min_length", _count, 0),
        min_new_tokens=read("min_new_tokens", _count, 0),
        biases={word[0]: bias for word, bias in biased.items() if len(word) == 1},
        bad_words=tuple(word for word in biased if len(word) > 1),
        begin_suppress_tokens=read("begin_suppress_tokens", _tokens, ()),
        forced_bos_token_ids=read("forced_bos_token_id", _tokens, ()),
        forced_eos_token_ids=read("forced_eos_token_id", _tokens, ()),
        no_repeat_ngram_size=read("no_repeat_ngram_size", _count, 0),
        encoder_no_repeat_ngram_size=read("encoder_no_repeat_ngram_size", _count, 0),
        lacking_filters=_in_use(settings, LACKING_FILTERS),
    )


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _in_use(settings: Mapping[str, Any], neutral: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, value in neutral.items() if settings.get(name, value) != value)


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{repr(value)[:80]} is not a whole number of at least 0")
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _tokens(value: Any) -> Tokens:
    return tuple(map(_count, _listed(value)))


def _words(value: Any) -> list[Tokens]:
    return [word for word in map(_tokens, _listed(value)) if word]


def _biased_words(value: Any) -> dict[Tokens, float]:
    pairs = [(_tokens(word), bias) for word, bias in value]
    if not all(word and isinstance(bias, numbers.Real) and not math.isnan(bias) for word, bias in pairs):
        raise ValueError("each entry must be a list of token ids and a number")
    return dict(pairs)


def _strings(value: Any) -> tuple[str, ...]:
    if not all(isinstance(each, str) and each for each in _listed(value)):
        raise ValueError("each must be a string that is not empty")
    return tuple(_listed(value))
