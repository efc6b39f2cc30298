"""A serving engine for multimodal models on TPUs and other XLA devices."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tpu_mm.errors import EngineDeadError
from tpu_mm.outputs import ClassificationOutput, ClassificationRequestOutput, CompletionOutput, RequestOutput
from tpu_mm.process import collector_paused
from tpu_mm.request import TextPrompt, TokensPrompt
from tpu_mm.sampling_params import PoolingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from tpu_mm.engine.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
    from tpu_mm.engine.llm import LLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EngineDeadError",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Stops transformers from importing torch_xla, which changes the TPU's settings when it is imported.
os.environ.setdefault("USE_TORCH_XLA", "0")


# These are imported on demand, because torch and jax take seconds to import.
_MODULES = {
    "LLM": "tpu_mm.engine.llm",
    "AsyncEngineArgs": "tpu_mm.engine.async_llm",
    "AsyncLLM": "tpu_mm.engine.async_llm",
    "AsyncLLMEngine": "tpu_mm.engine.async_llm",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(_MODULES[name]), name)
