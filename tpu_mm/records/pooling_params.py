"""A classification's options, with vLLM's names."""

from dataclasses import dataclass

from tpu_mm.errors import RequestError
from tpu_mm.records.unknown_fields import NamesUnknownFields


@dataclass(frozen=True, kw_only=True)
class PoolingParams(metaclass=NamesUnknownFields):
    use_activation: bool | None = None  # False gives the logits

    def __post_init__(self) -> None:
        if not isinstance(self.use_activation, bool | None):
            raise RequestError(f"use_activation must be True, False or None, not {self.use_activation!r}")
