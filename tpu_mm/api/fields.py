"""The rules for every JSON object in a request, and the 400 that names a field which breaks them.

A null is the same as leaving the field out. An unknown field is refused, unless ignoring it changes no answer.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tpu_mm.api.errors import ApiError
from tpu_mm.errors import suggest

# The JSON parser holds Python's lock, and so stops every stream, for a time that grows with the number of values.
# Commas are a cheap bound on that number, and base64 has none.
MAX_COMMAS = 2**19
COUNT_BLOCK_BYTES = 2**20  # other threads can run between two blocks
TYPO_LIKENESS = 0.7  # below this, a field is more likely a feature that we lack
MAX_NAME_CHARS = 60  # of a field's name in a message

# These describe the caller or its account, or tune tools that are not there. Any value is ignored.
INCIDENTAL_FIELDS = {
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "request_id",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
}
# OpenAI's and vLLM's fields that we lack. Each is ignored if it has this value, which turns its feature off.
NEUTRAL_VALUES: dict[str, Any] = {
    "best_of": 1,
    "length_penalty": 1,
    "priority": 0,
    "use_beam_search": False,
    "echo": False,
    "include_obfuscation": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "disable_fallback": False,
    "disable_additional_properties": False,
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "suffix": "",
    "documents": [],
    "thinking_token_budget": None,
}

# Our words for each type of pydantic's errors.
PROBLEMS = {
    "missing": "is missing",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "bool_parsing": "must be true or false",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "string_type": "must be a string",
    "list_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
}


def parse_json(data: bytes | bytearray) -> Any:
    block_starts = range(0, len(data), COUNT_BLOCK_BYTES)
    if sum(data.count(b",", start, start + COUNT_BLOCK_BYTES) for start in block_starts) > MAX_COMMAS:
        raise ApiError(400, f"the body has over {MAX_COMMAS:,} values or commas")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ApiError(400, "the body is not JSON in UTF-8, or has too deep a nesting or too long a number") from None


class RequestModel(BaseModel):
    """A JSON object of a request. Its validators raise `field_error`, which pydantic lets through."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parse(cls, body: Any) -> Self:
        """Raises an ApiError for the first bad field."""
        if not isinstance(body, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        path = [str(name)[:MAX_NAME_CHARS] for name in first["loc"]]
        if first["type"] == "extra_forbidden":
            raise _unknown_field(".".join(path), path[-1], known=cls._model_at(path[:-1])._json_names())
        raise field_error(".".join(path), PROBLEMS.get(first["type"], f"is not valid: {first['msg']}"))

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls._json_names()
        kept = {name: fields[name] for name in known if fields.get(name) is not None}
        for name, value in kept.items():
            if isinstance(value, float) and value.is_integer() and cls._takes_integer(name):
                kept[name] = int(value)  # some languages write every number as 100.0
        # One is enough to refuse the object, and pydantic would hold Python's lock to make an error for each.
        unknown = _first_unknown(fields, known)
        if unknown is not None:
            kept[unknown.encode(errors="backslashreplace").decode()] = fields[unknown]  # it may have a lone surrogate
        return kept

    @classmethod
    def _json_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def _takes_integer(cls, name: str) -> bool:
        annotation = cls.model_fields[name].annotation if name in cls.model_fields else None
        return int in (annotation, *get_args(annotation))

    @classmethod
    def _model_at(cls, path: Sequence[str]) -> "type[RequestModel]":
        """The model of a nested object."""
        if not path:
            return cls
        annotation: Any = cls.model_fields[path[0]].annotation
        inner, *_ = get_args(annotation) or [annotation]  # the first of `Model | None`
        return inner._model_at(path[1:])


def refuse_unknown_fields(fields: Mapping[str, Any], known: Sequence[str], prefix: str = "") -> None:
    """For an object that is passed on as it is, and so has no model. `prefix` is its path, such as "messages[0]."."""
    name = _first_unknown(fields, known)
    if name is not None:
        name = name[:MAX_NAME_CHARS]
        raise _unknown_field(prefix + name, name, known)


def field_error(path: str, problem: str) -> ApiError:
    return ApiError(400, f"the field {path} {problem}", param=path)


def _first_unknown(fields: Mapping[str, Any], known: Collection[str]) -> str | None:
    for name, value in fields.items():
        is_ignored = value is None or name in INCIDENTAL_FIELDS or _is_neutral(name, value)
        if name not in known and not is_ignored:
            return name
    return None


def _is_neutral(name: str, value: Any) -> bool:
    """A form's values are text, such as "false"."""
    return name in NEUTRAL_VALUES and value in (NEUTRAL_VALUES[name], json.dumps(NEUTRAL_VALUES[name]))


def _unknown_field(path: str, name: str, known: Iterable[str]) -> ApiError:
    """The name is the client's own text, so the log gets it only if it is one of OpenAI's or vLLM's."""
    problem = "is unknown or not supported"
    if name in NEUTRAL_VALUES and not name.startswith("guided_"):
        return field_error(path, problem)
    problem += "; use structured_outputs" if name.startswith("guided_") else suggest(name, known, TYPO_LIKENESS)
    return ApiError(400, f"the field {path} {problem}", param=path, summary="a field is unknown or not supported")
