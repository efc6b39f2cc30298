"""vLLM's import path for the types of logprobs."""

from tpu_mm.outputs import Logprob, PromptLogprobs

__all__ = ["Logprob", "PromptLogprobs"]
