"""Molmo's overlapping crops. A row pools a square of patches, which may lie in several crops: those are one piece."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_mm.models.encoders.encoder import Arrays, Extent, Options, Room, Shapes, taking
from tpu_mm.models.encoders.tiles import SHARES, TAPS, Tiles
from tpu_mm.records.request import Piece


@dataclass
class PooledCrops(Tiles):
    square: int = 2  # patches on its side
    of: str = "image"

    size_option = "max_crops"
    spare_rows = None

    def shapes(self, rows: int) -> Shapes:
        crops = rows // self.tile_rows
        taps, patch = (crops, self.tile_rows, self.square**2), int(np.prod(self.tile)) // self.tile_patches
        pixels = crops, self.tile_patches, patch
        return {"pixel_values": (pixels, "float32"), TAPS: (taps, "int32"), SHARES: (taps, "float32")}

    def options(self, processor: Any, given: Options, room: Room, frames: int = 1) -> dict[str, Any]:
        if list(given.get("pooling_size", processor.pooling_size)) != [self.square] * 2:
            raise ValueError(f"the {self.of} encoder is compiled for a pooling_size of {[self.square] * 2}")
        if self.of == "video":
            return dict(given)
        if not isinstance(crops := given.get("max_crops", processor.max_crops), int) or not 0 < crops <= 256:
            raise ValueError("max_crops must be a whole number from 1 to 256")
        return {**given, "max_crops": crops}

    def buckets(self, options: Options, room: Room) -> list[int]:
        return self.with_joined(super().buckets(options, room), 1, options.get("max_crops", 1))

    def split(self, processed: Arrays) -> list[Piece]:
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
