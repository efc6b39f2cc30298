"""A serving engine for multimodal models on TPUs and other XLA devices."""

import os
from typing import TYPE_CHECKING, Any

from tpu_mm.outputs import ClassificationOutput, ClassificationRequestOutput, CompletionOutput, RequestOutput
from tpu_mm.process import collector_paused
from tpu_mm.request import TextPrompt, TokensPrompt
from tpu_mm.sampling_params import PoolingParams, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from tpu_mm.engine.llm import LLM

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Stops transformers from importing torch_xla, which changes the TPU's settings when it is imported.
os.environ.setdefault("USE_TORCH_XLA", "0")


def __getattr__(name: str) -> Any:
    if name == "LLM":  # imported on demand, because torch and jax take seconds to import
        with collector_paused():
            from tpu_mm.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
