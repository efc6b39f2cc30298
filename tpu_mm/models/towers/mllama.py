"""Llama 3.2 Vision's tower: CLIP's, over all of an image's tiles at once, and then a few gated layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tpu_mm.layers.attention import Attend, within_tiles
from tpu_mm.layers.gates import TanhGate
from tpu_mm.layers.linear import Embedding, parameter
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig, LayerStack
from tpu_mm.models.towers.tiled import Tile, TileTower

ROW_MULTIPLE = 8  # a tile is padded to it with rows of zeros, which its patches attend to
OUTER_NORM_EPS = 1e-5  # the two norms outside the layers ignore the config's
HIDDEN_SCORE = -(2.0**30)

MLLAMA_PREFIXES = {
    "": "tower.",
    "gated_positional_embedding.embedding": "tower.position_embedding.weight",
    "gated_positional_embedding.gate": "tower.position_gate",
    "gated_positional_embedding.tile_embedding.": "tower.tile_position_embedding.",
    "layernorm_pre.": "tower.pre_norm.",
    "layernorm_post.": "tower.post_norm.",
    "transformer.": "tower.encoder.",
}
MLLAMA_SUBSTRINGS = {
    ".input_layernorm.": (".layer_norm1.",),
    ".post_attention_layernorm.": (".layer_norm2.",),
    ".gate_attn": (".last1.gate",),
    ".gate_ffn": (".last2.gate",),
}


class TileEmbedding(TanhGate):
    """A vector for each tile, by how the image's tiles are arranged."""

    def __init__(self, num_arrangements: int, num_tiles: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.embedding = Embedding(num_arrangements, num_tiles * width)

    def forward(self, aspect_ratio_ids: Tensor) -> Tensor:
        """[images, tiles, 1, width]"""
        return super().forward(self.embedding(aspect_ratio_ids)).unflatten(1, (-1, 1, self.width))


class MllamaTower(TileTower):
    def __init__(self, vision: Any) -> None:
        width = vision.hidden_size
        layer_config = LayerConfig.of_tower(
            width=width,
            num_heads=vision.attention_heads,
            intermediate_size=vision.intermediate_size,
            act=vision.hidden_act,
            eps=vision.norm_eps,
            biased="",
        )
        tile = Tile(vision.num_channels, vision.image_size, vision.patch_size)
        super().__init__(layer_config, tile, vision.num_hidden_layers, class_token=True, like_clip=True)
        self.num_tiles = vision.max_num_tiles
        self.intermediate_layers = vision.intermediate_layers_indices
        self.width = width * (1 + len(self.intermediate_layers))
        self.pre_norm = LayerNorm(width, OUTER_NORM_EPS)
        self.post_norm = LayerNorm(width, OUTER_NORM_EPS)

        num_arrangements = vision.max_aspect_ratio_id + 1
        self.pre_tile_positional_embedding = TileEmbedding(num_arrangements, self.num_tiles, width)
        self.post_tile_positional_embedding = TileEmbedding(num_arrangements, self.num_tiles, width)
        self.tile_position_embedding = Embedding(num_arrangements, self.num_tiles * self.rows * width)
        self.position_gate = parameter(1)  # mixes that table with the one that all tiles share
        self.global_transformer = LayerStack(layer_config, vision.num_global_layers)
        for layer in self.global_transformer.layers:
            layer.last1 = TanhGate()
            layer.last2 = TanhGate()

    def forward(self, pixels: Tensor, aspect_ratio_ids: Tensor, tile_mask: Tensor) -> Tensor:  # type: ignore[override]
        """Takes [images * tiles, channels, size, size]. Gives [images, tiles, rows, width], the empty tiles too."""
        row_padding = -self.rows % ROW_MULTIPLE
        hidden = functional.pad(self._embed(pixels, aspect_ratio_ids), (0, 0, 0, row_padding))
        by_tile = hidden.shape[1:3]
        is_real = functional.pad(tile_mask[:, :, None].expand(-1, -1, self.rows), (0, row_padding))
        attend = _apart_from_padding(is_padding=is_real.flatten(1) == 0)

        _, *layer_outputs = self.encoder(hidden.flatten(1, 2), attend)
        hidden = self.post_norm(layer_outputs[-1]).unflatten(1, by_tile)
        hidden = hidden + self.post_tile_positional_embedding(aspect_ratio_ids)
        hidden = self.global_transformer(hidden.flatten(1, 2), attend)[-1]

        # The layers take turns within each channel.
        intermediate = torch.stack([layer_outputs[index] for index in self.intermediate_layers], dim=-1).flatten(-2)
        return torch.cat([hidden, intermediate], dim=-1).unflatten(1, by_tile)[:, :, : self.rows]

    def _embed(self, pixels: Tensor, aspect_ratio_ids: Tensor) -> Tensor:
        """[images, tiles, rows, width]"""
        assert self.class_embedding is not None
        positions = self.position_embedding.weight
        patches = self.patch_embedding(self._cut_into_patches(pixels).to(positions.dtype))
        patches = patches.unflatten(0, (-1, self.num_tiles)) + self.pre_tile_positional_embedding(aspect_ratio_ids)
        hidden = torch.cat([self.class_embedding.expand(*patches.shape[:2], 1, -1), patches], dim=2)
        gate = self.position_gate.tanh()
        tile_positions = self.tile_position_embedding(aspect_ratio_ids).reshape(hidden.shape)
        return self.pre_norm(hidden + (1 - gate) * positions + gate * tile_positions)


def _apart_from_padding(is_padding: Tensor) -> Attend:
    """Every row of an image attends to every other, unless both are padding. `is_padding` is [images, rows].

    That mask is the product of two vectors. So one more value in each head applies it, in a kernel that takes no mask.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        flag = is_padding.to(q.dtype)[:, :, None, None].expand(*q.shape[:3], 1)
        q = torch.cat([q, flag * HIDDEN_SCORE], dim=-1)
        k = torch.cat([k, flag], dim=-1)
        return within_tiles(q, k, functional.pad(v, (0, 1)), scale)[..., :-1]

    return attend
