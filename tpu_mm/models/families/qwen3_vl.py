"""Qwen3-VL: some of the tower's layers also feed the decoder's first layers, which is called DeepStack.

So an embedding in the encoder cache has one part for the decoder's input, and one more for each of those layers.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.layers.attention import interleaved_mrope_axes
from tpu_mm.layers.kv_cache import KVCache
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import Brackets
from tpu_mm.models.encoder_inputs.patches import PatchGrid, PositionTable
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import BLOCK_SUBSTRINGS, NativeTower, PatchMerger, patch_shape_of, visual_prefixes

VISUAL_PREFIXES = {
    "pos_embed.": "tower.position_embedding.",
    "merger.": "merger.",
    "deepstack_merger_list.": "side_mergers.",
}


class Qwen3VL(MultiModalModel):
    architectures = ("Qwen3VLForConditionalGeneration",)
    names = Names(visual_prefixes(VISUAL_PREFIXES, nested_on_hub=True), BLOCK_SUBSTRINGS | {".linear_fc": (".fc",)})

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        rope_axes = interleaved_mrope_axes(text.rope_parameters.get("mrope_section", [24, 20, 20]), text.head_dim // 2)
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)

        image = PatchGrid(
            token_id=config.image_token_id,
            patch_shape=patch_shape_of(vision),
            merge_size=vision.spatial_merge_size,
            table=PositionTable(math.isqrt(vision.num_position_embeddings), "bilinear", align_corners=True),
        )
        video = replace(
            image,
            token_id=config.video_token_id,
            video=True,
            size_counts_frames=True,
            # The processor gives each time step a timestamp and brackets of its own.
            replaced_brackets=Brackets("<|vision_start|>", "<|vision_end|>"),
        )
        self.encoders = {"image": image, "video": video}

        layer_config = LayerConfig.of_tower(
            width=vision.hidden_size,
            num_heads=vision.num_heads,
            intermediate_size=vision.intermediate_size,
            act=vision.hidden_act,
            eps=1e-6,
        )
        square_width = layer_config.width * image.merge_size**2
        self.tower = NativeTower(image, layer_config, vision, patch_bias=True)
        self.merger = PatchMerger(layer_config.make_norm(), square_width, vision.out_hidden_size)
        self.deepstack_layers = list(vision.deepstack_visual_indexes)
        self.side_mergers = nn.ModuleList(  # one for each of those layers
            PatchMerger(LayerNorm(square_width, layer_config.eps), square_width, vision.out_hidden_size)
            for _ in self.deepstack_layers
        )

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
