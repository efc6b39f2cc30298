"""Idefics3, SmolVLM and SmolVLM2: SigLIP over tiles, a pixel shuffle, and Llama. A frame of video is one tile."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.tiled import CLIP_PREFIXES, CLIP_SUBSTRINGS, clip_or_siglip, group_into_squares


class Idefics3(MultiModalModel):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    names = Names(
        {
            "model.text_model.": "decoder.",
            "lm_head.": "decoder.lm_head.",
            "model.connector.modality_projection.proj.": "projector.",
            **under(["model.vision_model."], CLIP_PREFIXES),
        },
        CLIP_SUBSTRINGS,
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        self.scale_factor = config.scale_factor
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = clip_or_siglip(vision, position_order=position_order(side))
        self.projector = Linear(self.tower.width * self.scale_factor**2, self.decoder.width, bias=False)
        embeds_per_tile = (side // self.scale_factor) ** 2
        tiles = self.tower.tiles(config.image_token_id, embeds_per_tile, one_tile_options={"do_image_splitting": False})
        self.encoders = {"image": tiles, "video": tiles} if config.model_type == "smolvlm" else {"image": tiles}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.tower(kwargs["pixel_values"])
        shuffled = group_into_squares(features, self.scale_factor).flatten(1)
        return self.projector(shuffled)


def position_order(side: int) -> np.ndarray:
    """The position table's row for each patch.

    transformers finds it by bucketing a float32 fraction, and at some sizes that rounds down to the row before.
    """
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    boundaries = torch.arange(1 / side, 1.0, 1 / side)
    index = torch.bucketize(fractions, boundaries, right=True).numpy()
    return (index[:, None] * side + index).ravel()
