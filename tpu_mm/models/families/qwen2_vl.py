"""Qwen2-VL: a rotary tower at native resolution, and a decoder with positions in time, height and width."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tpu_mm.layers.attention import mrope_axes
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchGrid
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import (
    BLOCK_SUBSTRINGS,
    MERGER_PREFIXES,
    NativeTower,
    PatchMerger,
    patch_shape_of,
    visual_prefixes,
)


class Qwen2VL(MultiModalModel):
    architectures = ("Qwen2VLForConditionalGeneration",)
    names = Names(visual_prefixes(MERGER_PREFIXES, nested_on_hub=False), BLOCK_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        rope_axes = mrope_axes(text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)

        merge_size = vision.spatial_merge_size
        image = PatchGrid(token_id=config.image_token_id, patch_shape=patch_shape_of(vision), merge_size=merge_size)
        video = replace(image, token_id=config.video_token_id, video=True)
        self.encoders = {"image": image, "video": video}

        layer_config = LayerConfig.of_tower(
            width=vision.embed_dim,
            num_heads=vision.num_heads,
            intermediate_size=int(vision.embed_dim * vision.mlp_ratio),
            act=vision.hidden_act,
            eps=1e-6,
        )
        self.tower = NativeTower(image, layer_config, vision)
        self.merger = PatchMerger(layer_config.make_norm(), layer_config.width * merge_size**2, vision.hidden_size)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs)[-1])
