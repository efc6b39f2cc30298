"""vLLM's import path for `AsyncLLM`."""

from tpu_mm.engine.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
