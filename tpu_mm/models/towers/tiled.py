"""The vision transformer over square tiles, with learned positions: CLIP, SigLIP and their kin."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import within_tiles
from tpu_mm.layers.linear import Embedding, Linear, parameter
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig, Stack
from tpu_mm.models.encoder_inputs.tiles import Tiles
from tpu_mm.models.names import Names, llava_prefixes, under

CLIP_PARTS = {
    "embeddings.patch_embedding.": "tower.patch_embedding.",
    "embeddings.class_embedding": "tower.class_embedding",
    "embeddings.position_embedding.": "tower.position_embedding.",
    "pre_layrnorm.": "tower.pre_norm.",
    "post_layernorm.": "tower.post_norm.",
    "": "tower.",
}
CLIP_SPELLINGS = {".out_proj.": (".o_proj.",)}
NEWLINE = dict.fromkeys(["image_newline", "model.image_newline"], "newline")


class Tile(NamedTuple):
    channels: int
    size: int  # in pixels, as is the next
    patch: int

    @property
    def side(self) -> int:
        """In patches."""
        return self.size // self.patch


class TileTower(nn.Module):
    """A family keeps it as `tower`."""

    def __init__(
        self,
        shape: LayerConfig,
        tile: Tile,
        depth: int,
        states: int | Sequence[int] | None = None,  # which to join, from the input's 0; None is the last, normed
        *,
        class_token: bool = False,
        drop_first: bool = False,  # of the tokens
        like_clip: bool = False,  # a norm before the layers, and no bias on the patches
        flat_patches: bool = False,  # whether the processor has cut them out
        position_order: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        chosen = [-1] if states is None else [states] if isinstance(states, int) else states
        self.tile, self.first, self.states = tile, int(drop_first), [range(depth + 1)[state] for state in chosen]
        self.width, self.patches = shape.width * len(chosen), tile.side**2 + class_token
        self.rows = self.patches - self.first

        window = tile.channels * tile.patch**2 if flat_patches else (tile.channels, tile.patch, tile.patch)
        self.patch_embedding = Linear(window, shape.width, bias=not like_clip)
        self.class_embedding = parameter(shape.width) if class_token else None
        self.position_embedding = Embedding(self.patches, shape.width, position_order)
        self.pre_norm = shape.norm() if like_clip else nn.Identity()
        self.encoder = Stack(shape, max(self.states))
        self.post_norm = LayerNorm(shape.width, shape.eps) if states is None else nn.Identity()

        unread = [rf"encoder\.layers\.{layer}" for layer in range(max(self.states), depth)]
        unread += ["head", "embeddings\\.position_ids", *["post_norm"] * (states is not None)]
        self.skipped = (rf"tower\.({'|'.join(unread)})(\..*)?",)

    def tiles(self, token_id: int, rows: int, kind: type[Tiles] = Tiles, **rest: Any) -> Tiles:
        """The encoder, for a family that makes so many rows of a tile."""
        return kind(token_id, (self.tile.channels, self.tile.size, self.tile.size), self.patches, rows, **rest)

    def forward(self, pixels: Tensor) -> Tensor:
        """[tiles, rows, width], from [tiles, channels, size, size] or from flat patches."""
        tiles, side, patch, positions = len(pixels), self.tile.side, self.tile.patch, self.position_embedding.weight
        if pixels.dim() == 4:
            grid = pixels[:, :, : side * patch, : side * patch].reshape(tiles, -1, side, patch, side, patch)
            pixels = grid.permute(0, 2, 4, 1, 3, 5).reshape(tiles, side * side, -1)
        x = self.patch_embedding(pixels.to(positions.dtype))
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(tiles, 1, -1), x], dim=1)
        states = self.encoder(self.pre_norm(x + positions), within_tiles)
        return self.post_norm(torch.cat([states[state][:, self.first :] for state in self.states], dim=-1))


def clip_or_siglip(
    vision: Any, states: int | Sequence[int] | None = None, drop_first: bool = False, **rest: Any
) -> TileTower:
    """From transformers' config of either."""
    kind = type(vision).model_type  # config.json may put another name over the class's
    if kind not in ("clip_vision_model", "siglip_vision_model", "idefics3_vision", "smolvlm_vision"):
        raise CheckpointError(f"the tower {kind} is not supported here; CLIP and SigLIP are")
    clip, tile = kind == "clip_vision_model", Tile(vision.num_channels, vision.image_size, vision.patch_size)
    shape, depth = LayerConfig.from_config(vision), vision.num_hidden_layers
    return TileTower(shape, tile, depth, states, class_token=clip, like_clip=clip, drop_first=drop_first, **rest)


def llava_tower(config: Any) -> TileTower:
    drop_first = config.vision_feature_select_strategy == "default"
    return clip_or_siglip(config.vision_config, config.vision_feature_layer, drop_first)


def llava_names(projector: Mapping[str, str], others: Mapping[str, str] | None = None) -> Names:
    """With CLIP or SigLIP where the hub's checkpoints have it, and where releases of save_pretrained write it."""
    starts = "vision_tower.vision_model.", "vision_tower.", "model.vision_tower.", "model.vision_tower.vision_model."
    return Names({**llava_prefixes(projector), **under(starts, CLIP_PARTS), **(others or {})}, CLIP_SPELLINGS)


def with_newlines(x: Tensor, newline: Tensor) -> Tensor:
    """One more row for each tile."""
    return torch.cat([x, newline.expand(len(x), 1, -1)], dim=1)


def squares(x: Tensor, side: int) -> Tensor:
    """[tiles, patches, width] -> [squares, patches of a square, width]. A rim that fills no square is dropped."""
    (tiles, _, width), whole = x.shape, round(x.shape[1] ** 0.5)
    across = whole // side
    grid = x.reshape(tiles, whole, whole, width)[:, : across * side, : across * side]
    return grid.reshape(tiles, across, side, across, side, width).transpose(2, 3).reshape(-1, side * side, width)


def tapped(x: Tensor, taps: Tensor) -> Tensor:
    """[rows, taps, width], from [tiles, patches, width]. `taps` is [tiles, rows of a tile, taps], and counts from its
    own tile's first patch, so that a piece may lie anywhere in a batch."""
    tiles, patches, width = x.shape
    starts = torch.arange(0, tiles * patches, patches, dtype=torch.int32).to(x.device)
    return x.flatten(0, 1).index_select(0, (taps + starts[:, None, None]).flatten()).reshape(-1, taps.shape[-1], width)
