"""Qwen2-VL on images: a rotary tower at native resolution, and a decoder with positions in time, height and width."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.models.attention import within_segments
from tpu_mm.models.contract import SEGMENT_IDS, MultiModalModel
from tpu_mm.models.decoders.llama import Decoder
from tpu_mm.models.encoders import PackedPatches
from tpu_mm.models.layers import MLP, LayerNorm, Linear
from tpu_mm.models.names import Names
from tpu_mm.models.rotary import Rotary, frequencies
from tpu_mm.models.towers.vit import Vit, VitShape
from tpu_mm.records.request import Placeholder

TOWER_EPS = 1e-6
DEFAULT_SECTIONS = [16, 24, 24]
TOWER_NAMES = {
    "patch_embed.proj.": "patch_embedding.",
    "blocks.": "encoder.layers.",
    "merger.ln_q.": "post_layernorm.",
    "merger.mlp.0.": "projector.fc1.",
    "merger.mlp.2.": "projector.fc2.",
}


class Qwen2VL(MultiModalModel):
    architectures = ("Qwen2VLForConditionalGeneration",)
    names = Names(
        {
            "model.": "decoder.",
            "lm_head.": "decoder.lm_head.",
            **{"visual." + theirs: ours for theirs, ours in TOWER_NAMES.items()},
            # As releases of save_pretrained write them:
            "model.language_model.": "decoder.",
            **{"model.visual." + theirs: ours for theirs, ours in TOWER_NAMES.items()},
        },
        {
            ".norm1.": (".layer_norm1.",),
            ".norm2.": (".layer_norm2.",),
            ".attn.qkv.": (".self_attn.q_proj.", ".self_attn.k_proj.", ".self_attn.v_proj."),
            ".attn.proj.": (".self_attn.o_proj.",),
        },
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision = config.text_config, config.vision_config
        sections = text.rope_parameters.get("mrope_section", DEFAULT_SECTIONS)
        self.decoder = Decoder(text, config.tie_word_embeddings, sections)

        width, merge = vision.embed_dim, vision.spatial_merge_size
        window = (vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
        shape = VitShape(width, vision.num_heads, int(width * vision.mlp_ratio), vision.hidden_act, TOWER_EPS)
        rates = frequencies(width // vision.num_heads // 2, vision.rope_parameters["rope_theta"])
        self.patch_rotary = Rotary((rates, rates))
        self.patch_embedding = Linear(window, width, bias=False)
        self.encoder = Vit(shape, vision.depth)
        self.post_layernorm = LayerNorm(width, TOWER_EPS)
        self.merged_width = width * merge**2
        self.projector = MLP(self.merged_width, self.merged_width, vision.hidden_size, "gelu")
        self.encoders = {"image": PackedPatches(config.image_token_id, vision.patch_size, math.prod(window), merge)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        x = self.patch_embedding(kwargs["pixel_values"].to(self.patch_embedding.weight.dtype))
        angles = self.patch_rotary.angles(kwargs["patch_positions"].T)
        x = self.encoder(x[None], within_segments(kwargs[SEGMENT_IDS]), angles)[-1]
        return self.projector(self.post_layernorm(x).reshape(-1, self.merged_width))

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """An image's rows take their place in its grid, and text resumes after the largest."""
        positions = super().positions(length, placeholders)
        for each in placeholders:
            first, grid = positions[0, each.start], each.item.grid
            positions[:, each.start : each.end] = first + np.indices(grid).reshape(3, -1)
            positions[:, each.end :] -= math.prod(grid) - max(grid)
        return positions
