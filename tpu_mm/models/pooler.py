"""How an embedding model makes one vector of a prompt's hidden states."""

from dataclasses import dataclass
from enum import Enum

import numpy as np


class PoolingType(Enum):
    """The values are sentence-transformers' names, and the members' names are vLLM's."""

    LAST = "lasttoken"
    MEAN = "mean"
    CLS = "cls"  # the first token


@dataclass(frozen=True)
class Pooler:
    pooling_type: PoolingType = PoolingType.LAST
    normalize: bool = True

    def positions(self, num_tokens: int) -> np.ndarray | None:
        """The positions whose hidden states are averaged. None for the last alone, which every step keeps anyway."""
        if self.pooling_type is PoolingType.LAST:
            return None
        return np.arange(num_tokens if self.pooling_type is PoolingType.MEAN else 1, dtype=np.int32)
