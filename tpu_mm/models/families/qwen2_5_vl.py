"""Qwen2.5-VL: most of the tower attends within windows, and a video's positions follow its timestamps."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tpu_mm.layers.attention import mrope_axes
from tpu_mm.layers.norms import RMSNorm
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


class Qwen25VL(MultiModalModel):
    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    names = Names(visual_prefixes(MERGER_PREFIXES, nested_on_hub=False), BLOCK_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        rope_axes = mrope_axes(text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)

        merge_size = vision.spatial_merge_size
        image = PatchGrid(
            token_id=config.image_token_id,
            patch_shape=patch_shape_of(vision),
            merge_size=merge_size,
            window=vision.window_size // merge_size // vision.patch_size,
        )
        video = replace(
            image, token_id=config.video_token_id, video=True, positions_per_second=vision.tokens_per_second
        )
        self.encoders = {"image": image, "video": video}

        layer_config = LayerConfig.of_tower(
            width=vision.hidden_size,
            num_heads=vision.num_heads,
            intermediate_size=vision.intermediate_size,
            act=vision.hidden_act,
            eps=1e-6,
            norm_type=RMSNorm,
            gated=True,
        )
        self.tower = NativeTower(image, layer_config, vision, full_attention_layers=vision.fullatt_block_indexes)
        self.merger = PatchMerger(layer_config.make_norm(), layer_config.width * merge_size**2, vision.out_hidden_size)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs)[-1])
