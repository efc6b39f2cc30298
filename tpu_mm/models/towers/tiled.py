"""The vision transformer over square tiles, with learned positions: CLIP, SigLIP and similar models."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import within_tiles
from tpu_mm.layers.linear import Embedding, Linear, parameter
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig, LayerStack
from tpu_mm.models.encoder_inputs.tiles import Tiles
from tpu_mm.models.names import Names, llava_prefixes, under

SIGLIP_TYPES = ("siglip_vision_model", "idefics3_vision", "smolvlm_vision")
CLIP_PREFIXES = {
    "embeddings.patch_embedding.": "tower.patch_embedding.",
    "embeddings.class_embedding": "tower.class_embedding",
    "embeddings.position_embedding.": "tower.position_embedding.",
    "pre_layrnorm.": "tower.pre_norm.",
    "post_layernorm.": "tower.post_norm.",
    "": "tower.",
}
CLIP_SUBSTRINGS = {".out_proj.": (".o_proj.",)}
# Where LLaVA's checkpoints on the hub have the tower, and then where releases of save_pretrained write it.
LLAVA_TOWER_PARENTS = (
    "vision_tower.vision_model.",
    "vision_tower.",
    "model.vision_tower.",
    "model.vision_tower.vision_model.",
)
NEWLINE_PREFIXES = {"image_newline": "newline", "model.image_newline": "newline"}


class Tile(NamedTuple):
    channels: int
    size: int  # in pixels
    patch_size: int  # in pixels

    @property
    def side(self) -> int:
        """The number of patches along a side."""
        return self.size // self.patch_size


class TileTower(nn.Module):
    """A family keeps it as `tower`. It gives `rows` features of size `width` for each tile.

    `states` picks the hidden states to concatenate. As in transformers, 0 is the first layer's input. None picks the
    last layer's output, after the final norm. Layers past the last picked state are not built.
    """

    def __init__(
        self,
        layer_config: LayerConfig,
        tile: Tile,
        num_layers: int,
        *,
        states: int | Sequence[int] | None = None,
        class_token: bool = False,
        drop_first: bool = False,  # whether the first token is left out of the output
        like_clip: bool = False,  # a norm before the layers, and no bias in the patch embedding
        flat_patches: bool = False,  # whether the processor has already cut the tile into patches
        position_order: np.ndarray | None = None,  # the position table's row for each patch
    ) -> None:
        super().__init__()
        width = layer_config.width
        self.tile = tile
        self.states = _state_indices(states, num_layers)
        self.width = width * len(self.states)
        self.num_patches = tile.side**2 + int(class_token)
        self.num_dropped = int(drop_first)
        self.rows = self.num_patches - self.num_dropped

        patch_shape = (tile.channels, tile.patch_size, tile.patch_size)
        patch_inputs = tile.channels * tile.patch_size**2 if flat_patches else patch_shape
        num_used_layers = max(self.states)
        self.patch_embedding = Linear(patch_inputs, width, bias=not like_clip)
        self.class_embedding = parameter(width) if class_token else None
        self.position_embedding = Embedding(self.num_patches, width, position_order)
        self.pre_norm = layer_config.make_norm() if like_clip else nn.Identity()
        self.encoder = LayerStack(layer_config, num_used_layers)
        self.post_norm = LayerNorm(width, layer_config.eps) if states is None else nn.Identity()

        unused = [rf"encoder\.layers\.{index}" for index in range(num_used_layers, num_layers)]
        unused += ["head", r"embeddings\.position_ids"]
        if states is not None:
            unused.append("post_norm")
        self.skipped = (rf"tower\.({'|'.join(unused)})(\..*)?",)

    def tiles(self, token_id: int, rows: int, layout_type: type[Tiles] = Tiles, **fields: Any) -> Tiles:
        """The encoder layout for a family that makes `rows` embeddings of each tile."""
        return layout_type(
            token_id=token_id,
            tile_shape=(self.tile.channels, self.tile.size, self.tile.size),
            patches_per_tile=self.num_patches,
            embeds_per_tile=rows,
            **fields,
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Takes [tiles, channels, size, size], or flat patches. Gives [tiles, rows, width]."""
        positions = self.position_embedding.weight
        patches = self._cut_into_patches(pixels) if pixels.dim() == 4 else pixels
        hidden = self.patch_embedding(patches.to(positions.dtype))
        if self.class_embedding is not None:
            hidden = torch.cat([self.class_embedding.expand(len(pixels), 1, -1), hidden], dim=1)
        states = self.encoder(self.pre_norm(hidden + positions), within_tiles)
        picked = [states[index][:, self.num_dropped :] for index in self.states]
        return self.post_norm(torch.cat(picked, dim=-1))

    def _cut_into_patches(self, pixels: Tensor) -> Tensor:
        """Gives [tiles, patches, values of a patch]. A margin that fills no patch is dropped."""
        num_tiles = len(pixels)
        side = self.tile.side
        patch_size = self.tile.patch_size
        cropped = pixels[:, :, : side * patch_size, : side * patch_size]
        grid = cropped.reshape(num_tiles, -1, side, patch_size, side, patch_size)
        return grid.permute(0, 2, 4, 1, 3, 5).reshape(num_tiles, side * side, -1)


def _state_indices(states: int | Sequence[int] | None, num_layers: int) -> list[int]:
    """The same states, as a list of indices that are not negative."""
    if states is None:
        return [num_layers]
    if isinstance(states, int):
        states = [states]
    indices = range(num_layers + 1)
    return [indices[state] for state in states]


def clip_or_siglip(
    vision: Any, states: int | Sequence[int] | None = None, drop_first: bool = False, **options: Any
) -> TileTower:
    """Builds the tower from transformers' config of either."""
    model_type = type(vision).model_type  # the class's, since config.json may override the instance's
    is_clip = model_type == "clip_vision_model"
    if not is_clip and model_type not in SIGLIP_TYPES:
        raise CheckpointError(f"the tower {model_type} is not supported here; CLIP and SigLIP are")
    return TileTower(
        LayerConfig.from_config(vision),
        Tile(vision.num_channels, vision.image_size, vision.patch_size),
        vision.num_hidden_layers,
        states=states,
        class_token=is_clip,
        like_clip=is_clip,
        drop_first=drop_first,
        **options,
    )


def llava_tower(config: Any) -> TileTower:
    drop_first = config.vision_feature_select_strategy == "default"
    return clip_or_siglip(config.vision_config, config.vision_feature_layer, drop_first)


def llava_names(projector: Mapping[str, str], others: Mapping[str, str] | None = None) -> Names:
    """The names of a checkpoint that is laid out as LLaVA's, with CLIP or SigLIP. `others` adds prefixes."""
    prefixes = llava_prefixes(projector) | under(LLAVA_TOWER_PARENTS, CLIP_PREFIXES)
    prefixes.update(others or {})
    return Names(prefixes, CLIP_SUBSTRINGS)


def append_newline(features: Tensor, newline: Tensor) -> Tensor:
    """Appends the newline embedding to each tile of [tiles, patches, width]."""
    return torch.cat([features, newline.expand(len(features), 1, -1)], dim=1)


def group_into_squares(features: Tensor, side: int) -> Tensor:
    """Turns [tiles, patches, width] into [squares, side * side, width]. A margin that fills no square is dropped."""
    num_tiles, num_patches, width = features.shape
    tile_side = round(num_patches**0.5)
    num_across = tile_side // side
    grid = features.reshape(num_tiles, tile_side, tile_side, width)
    cropped = grid[:, : num_across * side, : num_across * side]
    squares = cropped.reshape(num_tiles, num_across, side, num_across, side, width).transpose(2, 3)
    return squares.reshape(-1, side * side, width)


def gather_taps(features: Tensor, taps: Tensor) -> Tensor:
    """Gathers the patches that each embedding is made of: [tiles, patches, width] becomes [embeds, taps, width].

    `taps` is [tiles, embeds of a tile, taps]. It counts from its own tile's first patch, so that a unit may lie
    anywhere in a batch.
    """
    num_tiles, num_patches, width = features.shape
    tile_starts = torch.arange(0, num_tiles * num_patches, num_patches, dtype=torch.int32).to(features.device)
    patches = features.flatten(0, 1)
    indices = (taps + tile_starts[:, None, None]).flatten()
    return patches.index_select(0, indices).reshape(-1, taps.shape[-1], width)
