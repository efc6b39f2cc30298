"""The two ways in which images meet static shapes: whole tiles, or patches packed at native resolution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_mm.models.contract import SEGMENT_IDS, Arrays, Encoder, Shapes
from tpu_mm.records.request import Piece

SMALLEST_PACK = 64  # rows


@dataclass
class Tiles(Encoder):
    """Bucketed by tile count. Each tile is a piece."""

    token_id: int
    tile: tuple[int, int, int]  # channels, height, width
    tile_patches: int
    tile_rows: int

    def patches(self, rows: int) -> int:
        return rows // self.tile_rows * self.tile_patches

    def shapes(self, rows: int) -> Shapes:
        return {"pixel_values": ((rows // self.tile_rows, *self.tile), "float32")}

    def buckets(self, options: Mapping[str, Any], batch_rows: int) -> list[int]:
        most = min(max(batch_rows // self.tile_rows, 1), 8)
        return [self.tile_rows << power for power in range(most.bit_length())]

    def split(self, processed: Arrays) -> list[Piece]:
        pixels = processed["pixel_values"]
        return [Piece({"pixel_values": tile}, self.tile_rows) for tile in pixels.reshape(-1, 1, *pixels.shape[-3:])]


@dataclass
class PackedPatches(Encoder):
    """Bucketed by patch count, for Qwen2-VL's processor. An image is one piece, since its patches see each other."""

    token_id: int
    patch: int  # pixels on a side
    patch_values: int
    merge: int  # a square of so many patches on a side becomes one row

    @property
    def row_pixels(self) -> int:
        return (self.patch * self.merge) ** 2

    def patches(self, rows: int) -> int:
        return rows * self.merge**2

    def shapes(self, rows: int) -> Shapes:
        patches = self.patches(rows)
        return {
            "pixel_values": ((patches, self.patch_values), "float32"),
            "patch_positions": ((patches, 2), "int32"),
            SEGMENT_IDS: ((patches,), "int32"),
        }

    def options(self, processor: Any, given: Mapping[str, Any], most_rows: int) -> dict[str, Any]:
        """The processor calls its bounds on the area edges. vLLM's users know them as min_pixels and max_pixels."""
        options, published = dict(given), processor.size
        size = dict(options.pop("size", None) or {})
        least = options.pop("min_pixels", size.pop("shortest_edge", None))
        most = options.pop("max_pixels", size.pop("longest_edge", None))
        if size or not all(bound is None or (isinstance(bound, int) and bound > 0) for bound in (least, most)):
            raise ValueError(
                "min_pixels and max_pixels, or size's shortest_edge and longest_edge, must be pixel counts"
            )
        most = most or min(published["longest_edge"], most_rows * self.row_pixels)
        least = least or min(published["shortest_edge"], most)
        if least > most:
            raise ValueError(f"min_pixels ({least}) is more than max_pixels ({most})")
        return options | {"size": {"shortest_edge": least, "longest_edge": most}}

    def buckets(self, options: Mapping[str, Any], batch_rows: int) -> list[int]:
        largest = max(-(-options["size"]["longest_edge"] // (self.row_pixels * SMALLEST_PACK)), 1) * SMALLEST_PACK
        doubling = (SMALLEST_PACK << power for power in range(largest.bit_length()))
        return [*(rows for rows in doubling if rows < largest), largest]

    def grid(self, processed: Arrays) -> tuple[int, ...]:
        frames, height, width = processed["image_grid_thw"][0].tolist()
        return frames, height // self.merge, width // self.merge

    def split(self, processed: Arrays) -> list[Piece]:
        _, height, width = self.grid(processed)
        # The processor lists the patches square by square.
        row, column, down, right = np.indices((height, width, self.merge, self.merge), np.int32).reshape(4, -1)
        positions = np.stack([row * self.merge + down, column * self.merge + right], axis=1)
        return [Piece({"pixel_values": processed["pixel_values"], "patch_positions": positions}, height * width)]
