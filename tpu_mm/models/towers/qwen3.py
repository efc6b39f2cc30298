"""Qwen3-VL's tower, merger and encoder inputs, which Qwen3.5 also has."""

import math
from dataclasses import replace
from typing import Any

from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.encoder_inputs.base import Brackets
from tpu_mm.models.encoder_inputs.patches import PatchGrid, PositionTable
from tpu_mm.models.towers.native import BLOCK_SUBSTRINGS, NativeTower, PatchMerger, patch_shape_of

# For a model that calls these parts `tower` and `merger`.
VISUAL_PREFIXES = {"pos_embed.": "tower.position_embedding.", "merger.": "merger."}
VISUAL_SUBSTRINGS = BLOCK_SUBSTRINGS | {".linear_fc": (".fc",)}
NORM_EPS = 1e-6


def qwen3_encoders(config: Any) -> dict[str, PatchGrid]:
    """By modality."""
    vision = config.vision_config
    image = PatchGrid(
        token_id=config.image_token_id,
        patch_shape=patch_shape_of(vision),
        merge_size=vision.spatial_merge_size,
        table=PositionTable(math.isqrt(vision.num_position_embeddings), "bilinear", align_corners=True),
    )
    video = replace(
        image,
        token_id=config.video_token_id,
        video=True,
        size_counts_frames=True,
        # The processor gives each time step a timestamp and brackets of its own.
        replaced_brackets=Brackets("<|vision_start|>", "<|vision_end|>"),
    )
    return {"image": image, "video": video}


def qwen3_tower(config: Any) -> NativeTower:
    vision = config.vision_config
    layer_config = LayerConfig.of_tower(
        width=vision.hidden_size,
        num_heads=vision.num_heads,
        intermediate_size=vision.intermediate_size,
        act=vision.hidden_act,
        eps=NORM_EPS,
    )
    return NativeTower(qwen3_encoders(config)["image"], layer_config, vision, patch_bias=True)


def qwen3_merger(config: Any, norm_covers_square: bool = False) -> PatchMerger:
    """Its norm covers one patch, or else the square of patches that it merges."""
    vision = config.vision_config
    square_width = vision.hidden_size * vision.spatial_merge_size**2
    norm = LayerNorm(square_width if norm_covers_square else vision.hidden_size, NORM_EPS)
    return PatchMerger(norm, square_width, vision.out_hidden_size)
