"""The form that an answer must have, with vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tpu_mm.errors import RequestError
from tpu_mm.records.unknown_fields import NamesUnknownFields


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
