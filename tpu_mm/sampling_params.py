"""A request's options, with vLLM's names: sampling, structured output and pooling."""

import copy
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cache
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Interval, MaxLen, MinLen, Predicate

from tpu_mm.errors import RequestError, suggest
from tpu_mm.validation import Before, Validator, must_be

MAX_LOGPROBS = 20
MAX_N = 16384
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256  # characters
MAX_FLOAT = 1e30  # well within float32, which the sampler computes in

# Fields that vLLM has and we lack. Each is accepted at the value here, at which it has no effect.
HARMLESS_FIELDS = {
    "best_of": 1,
    "spaces_between_special_tokens": True,
    "disable_fallback": False,
    "disable_additional_properties": False,
}


class RequestOutputKind(IntEnum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # the answers so far
    DELTA = 1  # what is new since the last output
    FINAL_ONLY = 2  # the whole answers, in the only output


def _to_int(value: Any) -> Any:
    """Converts NumPy's integers, and 100.0. Anything else, such as True or "3", is left for the strict check."""
    if not isinstance(value, int) and isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _to_float(value: Any) -> float:
    if type(value) is float:  # the usual case, and far quicker than a test for numbers.Real
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("must be a number")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError("is too large") from error


def _to_bool(value: Any) -> Any:
    return bool(value) if value in (True, False) else value


def _to_list(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | set):
        raise ValueError("must be a list")
    return list(value)


def _to_dict(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def _to_token_id(key: Any) -> int:
    """JSON's keys are strings, so OpenAI's clients send the ids in `logit_bias` as text."""
    if not str(key).isdecimal():
        raise ValueError("must be a token id")
    return int(key)


def _is_word(text: str) -> bool:
    return len(text) <= MAX_BAD_WORD_LENGTH and bool(text.strip()) and not re.search(r"[\ud800-\udfff]", text)


Integer = Annotated[int, Before(_to_int)]
Number = Annotated[float, Before(_to_float)]
Switch = Annotated[bool, Before(_to_bool), must_be("True or False")]
Penalty = Annotated[Number, Interval(ge=-2, le=2), must_be("from -2 to 2")]
TokenIds = Annotated[Sequence[Annotated[Integer, Ge(0)]], Before(_to_list)]
StopStrings = Annotated[str | Sequence[Annotated[str, Predicate(bool)]], Before(_to_list)]
BiasedTokenId = Annotated[int, Before(_to_token_id)]
Bias = Annotated[float, Ge(-math.inf), Before(_to_float)]  # anything but NaN
LogitBias = Annotated[Mapping[BiasedTokenId, Bias], Before(_to_dict)]
JsonSchema = Annotated[str | Mapping[Any, Any], Before(_to_dict)]
NumLogprobs = Annotated[
    Integer | None, Interval(ge=0, le=MAX_LOGPROBS), must_be(f"a whole number from 0 to {MAX_LOGPROBS}")
]
BadWords = Annotated[
    Sequence[Annotated[str, Predicate(_is_word)]],
    Before(_to_list),
    MaxLen(MAX_BAD_WORDS),
    must_be(f"a list of up to {MAX_BAD_WORDS} strings of up to {MAX_BAD_WORD_LENGTH} characters, none blank"),
]
TruncatedLength = Annotated[
    Integer, Ge(-1), Predicate(bool), must_be("a whole number of at least 1, or -1 for as many as fit")
]
TruncationSide = Annotated[Literal["left", "right"], must_be("left or right")]
OptionalSwitch = Annotated[bool, must_be("True, False or None")] | None


@cache
def _validators(params_class: Any) -> dict[str, Validator]:
    return {field.name: Validator(field.type) for field in fields(params_class)}


def _validate_fields(params: Any, prefix: str = "", quote_value: bool = True) -> None:
    """Checks each field against its annotation, and stores the converted value."""
    for name, validator in _validators(params.__class__).items():
        value = getattr(params, name)
        try:
            converted = validator.validate(value)
        except ValueError as error:
            message = f"{prefix}{name} {error}"
            if quote_value:
                message += f", not {repr(value)[:80]}"
            raise RequestError(message, param=prefix + name) from None
        object.__setattr__(params, name, converted)  # PoolingParams is frozen


class RefusesUnknownFields(type):
    """Makes an unknown keyword a RequestError, as a bad value is, where a dataclass would raise TypeError."""

    def __call__(cls: Any, *args: Any, **keywords: Any) -> Any:
        known = _validators(cls).keys()
        unknown = [name for name in keywords if name not in known]
        for name in unknown:
            value = keywords.pop(name)
            if value not in (None, HARMLESS_FIELDS.get(name)):
                kind = re.sub(r"\B(?=[A-Z])", " ", cls.__name__.removesuffix("Params")).lower()
                raise RequestError(f"{kind} option {name} is unknown or not supported{suggest(name, known)}")
        return super().__call__(*args, **keywords)


@dataclass(kw_only=True)
class StructuredOutputsParams(metaclass=RefusesUnknownFields):
    """The form that an answer must have. Exactly one of `FORMS` is set."""

    FORMS = ("json", "regex", "choice", "grammar", "json_object")

    json: Annotated[JsonSchema, must_be("a JSON schema, as a dict or a string")] | None = None
    regex: Annotated[str, must_be("a string")] | None = None
    choice: Annotated[Sequence[str], MinLen(1), must_be("a list of one or more strings")] | None = None
    grammar: Annotated[str, MinLen(1), must_be("a grammar in GBNF or Lark")] | None = None
    json_object: Annotated[bool, must_be("True or False")] | None = None
    disable_any_whitespace: Switch = False  # JSON never has free white space here, so both values give the same
    # What each @name in a Lark grammar stands for, as this class's fields. A schema in them is text.
    subgrammars: Annotated[Mapping[str, Mapping[str, Any]], must_be("a mapping from names to forms")] | None = None

    def __post_init__(self) -> None:
        if self.json_object is False:
            self.json_object = None
        num_set = sum(getattr(self, name) is not None for name in self.FORMS)
        if num_set != 1:
            message = f"structured_outputs must have exactly one of {', '.join(self.FORMS)}"
            raise RequestError(message, param="structured_outputs")
        if self.subgrammars and self.grammar is None:
            raise RequestError("structured_outputs has subgrammars and no grammar", param="structured_outputs")
        _validate_fields(self, prefix="structured_outputs.", quote_value=False)


@dataclass(kw_only=True, slots=True)
class SamplingParams(metaclass=RefusesUnknownFields):
    """vLLM's fields, with vLLM's meanings and defaults."""

    n: Annotated[Integer, Interval(ge=1, le=MAX_N), must_be(f"a whole number from 1 to {MAX_N}")] = 1
    temperature: Annotated[Number, Interval(ge=0, le=MAX_FLOAT), must_be("a finite number of at least 0")] = 1.0
    top_k: Annotated[Integer, Ge(-1), must_be("a positive whole number, or 0 or -1 for no limit")] = 0
    top_p: Annotated[Number, Interval(gt=0, le=1), must_be("above 0 and at most 1")] = 1.0
    min_p: Annotated[Number, Interval(ge=0, le=1), must_be("from 0 to 1")] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[
        Number, Interval(ge=1 / MAX_FLOAT, le=MAX_FLOAT), must_be("a finite number above 0")
    ] = 1.0
    logit_bias: Annotated[LogitBias, must_be("a mapping from token ids to numbers")] | None = None
    allowed_token_ids: Annotated[TokenIds, MinLen(1), must_be("a list of one or more token ids")] | None = None
    seed: Annotated[Integer, must_be("a whole number")] | None = None
    bad_words: BadWords | None = None
    logprobs: NumLogprobs = None
    prompt_logprobs: NumLogprobs = None
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: TruncationSide | None = None  # the side that is cut; by default the left
    max_tokens: Annotated[Integer, Ge(1), must_be("a whole number of at least 1")] | None = 16
    min_tokens: Annotated[Integer, Ge(0), must_be("a whole number of at least 0")] = 0
    stop: Annotated[StopStrings, must_be("a string or a list of strings, none empty")] | None = None
    stop_token_ids: Annotated[TokenIds, must_be("a list of token ids")] | None = None
    ignore_eos: Switch = False
    include_stop_str_in_output: Switch = False
    skip_special_tokens: Switch = True
    detokenize: Switch = True
    structured_outputs: Annotated[StructuredOutputsParams, must_be("a StructuredOutputsParams")] | None = None
    output_kind: Annotated[RequestOutputKind, Before(RequestOutputKind), must_be("a RequestOutputKind")] = (
        RequestOutputKind.CUMULATIVE
    )

    def __post_init__(self) -> None:
        if self.seed == -1:
            self.seed = None
        if self.stop is None:
            self.stop = []
        elif isinstance(self.stop, str):
            self.stop = [self.stop]
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        if self.bad_words is None:
            self.bad_words = []
        _validate_fields(self)
        self._check_combinations()

    def clone(self) -> Self:
        """Returns a deep copy. It is checked again, since a field may have been assigned to."""
        cloned = copy.deepcopy(self)
        cloned.__post_init__()
        return cloned

    def _check_combinations(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            raise RequestError(message, param="min_tokens")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", param="stop")
        if self.n > 1 and self.temperature == 0:
            message = f"n must be 1 when temperature is 0, not {self.n}: the answers would all be the same"
            raise RequestError(message, param="n")
        if self.structured_outputs:
            self.structured_outputs.__post_init__()
            for name in ("min_tokens", "ignore_eos", "allowed_token_ids"):
                if getattr(self, name):
                    others = "structured output, a strict tool or a required call, which may leave only one token"
                    raise RequestError(f"{name} cannot be set beside {others}", param=name)


@dataclass(frozen=True, kw_only=True)
class PoolingParams(metaclass=RefusesUnknownFields):
    """The options of a request for an embedding or a classification. None leaves the choice to the model."""

    task: Annotated[Literal["embed", "classify"], must_be("embed or classify")] | None = None
    use_activation: OptionalSwitch = None  # False gives a classifier's logits, or an embedding that is not normalised
    normalize: OptionalSwitch = None  # the older name of `use_activation`, for an embedding
    dimensions: Annotated[Integer, Ge(1), must_be("a whole number of at least 1")] | None = None
    truncate_prompt_tokens: TruncatedLength | None = None
    truncation_side: TruncationSide | None = None  # the side that is cut; by default the right
    add_special_tokens: OptionalSwitch = None  # by default a text gets the tokenizer's, and a chat does not

    def __post_init__(self) -> None:
        _validate_fields(self)
        if {self.normalize, self.use_activation} == {True, False}:
            raise RequestError("normalize and use_activation mean the same, and differ", param="normalize")
