"""What the engine asks of a model. The methods on tensors follow vLLM's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.models.attention import KVCache
from tpu_mm.models.decoders.llama import Decoder
from tpu_mm.models.names import Names
from tpu_mm.records.request import TEXT, Piece, Placeholder, Span

Arrays = Mapping[str, np.ndarray]
Shapes = dict[str, tuple[tuple[int, ...], str]]  # each kwarg's shape and dtype

SEGMENT_IDS = "segment_ids"  # a kwarg that the runner fills in, if it is declared: a number for each piece in the batch


class Encoder(ABC):
    """What the host must know about one modality, in NumPy. Sizes are in rows: the embeddings that come out."""

    token_id: int  # the placeholder

    @abstractmethod
    def shapes(self, rows: int) -> Shapes:
        """The kwargs of `get_multimodal_embeddings` that yield so many rows."""

    @abstractmethod
    def patches(self, rows: int) -> int:
        """The length of the tower's input that yields so many rows. The memory plan needs it."""

    @abstractmethod
    def buckets(self, options: Mapping[str, Any], batch_rows: int) -> list[int]:
        """Ascending. The last holds any piece that these processor options allow, and `batch_rows` if it can."""

    @abstractmethod
    def split(self, processed: Arrays) -> list[Piece]:
        """One item's processor output, as pieces that encode independently."""

    def options(self, processor: Any, given: Mapping[str, Any], most_rows: int) -> dict[str, Any]:
        """For this modality's processor. Where the size is free and not given, a piece gets at most `most_rows`."""
        return dict(given)

    def gather(self, token_ids: np.ndarray, processed: Arrays) -> np.ndarray:
        """For each token that the processor expanded one placeholder to: its row, or TEXT."""
        embedded = token_ids == self.token_id
        return np.where(embedded, embedded.cumsum() - 1, TEXT)

    def grid(self, processed: Arrays) -> tuple[int, ...]:
        return ()


class Model(nn.Module):
    """A family's constructor takes transformers' config."""

    architectures: ClassVar[tuple[str, ...]]
    names: ClassVar[Names]
    # Regexes, over our names for them, of published tensors that the model does not need.
    skipped: tuple[str, ...] = (r".*\.rotary_emb\.inv_freq",)

    decoder: Decoder
    encoders: Mapping[str, Encoder] = {}

    def get_input_embeddings(self, input_ids: Tensor) -> Tensor:
        return self.decoder.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,  # [tokens]
        positions: Tensor,  # [axes, tokens]
        kv: KVCache,
        inputs_embeds: Tensor | None = None,
        *,
        multimodal_embeddings: Tensor | None = None,  # these two are for families that add features inside the layers
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        x = self.get_input_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        return self.decoder(x, positions, kv)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    @property
    def position_axes(self) -> int:
        return len(self.decoder.rotary.sections)

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """A prompt's [axes, tokens]."""
        return np.tile(np.arange(length, dtype=np.int32), (self.position_axes, 1))

    def unsplittable(self, length: int, placeholders: Sequence[Placeholder]) -> list[Span]:
        """The spans of a prompt that must run in one chunk."""
        return []


class MultiModalModel(Model):
    @property
    def row_width(self) -> int:
        """Of the embedding pool."""
        return self.decoder.width

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        """[rows, row_width], from kwargs in one encoder's shapes."""
        raise NotImplementedError

    def get_input_embeddings(
        self,
        input_ids: Tensor,  # [tokens]
        multimodal_embeddings: Tensor | None = None,  # [tokens, row_width], gathered from the pool
        *,
        is_multimodal: Tensor | None = None,  # [tokens]
        do_language_embed_multimodal: bool = True,
    ) -> Tensor:
        """Merges by the mask, never by token id: a model may generate its own placeholder, and a user may type one."""
        if multimodal_embeddings is None:
            return super().get_input_embeddings(input_ids)
        if is_multimodal is None:
            raise ValueError("multimodal_embeddings needs is_multimodal, the mask of the positions that take them")
        if not do_language_embed_multimodal:
            input_ids = torch.where(is_multimodal, torch.zeros_like(input_ids), input_ids)
        return torch.where(is_multimodal[:, None], multimodal_embeddings, super().get_input_embeddings(input_ids))
