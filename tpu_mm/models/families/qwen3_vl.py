"""Qwen3-VL: some of the tower's layers also feed the decoder's first ones, so a pool row has a part for each."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import KVCache, in_turns
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchGrid, PositionTable
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import BLOCK_SPELLINGS, Merger, NativeTower, patch_of, visual_prefixes

VISUAL = {"pos_embed.": "tower.position_embedding.", "merger.": "merger.", "deepstack_merger_list.": "side_mergers."}


class Qwen3VL(MultiModalModel):
    architectures = ("Qwen3VLForConditionalGeneration",)
    names = Names(visual_prefixes(VISUAL, nested_on_hub=True), BLOCK_SPELLINGS | {".linear_fc": (".fc",)})

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision = config.text_config, config.vision_config
        axes = in_turns(text.rope_parameters.get("mrope_section", [24, 20, 20]), text.head_dim // 2)
        self.decoder = Decoder(text, config.tie_word_embeddings, axes)

        table = PositionTable(math.isqrt(vision.num_position_embeddings), "bilinear", align_corners=True)
        image = PatchGrid(config.image_token_id, patch_of(vision), vision.spatial_merge_size, table)
        video = replace(image, token_id=config.video_token_id, video=True, size_counts_frames=True)
        # The processor gives each time step a timestamp and brackets of its own.
        self.encoders = {"image": image, "video": replace(video, swallows=("<|vision_start|>", "<|vision_end|>"))}
        shape = LayerConfig.of_tower(
            vision.hidden_size, vision.num_heads, vision.intermediate_size, vision.hidden_act, eps=1e-6
        )
        self.tower = NativeTower(image, shape, vision, patch_bias=True)
        square, self.side_layers = shape.width * image.merge**2, list(vision.deepstack_visual_indexes)
        self.merger = Merger(shape.norm(), square, vision.out_hidden_size)
        self.side_mergers = nn.ModuleList(
            Merger(LayerNorm(square, shape.eps), square, vision.out_hidden_size) for _ in self.side_layers
        )

    @property
    def row_width(self) -> int:
        return (1 + len(self.side_layers)) * self.decoder.width

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.tower(kwargs)
        sides = [
            self.side_mergers[self.side_layers.index(layer)](states[layer + 1]) for layer in sorted(self.side_layers)
        ]
        return torch.cat([self.merger(states[-1]), *sides], dim=-1)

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
            return super().forward(input_ids, positions, kv, inputs_embeds)
        rows = torch.where(is_multimodal[:, None], multimodal_embeddings, torch.zeros_like(multimodal_embeddings))
        return self.decoder(inputs_embeds, positions, kv, rows.split(self.decoder.width, dim=-1)[1:])
