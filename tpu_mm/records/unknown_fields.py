"""For the records that take vLLM's fields by keyword."""

import re
from dataclasses import fields
from typing import Any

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
