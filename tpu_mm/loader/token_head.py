"""A classifier's head, made of a language model's rows for a few tokens. Qwen3-Reranker is published in this form.

It is asked for with vLLM's fields in --hf-overrides: `classifier_from_token`, and `method` or a name for one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tpu_mm.errors import CheckpointError, OptionError
from tpu_mm.layers.linear import ZERO
from tpu_mm.loader.tensor_files import StoredTensor, TensorFile

DIFFERENCE = "from_2_way_softmax"  # one label, whose logit is the second token's less the first's
ONE_EACH = "no_post_processing"  # a label for each token
HEAD_NAMES = ("lm_head.weight", "embed_tokens.weight")  # a tied model stores only the second


class TokenHead(NamedTuple):
    tokens: tuple[str, ...]
    is_difference: bool

    @classmethod
    def of(cls, overrides: Mapping[str, Any]) -> Self | None:
        tokens = overrides.get("classifier_from_token")
        if tokens is None:
            return None
        method = DIFFERENCE if overrides.get("is_original_qwen3_reranker") else overrides.get("method")
        if not (isinstance(tokens, list) and tokens and all(isinstance(token, str) for token in tokens)):
            raise OptionError("classifier_from_token in --hf-overrides must be a list of tokens, as text")
        if method not in (DIFFERENCE, ONE_EACH):
            raise OptionError(f"classifier_from_token in --hf-overrides needs a method: {DIFFERENCE} or {ONE_EACH}")
        if method == DIFFERENCE and len(tokens) != 2:
            raise OptionError("classifier_from_token in --hf-overrides must have two tokens: for no, and for yes")
        if "ForSequenceClassification" not in str(overrides.get("architectures")):
            raise OptionError("classifier_from_token in --hf-overrides needs architectures that name a classifier")
        return cls(tuple(tokens), is_difference=method == DIFFERENCE)

    @property
    def config_fields(self) -> dict[str, Any]:
        labels = self.tokens[1:] if self.is_difference else self.tokens
        return {
            "id2label": {str(index): label for index, label in enumerate(labels)},
            "label2id": {label: index for index, label in enumerate(labels)},
        }

    def added_to(self, files: Sequence[TensorFile], vocabulary: Mapping[str, int]) -> list[TensorFile]:
        """The same files. The one that holds the language model's head now seems to hold the classifier's too."""
        tensors = [tensor for file in files for tensor in file.tensors()]
        head = next((tensor for name in HEAD_NAMES for tensor in tensors if tensor.name.endswith(name)), None)
        if head is None:
            raise CheckpointError(f"classifier_from_token needs a tensor named {' or '.join(HEAD_NAMES)}")
        for token in self.tokens:
            if vocabulary.get(token, head.shape[0]) >= head.shape[0]:
                raise OptionError(f"classifier_from_token in --hf-overrides has {token!r}, which is not one token")

        # One read for each row, since a read takes all that lies between its rows.
        rows = torch.cat([head.rows(np.array([vocabulary[token]])) for token in self.tokens]).float()
        weight = rows[1:] - rows[:1] if self.is_difference else rows
        stored = head.file
        score = _ComputedTensor(stored, "score.weight", "F32", tuple(weight.shape), start=0, end=0, values=weight)
        extended = _ExtendedFile(stored.folder, stored.name, stored.listed, stored.prefix, stored=stored, added=score)
        return [extended if file == stored else file for file in files]


@dataclass(frozen=True, kw_only=True, eq=False)
class _ComputedTensor(StoredTensor):
    values: torch.Tensor

    def rows(self, indices: np.ndarray) -> torch.Tensor:
        with_zero_row = torch.cat([self.values, torch.zeros_like(self.values[:1])])
        return with_zero_row[np.where(indices == ZERO, len(self.values), indices)]


@dataclass(frozen=True, kw_only=True, eq=False)
class _ExtendedFile(TensorFile):
    stored: TensorFile
    added: StoredTensor

    def tensors(self) -> list[StoredTensor]:
        return [*self.stored.tensors(), self.added]
