"""vLLM's import path for `LLM`."""

from tpu_mm.engine.llm import LLM

__all__ = ["LLM"]
