"""vLLM's import path for `EngineDeadError`."""

from tpu_mm.errors import EngineDeadError

__all__ = ["EngineDeadError"]
