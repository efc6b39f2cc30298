"""Idefics3, SmolVLM and SmolVLM2: SigLIP over tiles, a pixel shuffle, and Llama. A frame of video is one tile."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.tiled import CLIP_PARTS, CLIP_SPELLINGS, clip_or_siglip, squares


class Idefics3(MultiModalModel):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    names = Names(
        {
            "model.text_model.": "decoder.",
            "lm_head.": "decoder.lm_head.",
            "model.connector.modality_projection.proj.": "projector.",
            **under(("model.vision_model.",), CLIP_PARTS),
        },
        CLIP_SPELLINGS,
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, self.shuffle = config.vision_config, config.scale_factor
        side = vision.image_size // vision.patch_size
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = clip_or_siglip(vision, position_order=position_order(side))
        self.projector = Linear(self.tower.width * self.shuffle**2, self.decoder.width, bias=False)
        rows, one_tile = (side // self.shuffle) ** 2, {"do_image_splitting": False}
        tiles = self.tower.tiles(config.image_token_id, rows, one_tile=one_tile)
        self.encoders = {"image": tiles, "video": tiles} if config.model_type == "smolvlm" else {"image": tiles}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(squares(self.tower(kwargs["pixel_values"]), self.shuffle).flatten(1))


def position_order(side: int) -> np.ndarray:
    """transformers finds a patch's position by bucketing a float32 fraction, and at some sizes that rounds down."""
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    index = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True).numpy()
    return (index[:, None] * side + index).ravel()
