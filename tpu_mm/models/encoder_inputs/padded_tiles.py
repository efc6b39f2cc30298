"""Encoder inputs for a tower that takes an image whole, as a fixed number of tiles, of which the last may be empty."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_mm.models.encoder_inputs.base import Arrays, EncoderLayout, KwargShape, KwargShapes, MediaBudget, Options
from tpu_mm.request import TEXT, EncoderUnit

ASPECT_RATIO_IDS = "aspect_ratio_ids"  # a kwarg that says how each image's tiles are arranged
TILE_MASK = "aspect_ratio_mask"  # a kwarg that is 0 for an empty tile


@dataclass(kw_only=True)
class PaddedTiles(EncoderLayout):
    """For a decoder that cross-attends: an image is one unit, and no token takes an embedding."""

    token_id: int
    tile_shape: tuple[int, int, int]  # [channels, height, width]
    num_tiles: int
    embeds_per_tile: int

    def __post_init__(self) -> None:
        self.embeds_per_image = self.num_tiles * self.embeds_per_tile
        self.max_spare_embeds = self.embeds_per_image

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_images = num_embeds // self.embeds_per_image
        return {
            self.pixels_kwarg: KwargShape((num_images * self.num_tiles, *self.tile_shape), "float32"),
            ASPECT_RATIO_IDS: KwargShape((num_images,), "int32"),
            TILE_MASK: KwargShape((num_images, self.num_tiles), "int32"),
        }

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return [self.embeds_per_image]  # one image already has more patches than are worth batching

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        if requested.get("max_image_tiles", self.num_tiles) != self.num_tiles:
            raise ValueError(
                f"max_image_tiles must be {self.num_tiles}, which the tower's position tables are made for"
            )
        return dict(requested)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        kwargs = {
            self.pixels_kwarg: processed[self.pixels_kwarg][0, 0],  # of the one prompt's one image
            ASPECT_RATIO_IDS: processed[ASPECT_RATIO_IDS][0].astype(np.int32),
            TILE_MASK: processed[TILE_MASK][0].astype(np.int32),
        }
        return [EncoderUnit(kwargs, self.embeds_per_image)]

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        return np.full(len(token_ids), TEXT)

    def num_padding_embeds(self, unit: EncoderUnit) -> int:
        return int((unit.kwargs[TILE_MASK] == 0).sum()) * self.embeds_per_tile

    def pixel_channels(self) -> np.ndarray:
        return np.arange(self.tile_shape[0])[:, None, None]
