"""Square tiles of one size, bucketed by their count. A tile, or a video's frame, is a piece."""

from dataclasses import dataclass, field

import numpy as np

from tpu_mm.models.encoders.encoder import Arrays, Encoder, Extent, Options, Room, Shapes
from tpu_mm.records.request import Piece

BATCH_PATCHES = 8192  # a larger batch only takes more memory
FRAMES = "pixel_values_videos"  # the kwarg of a family that treats frames unlike images
TAPS, SHARES = "taps", "shares"  # where a row is made of several patches: which, and the weight of each


@dataclass
class Tiles(Encoder):
    token_id: int
    tile: tuple[int, int, int]  # channels, height, width
    tile_patches: int
    tile_rows: int
    one_tile: Options = field(default_factory=dict)  # keeps the processor from splitting an image
    pixels: str = "pixel_values"
    most_items: int | None = None

    def patches(self, rows: int) -> int:
        return rows // self.tile_rows * self.tile_patches

    def shapes(self, rows: int) -> Shapes:
        return {self.pixels: ((rows // self.tile_rows, *self.tile), "float32")}

    def buckets(self, options: Options, room: Room) -> list[int]:
        most = min(max(min(room.batch // self.tile_rows, BATCH_PATCHES // self.tile_patches), 1), 8)
        return [self.tile_rows << power for power in range(most.bit_length())]

    def split(self, processed: Arrays) -> list[Piece]:
        pixels = processed[self.pixels]
        return [Piece({self.pixels: tile}, self.tile_rows) for tile in pixels.reshape(-1, 1, *pixels.shape[-3:])]

    def frame_rows(self, given: Options, room: Room, extent: Extent) -> float:
        return self.tile_rows

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else (Extent(1, *self.tile[1:]), self.one_tile)

    def joined(self, pixels: np.ndarray, taps: np.ndarray, shares: np.ndarray, stride: int | None = None) -> Piece:
        """Tiles that encode together. `taps` is [rows, taps], and counts from the first tile, at `stride` a tile."""
        tiles, rows = len(pixels), len(pixels) * self.tile_rows
        taps, shares = (
            np.pad(x, [(0, rows - len(x)), (0, 0)]).reshape(tiles, self.tile_rows, -1) for x in (taps, shares)
        )
        own = taps - np.arange(tiles)[:, None, None] * (stride or self.tile_rows)
        return Piece({self.pixels: pixels, TAPS: own.astype(np.int32), SHARES: shares.astype(np.float32)}, rows)

    def with_joined(self, buckets: list[int], least: int, most: int) -> list[int]:
        """And buckets for pieces of `least` to `most` tiles."""
        doubling = [1 << power for power in range(most.bit_length()) if least <= 1 << power <= most * 3 // 4]
        return sorted({*buckets, *(tiles * self.tile_rows for tiles in [*doubling, most])})
