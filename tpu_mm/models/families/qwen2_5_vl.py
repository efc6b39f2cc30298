"""Qwen2.5-VL: most of the tower attends within windows, and a video's positions follow its clock."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tpu_mm.layers.attention import in_sections
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchGrid
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import BLOCK_SPELLINGS, MERGER_NAMES, Merger, NativeTower, patch_of, visual_prefixes


class Qwen25VL(MultiModalModel):
    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    names = Names(visual_prefixes(MERGER_NAMES, nested_on_hub=False), BLOCK_SPELLINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision = config.text_config, config.vision_config
        axes = in_sections(text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.decoder = Decoder(text, config.tie_word_embeddings, axes)

        merge = vision.spatial_merge_size
        window = vision.window_size // merge // vision.patch_size
        image = PatchGrid(config.image_token_id, patch_of(vision), merge, window=window)
        video = replace(
            image, token_id=config.video_token_id, video=True, positions_per_second=vision.tokens_per_second
        )
        self.encoders = {"image": image, "video": video}
        sizes = vision.hidden_size, vision.num_heads, vision.intermediate_size
        shape = LayerConfig.of_tower(*sizes, vision.hidden_act, eps=1e-6, norm_type=RMSNorm, gated=True)
        self.tower = NativeTower(image, shape, vision, unwindowed=vision.fullatt_block_indexes)
        self.merger = Merger(shape.norm(), shape.width * merge**2, vision.out_hidden_size)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs)[-1])
