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
from tpu_mm.models.towers.tiled import clip_or_siglip, llava_names, squares
from tpu_mm.request import TEXT, Placeholder

PROJECTION = "mm_input_projection_weight"


class Gemma3(MultiModalModel):
    architectures = ("Gemma3ForConditionalGeneration",)
    names = replace(
        llava_names({PROJECTION: "projector.weight", "mm_soft_emb_norm.": "norm."}), transposed=(PROJECTION,)
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, self.longest_span = config.vision_config, config.mm_tokens_per_image
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = clip_or_siglip(vision)
        self.pooled = self.tower.tile.side // math.isqrt(config.mm_tokens_per_image)
        self.norm = GemmaNorm(self.tower.width, vision.layer_norm_eps)
        self.projector = Linear(self.tower.width, self.decoder.width, bias=False)
        one_tile = {"do_pan_and_scan": False}
        self.encoders = {
            "image": self.tower.tiles(config.image_token_id, config.mm_tokens_per_image, one_tile=one_tile)
        }

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.norm(squares(self.tower(kwargs["pixel_values"]), self.pooled).mean(1)))

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """One for each image, and for each of its crops."""
        embedded = np.zeros(len(token_ids), np.int32)
        for each in placeholders:
            embedded[each.start : each.end] = each.item.gather != TEXT
        return embedded * (np.diff(embedded, prepend=0) == 1).cumsum()
