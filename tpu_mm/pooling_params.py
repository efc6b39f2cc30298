"""vLLM's import path for `PoolingParams`."""

from tpu_mm.sampling_params import PoolingParams

__all__ = ["PoolingParams"]
