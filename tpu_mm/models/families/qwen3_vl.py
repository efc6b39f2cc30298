"""Qwen3-VL: some of the tower's layers also feed the decoder's first layers, which is called DeepStack.

So an embedding in the encoder cache has one part for the decoder's input, and one more for each of those layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import interleaved_mrope_axes
from tpu_mm.layers.kv_cache import KVCache
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import visual_prefixes
from tpu_mm.models.towers.qwen3 import VISUAL_PREFIXES, VISUAL_SUBSTRINGS, qwen3_encoders, qwen3_merger, qwen3_tower

DEEPSTACK_PREFIXES = {"deepstack_merger_list.": "side_mergers."}


class Qwen3VL(MultiModalModel):
    architectures = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
    names = Names(visual_prefixes(VISUAL_PREFIXES | DEEPSTACK_PREFIXES, nested_on_hub=True), VISUAL_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        rope_axes = interleaved_mrope_axes(text.rope_parameters.get("mrope_section", [24, 20, 20]), text.head_dim // 2)
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)
        self.encoders = qwen3_encoders(config)
        self.tower = qwen3_tower(config)
        self.merger = qwen3_merger(config)
        self.deepstack_layers = list(config.vision_config.deepstack_visual_indexes)
        self.side_mergers = nn.ModuleList(qwen3_merger(config, norm_covers_square=True) for _ in self.deepstack_layers)

    @property
    def embeds_width(self) -> int:
        return (1 + len(self.deepstack_layers)) * self.decoder.width

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.tower(kwargs)
        deepstack_embeds = []
        for layer in sorted(self.deepstack_layers):
            merger = self.side_mergers[self.deepstack_layers.index(layer)]
            deepstack_embeds.append(merger(states[layer + 1]))
        return torch.cat([self.merger(states[-1]), *deepstack_embeds], dim=-1)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        kv: KVCache,
        inputs_embeds: Tensor | None = None,
        *,
        multimodal_embeddings: Tensor | None = None,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        if inputs_embeds is None or multimodal_embeddings is None or is_multimodal is None:
            return super().forward(input_ids, positions, kv, inputs_embeds=inputs_embeds)
        masked = torch.where(is_multimodal[:, None], multimodal_embeddings, torch.zeros_like(multimodal_embeddings))
        deepstack_embeds = masked.split(self.decoder.width, dim=-1)[1:]  # the first part is in `inputs_embeds`
        return self.decoder(inputs_embeds, positions, kv, additions=deepstack_embeds)
