"""Idefics3, SmolVLM and SmolVLM2: SigLIP over tiles, a pixel shuffle, and Llama. A frame of video is one tile."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.models.attention import within_tiles
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.decoders.llama import Decoder
from tpu_mm.models.encoders.tiles import Tiles
from tpu_mm.models.layers import LayerNorm, Linear
from tpu_mm.models.names import Names
from tpu_mm.models.towers.vit import TileEmbeddings, Vit, VitShape


class Idefics3(MultiModalModel):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    names = Names(
        {
            "model.text_model.": "decoder.",
            "lm_head.": "decoder.lm_head.",
            "model.vision_model.": "",
            "model.connector.modality_projection.proj.": "projector.",
        },
        {".out_proj.": (".o_proj.",)},
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, self.shuffle = config.vision_config, config.scale_factor
        self.side = vision.image_size // vision.patch_size
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.embeddings = TileEmbeddings(vision, class_token=False, bias=True, order=position_order(self.side))
        self.encoder = Vit(VitShape.from_config(vision), vision.num_hidden_layers)
        self.post_layernorm = LayerNorm(vision.hidden_size, vision.layer_norm_eps)
        self.projector = Linear(vision.hidden_size * self.shuffle**2, self.decoder.width, bias=False)
        tile = (vision.num_channels, vision.image_size, vision.image_size)
        rows = (self.side // self.shuffle) ** 2
        tiles = Tiles(config.image_token_id, tile, self.side**2, rows, one_tile={"do_image_splitting": False})
        self.encoders = {"image": tiles, "video": tiles} if config.model_type == "smolvlm" else {"image": tiles}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        x = self.post_layernorm(self.encoder(self.embeddings(kwargs["pixel_values"]), within_tiles)[-1])
        squares = self.side // self.shuffle
        x = x.reshape(len(x), squares, self.shuffle, squares, -1).transpose(2, 3)
        return self.projector(x.flatten(3).flatten(0, 2))


def position_order(side: int) -> np.ndarray:
    """transformers finds a patch's position by bucketing a float32 fraction, and at some sizes that rounds down."""
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    index = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True).numpy()
    return (index[:, None] * side + index).ravel()
