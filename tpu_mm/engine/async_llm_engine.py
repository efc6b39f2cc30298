"""vLLM's import path for `AsyncLLMEngine`."""

from tpu_mm.engine.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
