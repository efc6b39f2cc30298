"""MiniCPM-V's crops: an overview of an image or a frame and, if that is large, slices that tile it.

Each crop has a size of its own and attends only within itself, so it is a unit. The processor gives all of an item's
crops as one strip of patches.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from tpu_mm.models.encoder_inputs.base import (
    NUM_CHANNELS,
    SEGMENT_IDS,
    Arrays,
    Brackets,
    EncoderLayout,
    Extent,
    KwargShape,
    KwargShapes,
    MediaBudget,
    Options,
)
from tpu_mm.models.encoder_inputs.patches import Grid
from tpu_mm.models.encoder_inputs.tiles import MAX_BATCH_PATCHES
from tpu_mm.request import EncoderUnit

TABLE_ROWS = "table_rows"  # a kwarg: each patch's row in the position table
MERGE_SIZES = {"16x": 4, "4x": 2}  # by downsample_mode: the patches along a side of an embedding
WINDOW_SIDE = 2  # each merge joins a window of so many rows and columns
MAX_SIDE_RATIO = 4  # of a crop's longer side to a square one's. A longer image is widened if its crops do not fit
BUCKET_MULTIPLE = 16
CROP_BRACKETS = 2  # the tokens before and after a crop's embeddings
IGNORED_OPTIONS = ("size", "crop_size", "do_center_crop", "do_pad", "pad_size")  # by the processor, silently


@dataclass(kw_only=True)
class Slices(EncoderLayout):
    token_id: int
    patch_size: int
    table_side: int
    downsample_mode: str
    video: bool = False

    needed_options = ("scale_resolution", "max_slice_nums", "slice_mode")
    size_option = "scale_resolution"
    fixed_sampling_fps = 1

    @property
    def merge_size(self) -> int:
        return MERGE_SIZES[self.downsample_mode]

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        if requested.get("downsample_mode", self.downsample_mode) != self.downsample_mode:
            raise ValueError(
                f"downsample_mode is {self.downsample_mode} here, and another needs another encoder; "
                "set it at start, at the top of --mm-processor-kwargs"
            )
        if requested.get("stack_frames", getattr(processor, "stack_frames", 1)) != 1:
            raise ValueError("stack_frames is not supported, so it must be 1; to take more frames, raise fps")
        if requested.get("patch_size", processor.patch_size) != self.patch_size:
            raise ValueError(f"patch_size must be the tower's, {self.patch_size}")
        for name in IGNORED_OPTIONS:
            if requested.get(name):
                raise ValueError(f"this model's processor ignores {name}; use scale_resolution and max_slice_nums")
        for name in ("scale_resolution", "max_slice_nums"):
            if not (isinstance(requested[name], int) and requested[name] > 0):
                raise ValueError(f"{name} must be a whole number above 0")
        return {**requested, "downsample_mode": self.downsample_mode}

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        """Room for one crop, for two, for four and so on. Crops differ little in size."""
        crop_embeds = min(self._max_crop_embeds(options), budget.prompt)
        smallest = math.ceil(crop_embeds / BUCKET_MULTIPLE) * BUCKET_MULTIPLE
        max_crops = min(budget.batch // smallest, MAX_BATCH_PATCHES // self.num_patches(smallest))
        return [smallest << power for power in range(max(max_crops, 1).bit_length())]

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds * self.merge_size**2

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_patches = self.num_patches(num_embeds)
        return {
            "pixel_values": KwargShape((num_patches, NUM_CHANNELS * self.patch_size**2), "float32"),
            TABLE_ROWS: KwargShape((num_patches,), "int32"),
            SEGMENT_IDS: KwargShape((num_patches,), "int32"),
        }

    def pixel_channels(self) -> np.ndarray:
        return np.arange(NUM_CHANNELS).repeat(self.patch_size**2)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (strip,) = processed["pixel_values_videos" if self.video else "pixel_values"]
        patches = strip.reshape(NUM_CHANNELS, self.patch_size, -1, self.patch_size).transpose(2, 0, 1, 3)
        units = []
        start = 0
        for grid in self._patch_grids(processed):
            order = _merge_order(grid, self.merge_size)
            rows = _table_indices(grid.height, self.table_side)
            columns = _table_indices(grid.width, self.table_side)
            table_rows = (rows[:, None] * self.table_side + columns).ravel()
            kwargs = {"pixel_values": patches[start + order].reshape(len(order), -1), TABLE_ROWS: table_rows[order]}
            units.append(EncoderUnit(kwargs, len(order) // self.merge_size**2))
            start += len(order)
        return units

    def number_brackets(self, processor: Any) -> Brackets:
        return Brackets(processor.image_id_start_token, processor.image_id_end_token)

    def embeds_per_frame(self, requested: Options, budget: MediaBudget, extent: Extent) -> float:
        """It counts the brackets too. The processor may cut one slice more than the area asks for."""
        num_crop_areas = extent.height * extent.width / requested["scale_resolution"] ** 2
        num_slices = min(math.ceil(num_crop_areas) + 1, requested["max_slice_nums"])
        is_sliced = requested["slice_mode"] and num_crop_areas > 1 and num_slices > 1
        num_crops = 1 + num_slices if is_sliced else 1
        return num_crops * (self._square_side(requested) ** 2 + CROP_BRACKETS)

    def _square_side(self, options: Options) -> float:
        """The embeddings along a side of a square crop, before it is rounded."""
        return options["scale_resolution"] / (self.patch_size * self.merge_size)

    def _max_crop_embeds(self, options: Options) -> int:
        """A crop is scaled to the square's area, and then each side is rounded, up by half an embedding at most."""
        side = self._square_side(options)
        thinnest = side / MAX_SIDE_RATIO
        sizes = []
        for short_side in range(max(round(thinnest), 1), math.ceil(side) + 1):
            unrounded = max(short_side - 0.5, thinnest) if short_side > 1 else thinnest
            sizes.append(short_side * math.floor(side**2 / unrounded + 0.5))
        return max(*sizes, 1)

    def _patch_grids(self, processed: Arrays) -> list[Grid]:
        """Of each crop."""
        return [Grid(*size) for size in processed["target_sizes_videos" if self.video else "target_sizes"].tolist()]


def _merge_order(grid: Grid, merge_size: int) -> np.ndarray:
    """An order of a crop's patches in which every merge joins four neighbouring rows, so that it is a reshape."""
    order = np.arange(grid.height * grid.width).reshape(*grid, 1)
    while order.shape[-1] < merge_size**2:
        height, width, num_merged = order.shape
        windows = order.reshape(height // WINDOW_SIDE, WINDOW_SIDE, width // WINDOW_SIDE, WINDOW_SIDE, num_merged)
        order = windows.transpose(0, 2, 1, 3, 4).reshape(height // WINDOW_SIDE, width // WINDOW_SIDE, -1)
    return order.ravel()


def _table_indices(length: int, table_side: int) -> np.ndarray:
    """The table's row for each of a crop's rows. Columns work the same way.

    transformers compares float32 fractions, which at some sizes gives the row before the exact one.
    """
    fractions = torch.arange(length) / length
    boundaries = torch.arange(1 / table_side, 1.0, 1 / table_side)
    return torch.bucketize(fractions, boundaries, right=True, out_int32=True).numpy()


class Crop(NamedTuple):
    start: int  # the index of its first embedding among the item's tokens
    grid: Grid  # in embeddings

    @property
    def end(self) -> int:
        return self.start + self.grid.height * self.grid.width


@dataclass(kw_only=True)
class CanvasSlices(Slices):
    """With M-RoPE on a canvas for each frame. The slices tile it, and the overview is stretched over it."""

    slice_start_id: int

    def positions(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """A frame's first token lies outside its canvas, so the item's has -1 for its height and width."""
        is_embed = token_ids == self.token_id
        starts = np.flatnonzero(is_embed[1:] & ~is_embed[:-1]) + 1
        frames: list[list[Crop]] = []
        for start, (height, width) in zip(starts.tolist(), self._patch_grids(processed), strict=True):
            if token_ids[start - 1] != self.slice_start_id:
                frames.append([])
            frames[-1].append(Crop(start, Grid(height // self.merge_size, width // self.merge_size)))

        positions = []
        origin = 0
        for overview, *slices in frames:
            places = _places_on_canvas(overview, slices)
            times = np.zeros((len(places), 1), places.dtype)
            positions.append(origin + np.hstack([times, places]))
            origin += places.max() + 1
        return np.concatenate(positions).T


def _places_on_canvas(overview: Crop, slices: list[Crop]) -> np.ndarray:
    """[tokens, 2]: the row and the column of each of a frame's tokens, with its brackets and newlines."""
    rows = _rows_of(slices)
    canvas = overview.grid
    if rows:
        canvas = Grid(len(rows) * slices[0].grid.height, len(rows[0]) * slices[0].grid.width)
    stretched = np.meshgrid(*map(_spread, overview.grid, canvas), indexing="ij")
    parts: list[Any] = [[(-1, -1)], np.stack(stretched, axis=-1).reshape(-1, 2), [canvas]]
    for row_index, row in enumerate(rows):
        top = row_index * row[0].grid.height
        if row_index:
            parts.append([(top - 1, canvas.width)])  # a newline lies just past the row that it ends
        for column_index, crop in enumerate(row):
            corner = np.array([top, column_index * crop.grid.width])
            places = corner + np.indices(crop.grid).reshape(2, -1).T
            parts += [places[:1], places, places[-1:]]  # its brackets lie on its corners
    return np.concatenate(parts)


def _rows_of(slices: list[Crop]) -> list[list[Crop]]:
    """Only a newline between two slices tells their rows, since the processor does not return its grid."""
    rows = [[slices[0]]] if slices else []
    for previous, crop in pairwise(slices):
        if crop.start - previous.end > CROP_BRACKETS:
            rows.append([])
        rows[-1].append(crop)
    return rows


def _spread(count: int, length: int) -> np.ndarray:
    """So many places from one edge of the canvas to the other. They round in float32, as transformers' do."""
    return torch.linspace(0, length - 1, count).round().long().numpy()
