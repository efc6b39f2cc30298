"""LLaVA-1.5: one tile through CLIP or SigLIP, an MLP, and a text model."""

from typing import Any

from torch import Tensor

from tpu_mm.layers.transformer import llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.towers.tiled import llava_names, llava_tower


class Llava(MultiModalModel):
    architectures = ("LlavaForConditionalGeneration",)
    names = llava_names({"linear_": "projector.fc"})

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = llava_tower(config)
        self.projector = llava_projector(config, self.tower.width)
        self.encoders = {"image": self.tower.tiles(config.image_token_id, self.tower.rows)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.tower(kwargs["pixel_values"])  # [tiles, patches, width]
        return self.projector(features.flatten(0, 1))
