"""GLM-4V: a tower with a bicubic position table, and a decoder that turns half of each head. Frames stand in the
prompt as images do."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from torch.nn import functional

from tpu_mm.layers.attention import in_sections
from tpu_mm.layers.linear import GatedMLP, Linear
from tpu_mm.layers.norms import LayerNorm, RMSNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchGrid, PositionTable
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import BLOCK_SPELLINGS, NativeTower, patch_of, visual_prefixes

VISUAL = {
    "post_conv_layernorm.": "tower.patch_norm.",
    "embeddings.position_embedding.": "tower.position_embedding.",
    "post_layernorm.": "post_layernorm.",
    "downsample.": "downsample.",
    "merger.proj.": "projection.",
    "merger.post_projection_norm.": "projection_norm.",
    "merger.": "merger.",
}


class Glm4vAdapter(HFAdapter):
    def config(self, companions: Mapping[str, Path]) -> Any:
        """The first release has the decoder's fields at the top, where transformers no longer looks for them."""
        if self.fields.get("text_config"):
            return super().config(companions)
        text = {name: value for name, value in self.fields.items() if name not in ("model_type", "vision_config")}
        top = {name: value for name, value in self.fields.items() if not name.startswith("rope_")}
        return transformers.Glm4vConfig.from_dict(top | {"text_config": text})


class Glm4v(MultiModalModel):
    architectures = ("Glm4vForConditionalGeneration",)
    hf_adapter = Glm4vAdapter
    names = Names(visual_prefixes(VISUAL, nested_on_hub=True), BLOCK_SPELLINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision = config.text_config, config.vision_config
        axes = in_sections(text.rope_parameters.get("mrope_section", [8, 12, 12]))
        self.decoder = Decoder(text, config.tie_word_embeddings, axes)

        self.merge, width = vision.spatial_merge_size, vision.out_hidden_size
        table = PositionTable(vision.image_size // vision.patch_size, "bicubic", align_corners=False)
        image = PatchGrid(config.image_token_id, patch_of(vision), self.merge, table, size_counts_frames=True)
        self.encoders = {"image": image, "video": replace(image, video=True)}
        sizes, biased = (vision.hidden_size, vision.num_heads, width), "qkv" if vision.attention_bias else ""
        shape = LayerConfig.of_tower(
            *sizes, vision.hidden_act, vision.rms_norm_eps, biased=biased, mlp_bias=False, norm_type=RMSNorm, gated=True
        )
        self.tower = NativeTower(image, shape, vision, patch_bias=True, patch_norm=True)
        self.post_layernorm = shape.norm()
        self.downsample = Linear((shape.width, self.merge, self.merge), width)
        self.projection, self.projection_norm = Linear(width, width, bias=False), LayerNorm(width, 1e-5)
        self.merger = GatedMLP(width, vision.intermediate_size, width, vision.hidden_act)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        squares = self.post_layernorm(self.tower(kwargs)[-1]).unflatten(0, (-1, self.merge**2))
        x = self.downsample(squares.transpose(1, 2).flatten(1))
        return self.merger(functional.gelu(self.projection_norm(self.projection(x))))
