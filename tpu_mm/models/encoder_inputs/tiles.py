"""Encoder inputs for towers that take tiles of one size.

A unit is one tile, or several where an embedding mixes patches from more than one. The patches that such an embedding
is made of are its taps, and their weights are its shares.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from transformers.image_processing_utils import select_best_resolution

from tpu_mm.models.encoder_inputs.base import (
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

FRAMES = "pixel_values_videos"  # the kwarg of a family that treats frames differently from images
TAPS = "taps"
SHARES = "shares"

MAX_BATCH_PATCHES = 8192  # a larger batch only takes more memory
MAX_BATCH_TILES = 8
MAX_CROPS = 256
BILINEAR_TAPS = 4
DOWNSCALE_TOLERANCE = 1.1  # a grid is scaled down only if its sides exceed their bound by more than this factor


@dataclass(kw_only=True)
class Tiles(EncoderLayout):
    token_id: int
    tile_shape: tuple[int, int, int]  # [channels, height, width]
    patches_per_tile: int
    embeds_per_tile: int
    one_tile_options: Options = field(default_factory=dict)  # these keep the processor from splitting an image
    pixels_kwarg: str = "pixel_values"
    max_items: int | None = None

    needs_image_size = False  # whether precomputed embeddings cannot be laid out without it

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds // self.embeds_per_tile * self.patches_per_tile

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_tiles = num_embeds // self.embeds_per_tile
        return {self.pixels_kwarg: KwargShape((num_tiles, *self.tile_shape), "float32")}

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        max_tiles = min(
            budget.batch // self.embeds_per_tile, MAX_BATCH_PATCHES // self.patches_per_tile, MAX_BATCH_TILES
        )
        return [num_tiles * self.embeds_per_tile for num_tiles in _powers_of_two(max(max_tiles, 1))]

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        pixels = processed[self.pixels_kwarg]
        tiles = pixels.reshape(-1, 1, *pixels.shape[-3:])
        return [EncoderUnit({self.pixels_kwarg: tile}, self.embeds_per_tile) for tile in tiles]

    def pixel_channels(self) -> np.ndarray:
        return np.arange(self.tile_shape[0])[:, None, None]

    def embeds_per_frame(self, requested: Options, budget: MediaBudget, extent: Extent) -> float:
        return self.embeds_per_tile

    def dummy_image(self, layout: list[int] | None) -> DummyImage | None:
        if layout or self.needs_image_size:
            return super().dummy_image(layout)
        _, height, width = self.tile_shape
        return DummyImage(Extent(1, height, width), self.one_tile_options)

    def _tap_shapes(self, num_embeds: int, num_taps: int) -> KwargShapes:
        shape = (num_embeds // self.embeds_per_tile, self.embeds_per_tile, num_taps)
        return {TAPS: KwargShape(shape, "int32"), SHARES: KwargShape(shape, "float32")}

    def _tapped_unit(self, tiles: np.ndarray, taps: np.ndarray, shares: np.ndarray, *, stride: int) -> EncoderUnit:
        """A unit of tiles that encode together.

        `taps` and `shares` are [embeds, taps]. A tap counts from the first tile's start, and a tile is `stride` long.
        """
        num_tiles = len(tiles)
        num_embeds = num_tiles * self.embeds_per_tile

        def by_tile(array: np.ndarray) -> np.ndarray:
            padded = np.pad(array, [(0, num_embeds - len(array)), (0, 0)])
            return padded.reshape(num_tiles, self.embeds_per_tile, -1)

        tile_starts = np.arange(num_tiles)[:, None, None] * stride
        kwargs = {
            self.pixels_kwarg: tiles,
            TAPS: (by_tile(taps) - tile_starts).astype(np.int32),  # the tower counts from each tile's own start
            SHARES: by_tile(shares).astype(np.float32),
        }
        return EncoderUnit(kwargs, num_embeds)

    def _with_multi_tile_buckets(self, buckets: list[int], min_tiles: int, max_tiles: int) -> list[int]:
        """Adds buckets for units of `min_tiles` to `max_tiles` tiles, leaving out any that is close to the largest."""
        tile_counts = [count for count in _powers_of_two(max_tiles * 3 // 4) if count >= min_tiles]
        tile_counts.append(max_tiles)
        added = {count * self.embeds_per_tile for count in tile_counts}
        return sorted(added.union(buckets))


def _powers_of_two(limit: int) -> list[int]:
    """1, 2, 4 and so on, up to and including `limit`."""
    return [1 << power for power in range(limit.bit_length())]


@dataclass(kw_only=True)
class AnyResolution(Tiles):
    """LLaVA-NeXT's layout: the whole image as one tile, and then a grid of tiles over it.

    Each tile's last embedding is the newline, which ends every row of the grid in the prompt.
    """

    grid_pinpoints: Sequence[Sequence[int]] = ()  # the heights and widths to choose from, in pixels

    max_spare_embeds = None
    needs_image_size = True

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        newline = self.embeds_per_tile - 1
        whole_image = np.arange(newline)
        grid = self._grid(processed)
        lines = [[newline]] if grid is None else np.pad(grid, [(0, 0), (0, 1)], constant_values=newline)
        return gather_from(token_ids == self.token_id, np.append(whole_image, lines))

    def _grid(self, processed: Arrays) -> np.ndarray | None:
        """The index of each patch's embedding, as [height, width] without the padding. None if there is one tile."""
        if processed["pixel_values"].shape[1] == 1:
            return None
        height, width = processed["image_sizes"][0].tolist()
        padded_height, padded_width = select_best_resolution((height, width), list(self.grid_pinpoints))
        tiles_down = padded_height // self.tile_shape[-1]
        tiles_across = padded_width // self.tile_shape[-1]
        side = math.isqrt(self.embeds_per_tile - 1)
        num_rows = tiles_down * side
        num_columns = tiles_across * side

        num_tiles = 1 + tiles_down * tiles_across
        by_tile = np.arange(num_tiles * self.embeds_per_tile).reshape(num_tiles, -1)
        patches = by_tile[1:, :-1]  # without the whole image, and without the newlines
        grid = patches.reshape(tiles_down, tiles_across, side, side).swapaxes(1, 2).reshape(num_rows, num_columns)

        # The rounding is that of transformers' unpad_image.
        if width / height > tiles_across / tiles_down:
            margin = (num_rows - int(round(height * (num_columns / width), 7))) // 2
            return grid[margin : num_rows - margin]
        margin = (num_columns - int(round(width * (num_rows / height), 7))) // 2
        return grid[:, margin : num_columns - margin]


@dataclass(kw_only=True)
class BoundedResolution(AnyResolution):
    """LLaVA-OneVision's layout, which scales a large grid down. That mixes its tiles, so such a grid is one unit."""

    max_area: int = 9  # in tiles

    depends_on_other_items = True

    def shapes(self, num_embeds: int) -> KwargShapes:
        return super().shapes(num_embeds) | self._tap_shapes(num_embeds, BILINEAR_TAPS)

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        buckets = super().buckets(options, budget)
        max_tiles = max(height * width for height, width in self.grid_pinpoints) // self.tile_shape[-1] ** 2
        min_scaled_tiles = math.floor(self.max_area * DOWNSCALE_TOLERANCE**2) + 1
        scaled_grid_fits = self.max_area * self.embeds_per_tile < budget.prompt
        if min_scaled_tiles <= max_tiles and scaled_grid_fits:
            return self._with_multi_tile_buckets(buckets, min_scaled_tiles, max_tiles)
        return buckets

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (tiles,) = processed["pixel_values"]
        grid = super()._grid(processed)
        if grid is None or self._scaled_shape(grid) == grid.shape:
            return [self._unscaled_unit(tile) for tile in tiles]
        return [self._unscaled_unit(tiles[0]), self._scaled_unit(tiles[1:], grid)]

    def _unscaled_unit(self, tile: np.ndarray) -> EncoderUnit:
        """Each embedding is its own patch, so that one graph serves both kinds of unit."""
        taps = np.arange(self.embeds_per_tile)[:, None].repeat(BILINEAR_TAPS, axis=1)
        shares = np.zeros(taps.shape)
        shares[:, 0] = 1
        return self._tapped_unit(tile[None], taps, shares, stride=self.embeds_per_tile)

    def _scaled_unit(self, tiles: np.ndarray, grid: np.ndarray) -> EncoderUnit:
        height, width = self._scaled_shape(grid)
        rows = linear_interpolation(grid.shape[0], height)
        columns = linear_interpolation(grid.shape[1], width)
        taps = grid[rows.taps[:, None, :, None], columns.taps[None, :, None, :]]  # [height, width, 2, 2]
        taps = taps - self.embeds_per_tile  # the whole image's tile is not in this unit
        shares = rows.shares[:, None, :, None] * columns.shares[None, :, None, :]
        return self._tapped_unit(
            tiles, taps.reshape(-1, BILINEAR_TAPS), shares.reshape(-1, BILINEAR_TAPS), stride=self.embeds_per_tile
        )

    def _grid(self, processed: Arrays) -> np.ndarray | None:
        grid = super()._grid(processed)
        if grid is None:
            return None
        shape = self._scaled_shape(grid)
        if shape == grid.shape:
            return grid
        return self.embeds_per_tile + np.arange(math.prod(shape)).reshape(shape)

    def _scaled_shape(self, grid: np.ndarray) -> tuple[int, ...]:
        max_patches = self.max_area * (self.embeds_per_tile - 1)
        ratio = math.sqrt(grid.size / max_patches)
        if ratio <= DOWNSCALE_TOLERANCE:
            return grid.shape
        return tuple(int(size // ratio) for size in grid.shape)


class Interpolation(NamedTuple):
    taps: np.ndarray  # [outputs, 2]: the two inputs that each output lies between
    shares: np.ndarray  # [outputs, 2]: their weights


def linear_interpolation(num_inputs: int, num_outputs: int) -> Interpolation:
    centres = np.maximum((np.arange(num_outputs) + 0.5) * num_inputs / max(num_outputs, 1) - 0.5, 0)
    lower = centres.astype(np.int32)
    upper = np.minimum(lower + 1, num_inputs - 1)
    upper_share = (centres % 1).astype(np.float32)
    return Interpolation(taps=np.stack([lower, upper], axis=1), shares=np.stack([1 - upper_share, upper_share], axis=1))


class CropRun(NamedTuple):
    """The crops of one unit."""

    start: int
    end: int
    pooled_patches: np.ndarray  # [embeds, taps], counted from the item's first crop; negative where there is none


@dataclass(kw_only=True)
class PooledCrops(Tiles):
    """Molmo 2's layout. Its tiles are called crops, and an embedding pools a square of patches that may cross them."""

    pooling_size: int = 2  # the patches along a side of a square
    modality: str = "image"

    size_option = "max_crops"
    max_spare_embeds = None
    needs_image_size = True

    @property
    def patch_width(self) -> int:
        return math.prod(self.tile_shape) // self.patches_per_tile

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_crops = num_embeds // self.embeds_per_tile
        pixels = KwargShape((num_crops, self.patches_per_tile, self.patch_width), "float32")
        return {"pixel_values": pixels} | self._tap_shapes(num_embeds, self.pooling_size**2)

    def pixel_channels(self) -> np.ndarray:
        return np.arange(self.patch_width)[None] % self.tile_shape[0]

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        compiled_size = [self.pooling_size, self.pooling_size]
        if list(requested.get("pooling_size", processor.pooling_size)) != compiled_size:
            raise ValueError(f"the {self.modality} encoder is compiled for a pooling_size of {compiled_size}")
        if self.modality == "video":
            return dict(requested)
        max_crops = requested.get("max_crops", processor.max_crops)
        if not isinstance(max_crops, int) or not 0 < max_crops <= MAX_CROPS:
            raise ValueError(f"max_crops must be a whole number from 1 to {MAX_CROPS}")
        return {**requested, "max_crops": max_crops}

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        buckets = super().buckets(options, budget)
        return self._with_multi_tile_buckets(buckets, min_tiles=1, max_tiles=options.get("max_crops", 1))

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        crops = processed[FRAMES if self.modality == "video" else "pixel_values"]
        units = []
        for run in self._runs(processed):
            is_patch = run.pooled_patches >= 0
            taps = np.where(is_patch, run.pooled_patches - run.start * self.patches_per_tile, 0)
            shares = is_patch / is_patch.sum(1, keepdims=True)
            units.append(self._tapped_unit(crops[run.start : run.end], taps, shares, stride=self.patches_per_tile))
        return units

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        indices = [
            run.start * self.embeds_per_tile + np.arange(len(run.pooled_patches)) for run in self._runs(processed)
        ]
        return gather_from(token_ids == self.token_id, np.concatenate(indices))

    def _runs(self, processed: Arrays) -> list[CropRun]:
        """A video has a run for each frame. An image has two: the first crop, which shows all of it, and the rest."""
        pooled_patches = processed[f"{self.modality}_token_pooling"]
        if self.modality == "video":
            frames = pooled_patches.reshape(-1, self.embeds_per_tile, pooled_patches.shape[1])
            return [CropRun(index, index + 1, frame) for index, frame in enumerate(frames)]
        num_crops = len(processed["pixel_values"])
        return [
            CropRun(0, 1, pooled_patches[: self.embeds_per_tile]),
            CropRun(1, num_crops, pooled_patches[self.embeds_per_tile :]),
        ]
