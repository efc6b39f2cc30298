"""Encoder inputs for a tower that takes squares of two sizes: a view of the whole image, and smaller tiles of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpu_mm.models.encoder_inputs.base import (
    NUM_CHANNELS,
    Arrays,
    DummyImage,
    EncoderLayout,
    Extent,
    KwargShape,
    KwargShapes,
    MediaBudget,
    Options,
    gather_from,
)
from tpu_mm.request import EncoderUnit


class Square(NamedTuple):
    side: int  # in pixels
    num_embeds: int  # the last of them is the separator


@dataclass(kw_only=True)
class ViewAndTiles(EncoderLayout):
    """DeepSeek-OCR 2's layout. The prompt has any tiles, then the view, and then one separator.

    Each size has one bucket, which holds one square. Two tiles exceed the view's bucket, so no batch has more.
    """

    token_id: int
    patch_size: int
    tile: Square
    view: Square

    max_spare_embeds = None

    def __post_init__(self) -> None:
        assert self.tile.num_embeds < self.view.num_embeds < 2 * self.tile.num_embeds

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return [self.tile.num_embeds, self.view.num_embeds]

    def shapes(self, num_embeds: int) -> KwargShapes:
        side = self._side(num_embeds)
        return {"pixel_values": KwargShape((1, NUM_CHANNELS, side, side), "float32")}

    def num_patches(self, num_embeds: int) -> int:
        return (self._side(num_embeds) // self.patch_size) ** 2

    def pixel_channels(self) -> np.ndarray:
        return np.arange(NUM_CHANNELS)[:, None, None]

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        options = dict(requested)
        if options.get("tile_size", processor.tile_size) != self.tile.side:
            raise ValueError(f"the encoder is compiled for a tile_size of {self.tile.side}")
        tile_size, view_size = ({"height": square.side, "width": square.side} for square in (self.tile, self.view))
        if options.get("crop_to_patches") is False:
            # The processor then makes a view of a tile's size, but it still counts the view's tokens by `size`.
            if options.setdefault("size", tile_size) != tile_size:
                raise ValueError(f"without crop_to_patches, size must be {tile_size}")
        elif options.get("size", dict(processor.size)) not in (tile_size, view_size):
            raise ValueError(f"the encoder is compiled for a size of {view_size} or {tile_size}")
        return options

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        units = []
        for pixels in [*processed.get("pixel_values_local", ()), *processed["pixel_values"]]:
            square = self.view if pixels.shape[-1] == self.view.side else self.tile
            units.append(EncoderUnit({"pixel_values": pixels[None]}, square.num_embeds))
        return units

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        ends = np.cumsum([unit.num_embeds for unit in self.split(processed)])
        separators_of_tiles = ends[:-1] - 1
        return gather_from(token_ids == self.token_id, np.delete(np.arange(ends[-1]), separators_of_tiles))

    def dummy_image(self, layout: list[int] | None) -> DummyImage | None:
        return super().dummy_image(layout) or DummyImage(Extent(1, self.tile.side, self.tile.side), {})

    def _side(self, num_embeds: int) -> int:
        return self.tile.side if num_embeds <= self.tile.num_embeds else self.view.side
