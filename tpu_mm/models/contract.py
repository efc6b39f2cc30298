"""What the engine asks of a model. The methods on tensors follow vLLM's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.models.attention import KVCache
from tpu_mm.models.decoders.decoder import Decoder
from tpu_mm.models.encoders.encoder import Encoder, Graphs
from tpu_mm.models.encoders.ready import READY, Ready
from tpu_mm.models.names import DECODER, Names
from tpu_mm.models.reader import Reader
from tpu_mm.records.request import Placeholder


class Model(nn.Module):
    """A family's constructor takes transformers' config."""

    architectures: ClassVar[tuple[str, ...]]
    tower_type: ClassVar[str | None] = None  # tells it from a family with the same architecture
    reader: ClassVar[type[Reader]] = Reader
    names: Names
    # Regexes, over our names for them, of published tensors that the model does not need. A part may list more.
    skipped: tuple[str, ...] = (r".*\.rotary_emb\.inv_freq", r"decoder\..*\.attn\.(masked_)?bias")

    decoder: Decoder
    encoders: Mapping[str, Encoder] = {}
    longest_span = 0  # the most tokens that `spans` may put together; 0 for a model that is causal throughout
    labels = 0  # a classifier's; `compute_logits` then scores them

    def get_input_embeddings(self, input_ids: Tensor) -> Tensor:
        return self.decoder.embed(input_ids)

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
        return max((len(rotary.rates) for rotary in self.decoder.variant.rotaries), default=1)

    @property
    def all_names(self) -> Names:
        """The family's, and its decoder's."""
        names, variant = self.names, self.decoder.variant
        transposed, by_head = names.transposed + variant.transposed, names.by_head + variant.by_head
        return replace(names, transposed=transposed, by_head=by_head, decoder_spellings=variant.spellings)

    @property
    def row_width(self) -> int:
        """Of the embedding pool."""
        return self.decoder.width

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """A prompt's [axes, tokens]. Text resumes after the largest position of an item that has its own."""
        positions = np.tile(np.arange(length, dtype=np.int32), (self.position_axes, 1))
        for each in placeholders:
            if (own := each.item.positions) is not None:
                positions[:, each.start : each.end] = positions[0, each.start] + own
                positions[:, each.end :] += own.max() + 1 - own.shape[1]
        return positions

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """A number for each token of a prompt. Tokens that share one above 0 see each other in both directions."""
        return np.zeros_like(token_ids)

    def graph_inputs(self, name: str) -> Graphs:
        """Of the encode graphs that are named for a modality, or for ready embeddings."""
        return Ready(self.row_width) if name == READY else self.encoders[name]

    def drop_towers(self) -> None:
        """For an engine that takes no media: only the decoder is read and held."""
        for name in {name.partition(".")[0] for name, _ in self.named_parameters() if not name.startswith(DECODER)}:
            delattr(self, name)
        self.skipped += (rf"(?!{DECODER}).*",)


class MultiModalModel(Model):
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
        rows = multimodal_embeddings[:, : self.decoder.width]  # any more is for `forward`
        return self.merge_rows(super().get_input_embeddings(input_ids), rows, is_multimodal)

    def merge_rows(self, text: Tensor, rows: Tensor, is_multimodal: Tensor) -> Tensor:
        return torch.where(is_multimodal[:, None], rows, text)
