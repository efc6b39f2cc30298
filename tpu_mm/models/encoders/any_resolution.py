"""LLaVA-NeXT's layout: the whole image as one tile, then a grid of tiles without its padding, row by row.

Each tile's last row is the newline that ends a row of the grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from transformers.image_processing_utils import select_best_resolution

from tpu_mm.models.encoders.encoder import Arrays, Extent, Options, Room, Shapes, taking
from tpu_mm.models.encoders.tiles import SHARES, TAPS, Tiles
from tpu_mm.records.request import Piece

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

    minds_company = True

    def shapes(self, rows: int) -> Shapes:
        each = rows // self.tile_rows, self.tile_rows, 4
        return super().shapes(rows) | {TAPS: (each, "int32"), SHARES: (each, "float32")}

    def buckets(self, options: Options, room: Room) -> list[int]:
        most = max(height * width for height, width in self.grids) // self.tile[-1] ** 2
        least = math.floor(self.area * TOLERATED**2) + 1
        fits = least <= most and self.area * self.tile_rows < room.prompt
        return self.with_joined(super().buckets(options, room), least, most) if fits else super().buckets(options, room)

    def split(self, processed: Arrays) -> list[Piece]:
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
