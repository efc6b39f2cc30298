"""Square tiles of one size, bucketed by their count. A tile, or a video's frame, is a piece."""

from dataclasses import dataclass, field

from tpu_mm.models.encoders.encoder import Arrays, Encoder, Extent, Options, Room, Shapes
from tpu_mm.records.request import Piece


@dataclass
class Tiles(Encoder):
    token_id: int
    tile: tuple[int, int, int]  # channels, height, width
    tile_patches: int
    tile_rows: int
    one_tile: Options = field(default_factory=dict)  # keeps the processor from splitting an image

    def patches(self, rows: int) -> int:
        return rows // self.tile_rows * self.tile_patches

    def shapes(self, rows: int) -> Shapes:
        return {"pixel_values": ((rows // self.tile_rows, *self.tile), "float32")}

    def buckets(self, options: Options, room: Room) -> list[int]:
        most = min(max(room.batch // self.tile_rows, 1), 8)
        return [self.tile_rows << power for power in range(most.bit_length())]

    def split(self, processed: Arrays) -> list[Piece]:
        pixels = processed["pixel_values"]
        return [Piece({"pixel_values": tile}, self.tile_rows) for tile in pixels.reshape(-1, 1, *pixels.shape[-3:])]

    def frame_rows(self, given: Options, room: Room, extent: Extent) -> float:
        return self.tile_rows

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else (Extent(1, *self.tile[1:]), self.one_tile)
