"""Llama 3.2 Vision: an image is one token, and some layers cross-attend to its tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.padded_tiles import ASPECT_RATIO_IDS, TILE_MASK, PaddedTiles
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.mllama import MLLAMA_PREFIXES, MLLAMA_SUBSTRINGS, MllamaTower
from tpu_mm.request import Placeholder, SeenItems


class MllamaAdapter(HFAdapter):
    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, text, **arguments)
        processed["input_ids"] = processed["input_ids"][:1]  # without the BOS that follows it
        return processed

    def frame_text(self, processor: Any, text: str) -> str:
        """A text with no BOS gets one after the images that it starts with, even if the tokenizer adds one too."""
        (framed,) = processor.prepare_inputs_layout(text=[text])[1]
        return str(framed)


class Mllama(MultiModalModel):
    architectures = ("MllamaForConditionalGeneration",)
    hf_adapter = MllamaAdapter
    names = Names(
        llava_prefixes({"": "projector."}) | under(["vision_model.", "model.vision_model."], MLLAMA_PREFIXES),
        MLLAMA_SUBSTRINGS,
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, tied=False)
        self.tower = MllamaTower(config.vision_config)
        self.projector = Linear(self.tower.width, self.decoder.width)
        tile = self.tower.tile
        image = PaddedTiles(
            token_id=config.image_token_id,
            tile_shape=(tile.channels, tile.size, tile.size),
            num_tiles=self.tower.num_tiles,
            embeds_per_tile=self.tower.rows,
        )
        self.encoders = {"image": image}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.tower(kwargs["pixel_values"], kwargs[ASPECT_RATIO_IDS], kwargs[TILE_MASK])
        return self.projector(features.flatten(0, 2))

    def seen_items(self, length: int, placeholders: Sequence[Placeholder]) -> SeenItems:
        """A token sees the real tiles of the latest image, or run of adjacent images.

        Those before the first image see all of every image: transformers masks nothing where it would mask all.
        """
        seen = super().seen_items(length, placeholders)
        for index, placeholder in enumerate(placeholders):
            if index == 0 or placeholders[index - 1].end < placeholder.start:
                seen.first_item[placeholder.start :] = index
            seen.end_item[placeholder.start :] = index + 1
        seen.sees_padding[placeholders[0].start :] = 0
        return seen
