"""Qwen2-VL: a rotary tower at native resolution, and a decoder with positions in time, height and width."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tpu_mm.layers.attention import in_sections
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchGrid
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import BLOCK_SPELLINGS, MERGER_NAMES, Merger, NativeTower, patch_of, visual_prefixes


class Qwen2VL(MultiModalModel):
    architectures = ("Qwen2VLForConditionalGeneration",)
    names = Names(visual_prefixes(MERGER_NAMES, nested_on_hub=False), BLOCK_SPELLINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision = config.text_config, config.vision_config
        axes = in_sections(text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.decoder = Decoder(text, config.tie_word_embeddings, axes)

        image = PatchGrid(config.image_token_id, patch_of(vision), vision.spatial_merge_size)
        self.encoders = {"image": image, "video": replace(image, token_id=config.video_token_id, video=True)}
        width = vision.embed_dim
        shape = LayerConfig.of_tower(
            width, vision.num_heads, int(width * vision.mlp_ratio), vision.hidden_act, eps=1e-6
        )
        self.tower = NativeTower(image, shape, vision)
        self.merger = Merger(shape.norm(), width * image.merge**2, vision.hidden_size)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs)[-1])
