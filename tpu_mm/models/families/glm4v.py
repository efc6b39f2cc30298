"""GLM-4V: a tower with a bicubic position table, and a decoder that rotates half of each head.

GLM-OCR's tower has no table, and norms its queries and keys.
A video's frames take the image's placeholder token in the prompt.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor
from torch.nn import functional

from tpu_mm.layers.attention import mrope_axes
from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import LayerNorm, RMSNorm
from tpu_mm.layers.transformer import GatedMLP, LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.base import shared_head_norm
from tpu_mm.models.encoder_inputs.patches import PatchGrid, PositionTable
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import (
    BLOCK_SUBSTRINGS,
    NativeTower,
    patch_shape_of,
    squares_by_channel,
    visual_prefixes,
)

VISUAL_PREFIXES = {
    "post_conv_layernorm.": "tower.patch_norm.",
    "embeddings.position_embedding.": "tower.position_embedding.",
    "post_layernorm.": "post_layernorm.",
    "downsample.": "downsample.",
    "merger.proj.": "projection.",
    "merger.post_projection_norm.": "projection_norm.",
    "merger.": "merger.",
}
HEAD_NORM_SUBSTRINGS = {".attn.q_norm.": (".self_attn.q_norm.",), ".attn.k_norm.": (".self_attn.k_norm.",)}
DRAFT_LAYER = 16  # GLM-OCR's checkpoint has it after the decoder's own, to predict a second token


class Glm4vAdapter(HFAdapter):
    def config(self, companions: Mapping[str, Path]) -> Any:
        """The first release has the decoder's fields at the top, where transformers no longer looks for them."""
        if self.fields.get("text_config"):
            return super().config(companions)
        text = {name: value for name, value in self.fields.items() if name not in ("model_type", "vision_config")}
        top = {name: value for name, value in self.fields.items() if not name.startswith("rope_")}
        return transformers.Glm4vConfig.from_dict(top | {"text_config": text})


class GlmOcrAdapter(HFAdapter):
    def preprocessor(self, config: Any, modality: str) -> Any:
        preprocessor = super().preprocessor(config, modality)
        if modality == "video":
            preprocessor.sample_frames = partial(_sample_frames, preprocessor.sample_frames)
        return preprocessor


def _sample_frames(by_duration: Callable[..., Any], metadata: Any, fps: float | None = None, **options: Any) -> Any:
    """The processor chooses a rate by the video's duration, and ignores one that is asked for."""
    if fps is None:
        return by_duration(metadata, **options)
    frames_apart = max(metadata.fps / fps, 1)
    return np.arange(0, metadata.total_num_frames, frames_apart).astype(int)


class GlmWithTower(MultiModalModel):
    def __init__(
        self, config: Any, layer_config: LayerConfig, *, table: PositionTable | None, patch_norm: bool, merger_size: int
    ) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        rope_axes = mrope_axes(text.rope_parameters.get("mrope_section", [8, 12, 12]))
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)

        self.merge_size = vision.spatial_merge_size
        image = PatchGrid(
            token_id=config.image_token_id,
            patch_shape=patch_shape_of(vision),
            merge_size=self.merge_size,
            table=table,
            size_counts_frames=True,
        )
        self.encoders = {"image": image, "video": replace(image, video=True)}

        out_width = vision.out_hidden_size
        self.tower = NativeTower(image, layer_config, vision, patch_bias=True, patch_norm=patch_norm)
        self.post_layernorm = layer_config.make_norm()
        self.downsample = Linear((layer_config.width, self.merge_size, self.merge_size), out_width)
        self.projection = Linear(out_width, out_width, bias=False)
        self.projection_norm = LayerNorm(out_width, eps=1e-5)
        self.merger = GatedMLP(out_width, merger_size, out_width, act=vision.hidden_act)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.post_layernorm(self.tower(kwargs)[-1])
        hidden = self.downsample(squares_by_channel(features, self.merge_size))
        hidden = functional.gelu(self.projection_norm(self.projection(hidden)))
        return self.merger(hidden)


class Glm4v(GlmWithTower):
    architectures = ("Glm4vForConditionalGeneration",)
    hf_adapter = Glm4vAdapter
    names = Names(visual_prefixes(VISUAL_PREFIXES, nested_on_hub=True), BLOCK_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        layer_config = _tower_layer(
            vision,
            intermediate_size=vision.out_hidden_size,  # the config's intermediate_size is the merger's
            biased="qkv" if vision.attention_bias else "",
            mlp_bias=False,
        )
        table = PositionTable(vision.image_size // vision.patch_size, "bicubic", align_corners=False)
        super().__init__(config, layer_config, table=table, patch_norm=True, merger_size=vision.intermediate_size)


class GlmOcr(GlmWithTower):
    architectures = ("GlmOcrForConditionalGeneration",)
    hf_adapter = GlmOcrAdapter
    names = Names(visual_prefixes(VISUAL_PREFIXES, nested_on_hub=True), BLOCK_SUBSTRINGS | HEAD_NORM_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        layer_config = _tower_layer(
            vision,
            intermediate_size=vision.intermediate_size,
            biased="qkvo" if vision.attention_bias else "",
            mlp_bias=vision.attention_bias,
            head_norm=shared_head_norm(RMSNorm, vision.rms_norm_eps),
        )
        merger_size = vision.out_hidden_size * vision.in_channels
        super().__init__(config, layer_config, table=None, patch_norm=False, merger_size=merger_size)
        if len(self.decoder.layers) <= DRAFT_LAYER:
            self.skipped += (rf"decoder\.layers\.{DRAFT_LAYER}\..*",)


def _tower_layer(vision: Any, **fields: Any) -> LayerConfig:
    return LayerConfig.of_tower(
        width=vision.hidden_size,
        num_heads=vision.num_heads,
        act=vision.hidden_act,
        eps=vision.rms_norm_eps,
        norm_type=RMSNorm,
        gated=True,
        **fields,
    )
