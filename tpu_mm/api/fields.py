"""A JSON object from a client. Each field is taken, or known to change nothing, or refused by name."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_mm.api.errors import ApiError
from tpu_mm.errors import suggest

MOST_COMMAS = 2**19
KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}

# These describe the caller or its account, or tune tools that are not there.
INCIDENTAL = {"user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "parallel_tool_calls"}
INCIDENTAL |= {"prompt_cache_key", "prompt_cache_retention"}
# OpenAI's and vLLM's fields that we lack, at the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "length_penalty": 1,
    "priority": 0,
    "use_beam_search": False,
    "echo": False,
    "include_obfuscation": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "suffix": "",
}


def parse_json(data: bytes | bytearray) -> Any:
    # The parser holds Python's lock, and so every stream, for a time that follows the values. Base64 has no commas.
    if sum(data.count(b",", start, start + 2**20) for start in range(0, len(data), 2**20)) > MOST_COMMAS:
        raise ApiError(400, f"the body has over {MOST_COMMAS:,} values or commas")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ApiError(400, "the body is not JSON in UTF-8, or has too deep a nesting or too long a number") from None


class Fields:
    """A null is the same as leaving a field out."""

    def __init__(self, given: Any, within: str = "", what: str = "the body") -> None:
        if not isinstance(given, Mapping):
            raise ApiError(400, f"{within or what} must be a JSON object", param=within or None)
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix, self._asked = within and f"{within}.", list[str]()

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        self._asked.append(name)
        if name in self._left and kind and type(self._left[name]) is not kind:
            raise self.fault(name, f"must be {KINDS[kind]}")
        return self._left.pop(name, default)

    def need(self, name: str, kind: type | None = None) -> Any:
        if (value := self.take(name, kind)) is None:
            raise self.fault(name, "is missing")
        return value

    def fault(self, name: str, what: str) -> ApiError:
        name = self._prefix + name[:60]
        return ApiError(400, f"the field {name} {what}", param=name)

    def allow(self, names: Iterable[str]) -> None:
        """Finish, with these taken too."""
        for name in names:
            self.take(name)
        self.finish()

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in INCIDENTAL and value != NEUTRAL.get(name):
                hint = "" if name in NEUTRAL else suggest(name[:60], self._asked)
                hint = "; use structured_outputs" if name.startswith("guided_") else hint
                raise self.fault(name, f"is unknown or not supported{hint}")
