"""A request's options, with vLLM's names: sampling, structured output and pooling."""

import copy
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from tpu_mm.errors import RequestError, suggest

# vLLM's fields that we lack, at the values that ask for nothing.
HARMLESS = {"best_of": 1, "bad_words": [], "spaces_between_special_tokens": True}
HARMLESS |= {"disable_fallback": False, "disable_any_whitespace": False, "disable_additional_properties": False}


class NamesUnknownFields(type):
    """A field of vLLM's that we lack is refused like any other bad value."""

    def __call__(cls: Any, *args: Any, **given: Any) -> Any:
        known = [field.name for field in fields(cls)]
        for name in [name for name in given if name not in known]:
            if given.pop(name) not in (None, HARMLESS.get(name)):
                kind = re.sub(r"\B(?=[A-Z])", " ", cls.__name__.removesuffix("Params")).lower()
                raise RequestError(f"{kind} option {name} is unknown or not supported{suggest(name, known)}")
        return super().__call__(*args, **given)


@dataclass(kw_only=True)
class StructuredOutputsParams(metaclass=NamesUnknownFields):
    json: str | Mapping[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        self.json_object = None if self.json_object is False else self.json_object
        names = [field.name for field in fields(self)]
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise RequestError(f"structured_outputs must have exactly one of {', '.join(names)}")
        texts = isinstance(self.choice, list | tuple) and self.choice and all(isinstance(x, str) for x in self.choice)
        for name, wanted, right in [
            ("json", "a JSON schema, as a dict or a string", isinstance(self.json, str | Mapping)),
            ("regex", "a string", isinstance(self.regex, str)),
            ("choice", "a list of one or more strings", texts),
            ("json_object", "True or False", self.json_object is True),
        ]:
            if getattr(self, name) is not None and not right:
                raise RequestError(f"structured_outputs.{name} must be {wanted}")


MAX_LOGPROBS = 20
MAX_N = 16384


@dataclass(kw_only=True, slots=True)
class SamplingParams(metaclass=NamesUnknownFields):
    """vLLM's fields, with vLLM's meanings and defaults."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    seed: int | None = None
    logprobs: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self.seed = None if self.seed == -1 else self.seed
        self.stop = [self.stop] if isinstance(self.stop, str) else [] if self.stop is None else self.stop
        self.stop_token_ids = [] if self.stop_token_ids is None else self.stop_token_ids
        for name, (wanted, accept) in RULES.items():
            if not accept(value := getattr(self, name)):
                raise RequestError(f"{name} must be {wanted}, not {repr(value)[:80]}", param=name)
        if self.logit_bias:
            self.logit_bias = {int(token): float(bias) for token, bias in self.logit_bias.items()}
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True")
        if self.n > 1 and self.temperature == 0:
            raise RequestError(f"n must be 1 when temperature is 0, not {self.n}: the answers would all be the same")
        if self.structured_outputs:
            self.structured_outputs.__post_init__()
            for name in [name for name in ("min_tokens", "ignore_eos", "allowed_token_ids") if getattr(self, name)]:
                raise RequestError(f"{name} cannot be set beside structured output, which may leave only one token")

    def clone(self) -> Self:
        """A copy, checked again: the fields may have been assigned to."""
        twin = copy.deepcopy(self)
        twin.__post_init__()
        return twin


Test = Callable[[Any], bool]


def _whole(low: float = -math.inf, high: float = math.inf) -> Test:
    return lambda value: isinstance(value, numbers.Integral) and _real(low, high)(value)


def _real(low: float, high: float) -> Test:
    return lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _each(test: Test) -> Test:
    return lambda value: isinstance(value, list | tuple | set) and all(map(test, value))


def _biases(value: Any) -> bool:
    # JSON keys are strings, so OpenAI-style callers send the ids as text.
    return isinstance(value, Mapping) and all(
        str(token).isdecimal() and _real(-math.inf, math.inf)(bias) for token, bias in value.items()
    )


FLOAT32_RANGE = 1e30
SWITCH = ("True or False", lambda value: value in (True, False))

RULES: dict[str, tuple[str, Test]] = {
    "n": (f"a whole number from 1 to {MAX_N}", _whole(1, MAX_N)),
    "temperature": ("a finite number of at least 0", _real(0, FLOAT32_RANGE)),
    "top_k": ("a positive whole number, or 0 or -1 for no limit", _whole(-1)),
    "top_p": ("above 0 and at most 1", _real(math.ulp(0), 1)),
    "min_p": ("from 0 to 1", _real(0, 1)),
    "presence_penalty": ("from -2 to 2", _real(-2, 2)),
    "frequency_penalty": ("from -2 to 2", _real(-2, 2)),
    "repetition_penalty": ("a finite number above 0", _real(1 / FLOAT32_RANGE, FLOAT32_RANGE)),
    "logit_bias": ("a mapping from token ids to numbers", _optional(_biases)),
    "allowed_token_ids": ("a list of one or more token ids", _optional(lambda v: _each(_whole(0))(v) and len(v) > 0)),
    "seed": ("a whole number", _optional(_whole())),
    "logprobs": (f"a whole number from 0 to {MAX_LOGPROBS}", _optional(_whole(0, MAX_LOGPROBS))),
    "max_tokens": ("a whole number of at least 1", _optional(_whole(1))),
    "min_tokens": ("a whole number of at least 0", _whole(0)),
    "stop": ("a string or a list of strings, none empty", _each(lambda value: isinstance(value, str) and value != "")),
    "stop_token_ids": ("a list of token ids", _each(_whole(0))),
    "ignore_eos": SWITCH,
    "include_stop_str_in_output": SWITCH,
    "skip_special_tokens": SWITCH,
    "detokenize": SWITCH,
    "structured_outputs": ("a StructuredOutputsParams", _optional(lambda v: isinstance(v, StructuredOutputsParams))),
}


@dataclass(frozen=True, kw_only=True)
class PoolingParams(metaclass=NamesUnknownFields):
    use_activation: bool | None = None  # False gives the logits

    def __post_init__(self) -> None:
        if not isinstance(self.use_activation, bool | None):
            raise RequestError(f"use_activation must be True, False or None, not {self.use_activation!r}")
