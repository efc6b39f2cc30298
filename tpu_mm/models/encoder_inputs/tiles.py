"""Encoder inputs for towers that take tiles of one size.

Each tile's last row is the newline that ends a row of the grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers.image_processing_utils import select_best_resolution

from tpu_mm.models.encoder_inputs.base import Arrays, EncoderLayout, Extent, KwargShapes, MediaBudget, Options, taking
from tpu_mm.request import EncoderUnit

BATCH_PATCHES = 8192  # a larger batch only takes more memory
FRAMES = "pixel_values_videos"  # the kwarg of a family that treats frames unlike images
TAPS, SHARES = "taps", "shares"  # where a row is made of several patches: which, and the weight of each


@dataclass
class Tiles(EncoderLayout):
    token_id: int
    tile: tuple[int, int, int]  # channels, height, width
    tile_patches: int
    tile_rows: int
    one_tile: Options = field(default_factory=dict)  # keeps the processor from splitting an image
    pixels: str = "pixel_values"
    most_items: int | None = None

    def patches(self, rows: int) -> int:
        return rows // self.tile_rows * self.tile_patches

    def shapes(self, rows: int) -> KwargShapes:
        return {self.pixels: ((rows // self.tile_rows, *self.tile), "float32")}

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        most = min(max(min(room.batch // self.tile_rows, BATCH_PATCHES // self.tile_patches), 1), 8)
        return [self.tile_rows << power for power in range(most.bit_length())]

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        pixels = processed[self.pixels]
        return [EncoderUnit({self.pixels: tile}, self.tile_rows) for tile in pixels.reshape(-1, 1, *pixels.shape[-3:])]

    def frame_rows(self, given: Options, room: MediaBudget, extent: Extent) -> float:
        return self.tile_rows

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else (Extent(1, *self.tile[1:]), self.one_tile)

    def joined(
        self, pixels: np.ndarray, taps: np.ndarray, shares: np.ndarray, stride: int | None = None
    ) -> EncoderUnit:
        """Tiles that encode together. `taps` is [rows, taps], and counts from the first tile, at `stride` a tile."""
        tiles, rows = len(pixels), len(pixels) * self.tile_rows
        taps, shares = (
            np.pad(x, [(0, rows - len(x)), (0, 0)]).reshape(tiles, self.tile_rows, -1) for x in (taps, shares)
        )
        own = taps - np.arange(tiles)[:, None, None] * (stride or self.tile_rows)
        return EncoderUnit({self.pixels: pixels, TAPS: own.astype(np.int32), SHARES: shares.astype(np.float32)}, rows)

    def with_joined(self, buckets: list[int], least: int, most: int) -> list[int]:
        """And buckets for pieces of `least` to `most` tiles."""
        doubling = [1 << power for power in range(most.bit_length()) if least <= 1 << power <= most * 3 // 4]
        return sorted({*buckets, *(tiles * self.tile_rows for tiles in [*doubling, most])})


TOLERATED = 1.1  # a grid is scaled down only if its sides are over their bound by more than this


@dataclass
class AnyResolution(Tiles):
    grids: Sequence[Sequence[int]] = ()  # the heights and widths to choose from, in pixels

    spare_rows = None

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        newline, grid = self.tile_rows - 1, self.grid(processed)
        lines = [[newline]] if grid is None else np.pad(grid, [(0, 0), (0, 1)], constant_values=newline)
        return taking(token_ids == self.token_id, np.append(np.arange(newline), lines))

    def grid(self, processed: Arrays) -> np.ndarray | None:
        """The row that each patch of the picture itself has, unless the image is one tile only."""
        if processed["pixel_values"].shape[1] == 1:
            return None
        (height, width), side = processed["image_sizes"][0].tolist(), math.isqrt(self.tile_rows - 1)
        down, across = (size // self.tile[-1] for size in select_best_resolution((height, width), list(self.grids)))
        rows = np.arange((1 + down * across) * self.tile_rows).reshape(-1, self.tile_rows)[1:, :-1]
        grid = rows.reshape(down, across, side, side).swapaxes(1, 2).reshape(down * side, across * side)
        if width / height > across / down:
            rim = (down * side - int(round(height * (across * side / width), 7))) // 2
            return grid[rim : down * side - rim]
        rim = (across * side - int(round(width * (down * side / height), 7))) // 2
        return grid[:, rim : across * side - rim]

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else None


@dataclass
class BoundedResolution(AnyResolution):
    """OneVision's: a large grid is scaled down. That mixes neighbouring tiles, so such a grid is one piece."""

    area: int = 9  # in tiles

    depends_on_other_items = True

    def shapes(self, rows: int) -> KwargShapes:
        each = rows // self.tile_rows, self.tile_rows, 4
        return super().shapes(rows) | {TAPS: (each, "int32"), SHARES: (each, "float32")}

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        most = max(height * width for height, width in self.grids) // self.tile[-1] ** 2
        least = math.floor(self.area * TOLERATED**2) + 1
        fits = least <= most and self.area * self.tile_rows < room.prompt
        return self.with_joined(super().buckets(options, room), least, most) if fits else super().buckets(options, room)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (pixels,), whole = processed["pixel_values"], super().grid(processed)
        own = np.arange(self.tile_rows)[:, None].repeat(4, axis=1)
        pieces = [self.joined(tile[None], own, np.eye(4)[[0] * len(own)]) for tile in pixels]
        if whole is None or (size := self._scaled(whole)) == whole.shape:
            return pieces
        (ys, down), (xs, across) = map(stretch, whole.shape, size)
        taps = whole[ys[:, None, :, None], xs[None, :, None, :]] - self.tile_rows
        shares = down[:, None, :, None] * across[None, :, None, :]
        return [pieces[0], self.joined(pixels[1:], taps.reshape(-1, 4), shares.reshape(-1, 4))]

    def grid(self, processed: Arrays) -> np.ndarray | None:
        if (whole := super().grid(processed)) is None or (size := self._scaled(whole)) == whole.shape:
            return whole
        return self.tile_rows + np.arange(math.prod(size)).reshape(size)

    def _scaled(self, grid: np.ndarray) -> tuple[int, ...]:
        ratio = math.sqrt(grid.size / (self.area * (self.tile_rows - 1)))
        return tuple(int(size // ratio) for size in grid.shape) if ratio > TOLERATED else grid.shape


def stretch(size: int, to: int) -> tuple[np.ndarray, np.ndarray]:
    """Linear interpolation, as [to, 2] places and their shares."""
    centres = np.maximum((np.arange(to) + 0.5) * size / max(to, 1) - 0.5, 0)
    low, part = centres.astype(np.int32), (centres % 1).astype(np.float32)
    return np.stack([low, np.minimum(low + 1, size - 1)], axis=1), np.stack([1 - part, part], axis=1)


@dataclass
class PooledCrops(Tiles):
    square: int = 2  # patches on its side
    of: str = "image"

    size_option = "max_crops"
    spare_rows = None

    def shapes(self, rows: int) -> KwargShapes:
        crops = rows // self.tile_rows
        taps, patch = (crops, self.tile_rows, self.square**2), int(np.prod(self.tile)) // self.tile_patches
        pixels = crops, self.tile_patches, patch
        return {"pixel_values": (pixels, "float32"), TAPS: (taps, "int32"), SHARES: (taps, "float32")}

    def options(self, processor: Any, given: Options, room: MediaBudget, frames: int = 1) -> dict[str, Any]:
        if list(given.get("pooling_size", processor.pooling_size)) != [self.square] * 2:
            raise ValueError(f"the {self.of} encoder is compiled for a pooling_size of {[self.square] * 2}")
        if self.of == "video":
            return dict(given)
        if not isinstance(crops := given.get("max_crops", processor.max_crops), int) or not 0 < crops <= 256:
            raise ValueError("max_crops must be a whole number from 1 to 256")
        return {**given, "max_crops": crops}

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        return self.with_joined(super().buckets(options, room), 1, options.get("max_crops", 1))

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        pixels, pieces = processed["pixel_values_videos" if self.of == "video" else "pixel_values"], []
        for first, end, squares in self._runs(processed):
            inside = squares >= 0
            taps = np.where(inside, squares - first * self.tile_patches, 0)
            pieces.append(
                self.joined(pixels[first:end], taps, inside / inside.sum(1, keepdims=True), self.tile_patches)
            )
        return pieces

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        rows = [first * self.tile_rows + np.arange(len(squares)) for first, _, squares in self._runs(processed)]
        return taking(token_ids == self.token_id, np.concatenate(rows))

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else None

    def _runs(self, processed: Arrays) -> list[tuple[int, int, np.ndarray]]:
        """Each piece's first crop, its end, and its squares' patches. An image's first crop has all of it."""
        squares = processed[f"{self.of}_token_pooling"]
        if self.of == "video":
            return [(n, n + 1, each) for n, each in enumerate(squares.reshape(-1, self.tile_rows, squares.shape[1]))]
        return [(0, 1, squares[: self.tile_rows]), (1, len(processed["pixel_values"]), squares[self.tile_rows :])]
