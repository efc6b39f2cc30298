"""A checkpoint's settings for generation, with the meanings that transformers gives them."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpu_mm.errors import CheckpointError, OptionError, RequestError, suggest
from tpu_mm.kernels.transcript_rules import TranscriptRules
from tpu_mm.sampling_params import SamplingParams

# The settings that are defaults for a request: transformers' name, and the one in SamplingParams.
SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# The settings that we do not support, each with the value that turns it off.
UNSUPPORTED = {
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
# More of those. These affect only random sampling, so a greedy request can still be served.
UNSUPPORTED_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
OVERRIDE_FLAG = "--override-generation-config"
PENALTIES = ("presence_penalty", "frequency_penalty")  # transformers has neither, so only that flag sets them
OVERRIDABLE = (
    *SAMPLING_DEFAULTS,
    *PENALTIES,
    *UNSUPPORTED,
    *UNSUPPORTED_FILTERS,
    *("do_sample", "eos_token_id", "stop_strings", "max_length", "min_length", "min_new_tokens"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
)
OLD_DEFAULT_MAX_LENGTH = 20  # transformers used to write this default of its own into config.json
MIN_MULTILINGUAL_VOCAB_SIZE = 51865  # of Whisper

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class GenerationConfig:
    source: str  # the file, for messages
    defaults: Mapping[str, Any]  # for SamplingParams
    eos_token_ids: Tokens
    stop_strings: tuple[str, ...]
    max_length: int  # of the prompt and the output together; 0 for no limit
    min_length: int  # of the prompt and the output together
    min_new_tokens: int
    biases: Mapping[int, float]  # minus infinity for a token that is never sampled
    bad_words: tuple[Tokens, ...]  # those of several tokens; one of a single token is in `biases`
    begin_suppress_tokens: Tokens
    forced_bos_token_ids: Tokens
    forced_eos_token_ids: Tokens
    no_repeat_ngram_size: int
    encoder_no_repeat_ngram_size: int  # for n-grams of the prompt
    lacking_filters: tuple[str, ...]  # those of UNSUPPORTED_FILTERS that are turned on
    transcript_rules: TranscriptRules | None = None  # of an encoder-decoder model
    max_tokens_limit: int | None = None  # the operator's, which no request may exceed


class _Settings:
    """A file's settings, where null counts as absent."""

    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        self.source = source
        self.values = values

    def read(self, name: str, convert: Callable[[Any], Any], default: Any) -> Any:
        if name not in self.values:
            return default
        try:
            return convert(self.values[name])
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{self.source} has a bad {name}: {error}") from error

    def count(self, name: str) -> int:
        return self.read(name, _count, 0)

    def tokens(self, name: str) -> Tokens:
        return self.read(name, _tokens, ())

    def turned_on(self, off_values: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(name for name, off in off_values.items() if self.values.get(name, off) != off)


def read_generation_config(source: str, published: Mapping[str, Any], default_eos_token_id: Any) -> GenerationConfig:
    """`published` is the contents of the file that `source` names."""
    values = _without_nulls({"eos_token_id": default_eos_token_id}) | _without_nulls(published)
    settings = _Settings(source, values)
    unsupported = settings.turned_on(UNSUPPORTED)
    if unsupported:
        raise CheckpointError(f"{source} sets {unsupported[0]}, which is not supported; use a copy without it")

    eos_token_ids = settings.tokens("eos_token_id")
    word_biases = _word_biases(settings, eos_token_ids)
    # As in transformers, a count of new tokens overrides the one that includes the prompt.
    max_length = 0 if "max_new_tokens" in values else settings.count("max_length")
    min_length = 0 if "min_new_tokens" in values else settings.count("min_length")

    defaults = {ours: values[theirs] for theirs, ours in SAMPLING_DEFAULTS.items() if theirs in values}
    if values.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if max_length:
        defaults["max_tokens"] = None  # it follows from each prompt's length
    return GenerationConfig(
        source=source,
        defaults=defaults,
        eos_token_ids=eos_token_ids,
        stop_strings=settings.read("stop_strings", _strings, ()),
        max_length=max_length,
        min_length=min_length,
        min_new_tokens=settings.count("min_new_tokens"),
        biases={word[0]: bias for word, bias in word_biases.items() if len(word) == 1},
        bad_words=tuple(word for word in word_biases if len(word) > 1),
        begin_suppress_tokens=settings.tokens("begin_suppress_tokens"),
        forced_bos_token_ids=settings.tokens("forced_bos_token_id"),
        forced_eos_token_ids=settings.tokens("forced_eos_token_id"),
        no_repeat_ngram_size=settings.count("no_repeat_ngram_size"),
        encoder_no_repeat_ngram_size=settings.count("encoder_no_repeat_ngram_size"),
        lacking_filters=settings.turned_on(UNSUPPORTED_FILTERS),
    )


def read_whisper_settings(source: str, published: Mapping[str, Any], config: Any) -> GenerationConfig:
    """The suppressed tokens go into the rules, which the device applies. `config` is transformers'."""
    settings = _Settings(source, _without_nulls(published))
    others = {**published, "suppress_tokens": None, "begin_suppress_tokens": None}
    generation_config = read_generation_config(source, others, config.eos_token_id)
    # Old fine-tunes name no token. Their vocabulary ends with a timestamp for each edge of the encoder's frames.
    num_timestamps = config.max_source_positions + 1
    rules = TranscriptRules(
        eos_token_id=min(generation_config.eos_token_ids, default=config.bos_token_id),
        start_token_id=settings.read("decoder_start_token_id", _count, config.decoder_start_token_id),
        no_timestamps_token_id=settings.read("no_timestamps_token_id", _count, config.vocab_size - num_timestamps - 1),
        is_multilingual=settings.read("is_multilingual", bool, config.vocab_size >= MIN_MULTILINGUAL_VOCAB_SIZE),
        suppress_tokens=settings.tokens("suppress_tokens"),
        begin_suppress_tokens=settings.tokens("begin_suppress_tokens"),
        max_initial_timestamp=settings.read("max_initial_timestamp_index", _count, None),
    )
    if not rules.start_token_id < rules.no_timestamps_token_id < config.vocab_size - 1:
        raise CheckpointError(
            f"{source} has a bad no_timestamps_token_id: it must lie after the start token, {rules.start_token_id}, "
            f"and before the last of the vocabulary of {config.vocab_size}"
        )
    return replace(generation_config, transcript_rules=rules)


def without_defaults(published: Mapping[str, Any], is_whisper: bool) -> dict[str, Any]:
    """What --generation-config vllm keeps: the tokens that end an answer, and for Whisper the rules of a transcript."""
    if is_whisper:
        return {name: value for name, value in published.items() if name not in (*SAMPLING_DEFAULTS, "do_sample")}
    return {"eos_token_id": published.get("eos_token_id")}


def with_overrides(
    read: Callable[[Mapping[str, Any]], GenerationConfig], published: Mapping[str, Any], overrides: Mapping[str, Any]
) -> GenerationConfig:
    """`read` makes the config from a file's contents, and `overrides` are those of --override-generation-config."""
    for name in overrides:
        if name not in OVERRIDABLE:
            raise OptionError(f"{OVERRIDE_FLAG} sets {name}, which tpu-mm does not read{suggest(name, OVERRIDABLE)}")
    settings = {**published, **overrides}
    if overrides.get("temperature") and "do_sample" not in overrides:  # the file's do_sample: false would undo it
        settings.pop("do_sample", None)
    config = read(settings)
    penalties = {name: overrides[name] for name in PENALTIES if overrides.get(name) is not None}
    changed = {ours: overrides[theirs] for theirs, ours in SAMPLING_DEFAULTS.items() if theirs in overrides}
    arguments: dict[str, Any] = {"max_tokens": None, **_without_nulls(changed), **penalties}
    try:
        params = SamplingParams(**arguments)
    except RequestError as error:
        raise OptionError(f"in {OVERRIDE_FLAG}, {error}") from error
    return replace(config, defaults={**config.defaults, **penalties}, max_tokens_limit=params.max_tokens)


def settings_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a checkpoint with no generation_config.json. The top of config.json overrides its text_config."""
    settings = _without_nulls(config.get("text_config") or {}) | _without_nulls(config)
    if settings.get("max_length") == OLD_DEFAULT_MAX_LENGTH:
        del settings["max_length"]
    return settings


def _word_biases(settings: _Settings, eos_token_ids: Tokens) -> dict[Tokens, float]:
    """The bias of each word, which is a run of tokens. A banned word has minus infinity."""
    biases: dict[Tokens, float] = settings.read("sequence_bias", _sequence_biases, {})
    for word in settings.read("bad_words_ids", _words, ()):
        is_eos = len(word) == 1 and word[0] in eos_token_ids
        if not is_eos:  # transformers never bans EOS this way
            biases[word] = -math.inf
    for token_id in settings.tokens("suppress_tokens"):
        biases[(token_id,)] = -math.inf
    if any(len(word) > 1 and bias > -math.inf for word, bias in biases.items()):
        raise CheckpointError(
            f"{settings.source} sets sequence_bias on a run of several tokens, which is not supported; "
            "use a copy without it"
        )
    return biases


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{repr(value)[:80]} is not a whole number of at least 0")
    return value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _tokens(value: Any) -> Tokens:
    return tuple(map(_count, _as_list(value)))


def _words(value: Any) -> list[Tokens]:
    return [word for word in map(_tokens, _as_list(value)) if word]


def _sequence_biases(value: Any) -> dict[Tokens, float]:
    biases: dict[Tokens, Any] = {}
    for token_ids, bias in value:
        word = _tokens(token_ids)
        if not word or not isinstance(bias, numbers.Real) or math.isnan(bias):
            raise ValueError("each entry must be a list of token ids and a number")
        biases[word] = bias
    return biases


def _strings(value: Any) -> tuple[str, ...]:
    strings = _as_list(value)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError("each must be a string that is not empty")
    return tuple(strings)
