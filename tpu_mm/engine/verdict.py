"""One classification. To the scheduler, it is an answer of one token."""

from typing import Any

import numpy as np

from tpu_mm.records.outputs import ClassificationRequestOutput
from tpu_mm.records.plan import Result, Scored
from tpu_mm.records.pooling_params import PoolingParams


class Verdict:
    def __init__(self, parent: ClassificationRequestOutput, params: PoolingParams, config: Any) -> None:
        self.parent, self._problem = parent, "regression" if params.use_activation is False else config.problem_type

    def take(self, token: int, result: Result, row: int) -> None:
        assert isinstance(result, Scored)
        self.parent.outputs.probs = self._activated(result.logits[row].astype(np.float64)).tolist()

    def settle(self, reason: str | None) -> bool:
        self.parent.finished = True
        return True

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        """As in vLLM: nothing, a sigmoid for each label, or a softmax over them."""
        if self._problem == "regression":
            return logits
        apart = self._problem == "multi_label_classification" or len(logits) == 1
        return np.exp(logits - (np.logaddexp(0, logits) if apart else np.logaddexp.reduce(logits)))
