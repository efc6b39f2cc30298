"""Gemma 3: SigLIP, pooled to a few tokens that see each other in both directions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import GemmaNorm
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.spans import runs_of_embeddings
from tpu_mm.models.towers.tiled import clip_or_siglip, group_into_squares, llava_names
from tpu_mm.request import Placeholder

PROJECTION = "mm_input_projection_weight"


class Gemma3(MultiModalModel):
    architectures = ("Gemma3ForConditionalGeneration",)
    names = replace(
        llava_names({PROJECTION: "projector.weight", "mm_soft_emb_norm.": "norm."}), transposed=(PROJECTION,)
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        embeds_per_tile = config.mm_tokens_per_image
        self.max_span_tokens = embeds_per_tile
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = clip_or_siglip(vision)
        self.pooling_size = self.tower.tile.side // math.isqrt(embeds_per_tile)
        self.norm = GemmaNorm(self.tower.width, vision.layer_norm_eps)
        self.projector = Linear(self.tower.width, self.decoder.width, bias=False)
        image = self.tower.tiles(config.image_token_id, embeds_per_tile, one_tile_options={"do_pan_and_scan": False})
        self.encoders = {"image": image}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.tower(kwargs["pixel_values"])
        pooled = group_into_squares(features, self.pooling_size).mean(1)
        return self.projector(self.norm(pooled))

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """Each run of embeddings is a span: one for an image, and one for each of its crops."""
        return runs_of_embeddings(len(token_ids), placeholders)
