"""Where a vLLM script imports these from."""

from tpu_mm.records.sampling_params import SamplingParams
from tpu_mm.records.structured_outputs import StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
