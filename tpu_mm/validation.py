"""Checks a value against an `Annotated` type, with pydantic.

pydantic takes longer to import than the rest of `tpu_mm` does. So the annotations here stand in for its own, and it is
imported when the first value is checked.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter
    from pydantic_core import CoreSchema


@dataclass(frozen=True)
class Before:
    """An annotation that converts a value before its type is checked. `convert` may raise ValueError."""

    convert: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.convert, handler(source))


@dataclass(frozen=True)
class Refusal:
    """An annotation that gives one message for whatever the type and the earlier annotations refuse."""

    message: str

    def __get_pydantic_core_schema__(self, source: Any, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic_core import core_schema

        return core_schema.custom_error_schema(handler(source), "refused", custom_error_message=self.message)


def must_be(wanted: str) -> Refusal:
    return Refusal(f"must be {wanted}")


class Validator:
    """Checks values in pydantic's strict mode, so only a `Before` annotation converts one."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def validate(self, value: Any) -> Any:
        """Returns the converted value. A ValueError has the end of a sentence, such as "must be from 0 to 1"."""
        try:
            return self._adapter.validate_python(value, strict=True)
        except ValueError as error:
            # pydantic's own error is not chained, because it quotes the value, which may be a secret.
            raise ValueError(_first_message(error)) from None

    @cached_property
    def _adapter(self) -> "TypeAdapter[Any]":
        from pydantic import TypeAdapter

        return TypeAdapter(self.annotation)


def _first_message(validation_error: Any) -> str:
    first = validation_error.errors()[0]
    if first["type"] == "value_error":  # raised by a `Before` function
        return str(first["ctx"]["error"])
    return first["msg"]
