"""Patches at native resolution, packed into buckets by their count.

A unit is what attends within itself: an image, or one time step of a video, which is the frames that share a patch.
A square of neighbouring patches becomes one embedding, and a grid counts those squares.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers.models.paddleocr_vl.image_processing_paddleocr_vl import smart_resize as paddle_smart_resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from tpu_mm.models.encoder_inputs.base import (
    MAX_EMBEDS_OPTION,
    NO_BRACKETS,
    NUM_CHANNELS,
    SEGMENT_IDS,
    SUBSEGMENTS,
    Arrays,
    Brackets,
    DummyImage,
    EncoderLayout,
    Extent,
    KwargShape,
    KwargShapes,
    MediaBudget,
    Options,
    packed_buckets,
    split_into_runs,
)
from tpu_mm.request import TEXT, EncoderUnit

LONE_PATCHES_BUCKET = 256
# To fit a video, its frames shrink to this many embeddings. After that frames are dropped, as in Qwen's own tools.
MIN_FRAME_EMBEDS = 128
TIMESTAMP_TOKENS = 10  # about as many as a time step's timestamp and brackets take


class Grid(NamedTuple):
    height: int
    width: int


class PixelBounds(NamedTuple):
    min_pixels: int
    max_pixels: int


class PositionTable(NamedTuple):
    """A learned square of position embeddings, which is interpolated to each image's size."""

    side: int
    mode: str
    align_corners: bool
    antialias: bool = False

    def weights(self, length: int) -> np.ndarray:
        """[length, side]: the weight of each of the table's rows in each of an image's. Columns work the same way."""
        identity = torch.eye(self.side)[None, None]
        resized = functional.interpolate(
            identity,
            size=(length, self.side),
            mode=self.mode,
            align_corners=self.align_corners,
            antialias=self.antialias,
        )
        return resized[0, 0].numpy()


@dataclass(kw_only=True)
class Patches(EncoderLayout):
    token_id: int
    patch_shape: tuple[int, ...]  # [channels, height, width] or [channels, frames, height, width]
    merge_size: int = 1  # the patches along a side of a square
    table: PositionTable | None = None
    window: int | None = None  # the squares along a side of an attention window

    @property
    def square_size(self) -> int:
        """The pixels along a side of a square."""
        return self.patch_shape[-1] * self.merge_size

    @abstractmethod
    def max_unit_embeds(self, options: Options) -> int:
        """The size of the largest unit under these options, however long the context is."""

    @abstractmethod
    def num_image_tokens(self, options: Options, extent: Extent) -> int:
        """How many the processor would give an image, without running it. ValueError if it would refuse the image."""

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return packed_buckets(min(self.max_unit_embeds(options), budget.prompt))

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds * self.merge_size**2

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_patches = self.num_patches(num_embeds)
        shapes = {
            "pixel_values": KwargShape((num_patches, math.prod(self.patch_shape)), "float32"),
            "patch_positions": KwargShape((num_patches, 2), "int32"),
            SEGMENT_IDS: KwargShape((num_patches,), "int32"),
        }
        if self.table:
            shapes["table_weights"] = KwargShape((num_patches, 2, self.table.side), "float32")
        if self.window:
            shapes[SUBSEGMENTS] = KwargShape((num_patches,), "int32")
        return shapes

    def pixel_channels(self) -> np.ndarray:
        num_channels, *channel_shape = self.patch_shape
        return np.arange(num_channels).repeat(math.prod(channel_shape))

    def _units(self, pixels: np.ndarray, grid: Grid) -> list[EncoderUnit]:
        """One unit for each time step. `pixels` lists each time step's patches, square by square."""
        merge_size = self.merge_size
        order, window_ids = self._window_order(grid)
        square_rows, square_columns = np.divmod(order.astype(np.int32)[:, None], grid.width)
        row_offsets, column_offsets = np.indices((merge_size, merge_size), np.int32).reshape(2, -1)
        patch_rows = (square_rows * merge_size + row_offsets).ravel()
        patch_columns = (square_columns * merge_size + column_offsets).ravel()

        shared = {"patch_positions": np.stack([patch_rows, patch_columns], axis=1)}
        if self.table:
            row_weights = self.table.weights(grid.height * merge_size)[patch_rows]
            column_weights = self.table.weights(grid.width * merge_size)[patch_columns]
            shared["table_weights"] = np.stack([row_weights, column_weights], axis=1)
        num_squares = len(order)
        steps = pixels.reshape(-1, num_squares, merge_size**2, pixels.shape[-1])
        if self.window:
            steps = steps[:, order]
            shared[SUBSEGMENTS] = window_ids.astype(np.int32).repeat(merge_size**2)
        num_patches = len(patch_rows)
        return [EncoderUnit({"pixel_values": step.reshape(num_patches, -1), **shared}, num_squares) for step in steps]

    def _square_by_square(self, patches: np.ndarray, grid: Grid) -> np.ndarray:
        """[patches, values], from an image's patches row by row."""
        by_row = patches.reshape(grid.height, self.merge_size, grid.width, self.merge_size, -1)
        return by_row.swapaxes(1, 2).reshape(-1, by_row.shape[-1])

    def _window_order(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """The order of the squares that puts each window's together, and each square's window in that order."""
        side = self.window or max(grid)
        rows, columns = np.indices(grid).reshape(2, -1)
        windows_across = math.ceil(grid.width / side)
        window_ids = rows // side * windows_across + columns // side
        order = np.argsort(window_ids, kind="stable")
        return order, window_ids[order]


@dataclass(kw_only=True)
class PatchRows(Patches):
    """For Pixtral's processor, which bounds the longest edge and does not cut the image into patches."""

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        options = dict(requested)
        default_edge = processor.size["longest_edge"]
        max_embeds = options.pop(MAX_EMBEDS_OPTION, None)
        if max_embeds:
            default_edge = min(default_edge, math.isqrt(max_embeds) * self.square_size)
        size = requested.get("size") or {"longest_edge": default_edge}
        has_one_key = isinstance(size, dict) and len(size) == 1
        if not (has_one_key and _is_pixel_count(size.get("longest_edge"))):
            raise ValueError('size must be a count of pixels under longest_edge, such as {"longest_edge": 1024}')
        return options | {"size": size}

    def max_unit_embeds(self, options: Options) -> int:
        return math.ceil(options["size"]["longest_edge"] / self.square_size) ** 2

    def num_image_tokens(self, options: Options, extent: Extent) -> int:
        longest_edge = max(extent.height, extent.width)
        ratio = max(longest_edge / options["size"]["longest_edge"], 1)
        num_rows = math.ceil(math.floor(extent.height / ratio) / self.square_size)
        num_columns = math.ceil(math.floor(extent.width / ratio) / self.square_size)
        if not num_rows or not num_columns:
            raise ValueError("a side is scaled down to nothing")
        return num_rows * (num_columns + 1)  # a break token ends each row

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (pixels,) = processed["pixel_values"]
        channels, height, width = pixels.shape
        size = self.square_size
        grid = Grid(height // size, width // size)
        cropped = pixels[:, : grid.height * size, : grid.width * size]
        patch_size = self.patch_shape[-1]
        patches = cropped.reshape(channels, -1, patch_size, grid.width * self.merge_size, patch_size)
        return self._units(self._square_by_square(patches.transpose(1, 3, 0, 2, 4), grid), grid)

    def dummy_image(self, layout: list[int] | None) -> DummyImage | None:
        if not layout:
            return None
        return DummyImage(Extent(1, *layout), {"size": {"longest_edge": max(layout)}})


@dataclass(kw_only=True)
class PatchGrid(Patches):
    """For processors like Qwen2-VL's, which bound the area. An embedding has a position in time, height and width."""

    video: bool = False
    size_counts_frames: bool = False  # whether the processor's bounds apply to all frames together
    positions_per_second: float | None = None  # without it, each time step is one position later
    replaced_brackets: Brackets = NO_BRACKETS

    own_options = ("min_pixels", "max_pixels")
    size_option = "max_pixels"
    layout_field = "image_grid_thw"
    resized = staticmethod(smart_resize)  # the processor's choice of a height and a width

    @property
    def frames_per_step(self) -> int:
        return math.prod(self.patch_shape[1:-2])

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        """Turns min_pixels and max_pixels, which bound an image or one frame as in vLLM, into the processor's `size`.

        Despite their names, that size's shortest_edge and longest_edge are bounds on the area.
        """
        options = dict(requested)
        max_embeds = options.pop(MAX_EMBEDS_OPTION, budget.video if self.video else None)
        min_pixels = options.pop("min_pixels", None)
        max_pixels = options.pop("max_pixels", None)
        size = dict(options.pop("size", None) or {})
        min_area = size.pop("shortest_edge", None)
        max_area = size.pop("longest_edge", None)
        bounds = [bound for bound in (min_pixels, max_pixels, min_area, max_area) if bound is not None]
        if size or not all(map(_is_pixel_count, bounds)):
            raise ValueError(
                "min_pixels and max_pixels, or size's shortest_edge and longest_edge, must be pixel counts"
            )

        num_steps = math.ceil(num_frames / self.frames_per_step)
        num_counted = self._num_counted_frames(num_steps)
        if min_pixels:
            min_area = min_pixels * num_counted
        if max_pixels:
            max_area = max_pixels * num_counted
        if not max_area:
            max_area = max(self._default_max_area(processor, max_embeds, num_steps), min_area or 0)
        if not min_area:
            min_area = min(processor.size["shortest_edge"], max_area)
        if min_area > max_area:
            raise ValueError(
                f"min_pixels ({min_area // num_counted}) is more than max_pixels ({max_area // num_counted})"
            )

        # The processor treats None as False, but with a warning.
        if getattr(processor, "cap_pixels_per_frame", False) is None:
            options.setdefault("cap_pixels_per_frame", False)
        return options | {"size": {"shortest_edge": min_area, "longest_edge": max_area}}

    def max_unit_embeds(self, options: Options) -> int:
        bounds = self._frame_bounds(options)
        min_embeds = bounds.min_pixels / self.square_size**2
        max_embeds = bounds.max_pixels / self.square_size**2
        # A small image is enlarged, and both its sides are rounded up. This covers aspect ratios of up to 20 to 1.
        enlarged_embeds = min_embeds + 5 * math.sqrt(min_embeds) + 1
        return math.ceil(max(max_embeds, enlarged_embeds))

    def num_image_tokens(self, options: Options, extent: Extent) -> int:
        bounds = self._frame_bounds(options)
        height, width = self.resized(
            extent.height,
            extent.width,
            factor=self.square_size,
            min_pixels=bounds.min_pixels,
            max_pixels=bounds.max_pixels,
        )
        return height * width // self.square_size**2

    def embeds_per_frame(self, requested: Options, budget: MediaBudget, extent: Extent) -> float:
        max_pixels = requested.get("max_pixels")
        if not max_pixels and not self.size_counts_frames:
            max_pixels = (requested.get("size") or {}).get("longest_edge")
        if not max_pixels:
            max_pixels = min(MIN_FRAME_EMBEDS, budget.item) * self.square_size**2
        min_pixels = requested.get("min_pixels") or 0
        num_pixels = max(min(max_pixels, extent.height * extent.width), min_pixels)
        embeds_per_step = max(num_pixels / self.square_size**2, 1)
        return embeds_per_step / self.frames_per_step

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        pixels = processed["pixel_values_videos" if self.video else "pixel_values"]
        return self._units(pixels, self._grid(processed))

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """The tokens are in the grid's order, and each time step's embeddings come out in window order."""
        in_grid_order = super().gather(processed, token_ids)
        order, _ = self._window_order(self._grid(processed))
        place_of_square = np.argsort(order)
        square = in_grid_order % len(order)
        step_start = in_grid_order - square
        return np.where(in_grid_order == TEXT, TEXT, step_start + place_of_square[square])

    def positions(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """M-RoPE: each embedding takes its place in the grid, and text resumes after the largest position."""
        height, width = self._grid(processed)
        step_interval = np.float32(1)  # float32, since transformers rounds a float32 product down
        if self.video and self.positions_per_second:
            step_interval = np.float32(self.positions_per_second) * np.float32(processed["second_per_grid_ts"][0])

        is_embed = token_ids == self.token_id
        run_starts = np.flatnonzero(np.diff(is_embed)) + 1
        positions = []
        next_position = 0
        for run in np.split(is_embed, run_starts):  # a run is all embeddings or all text
            if run[0]:
                num_steps = len(run) // (height * width)
                offsets = np.indices((num_steps, height, width)).reshape(3, -1)
                offsets[0] = offsets[0].astype(np.float32) * step_interval
            else:
                offsets = np.tile(np.arange(len(run)), (3, 1))
            positions.append(next_position + offsets)
            next_position += offsets.max() + 1
        return np.concatenate(positions, axis=1)

    def dummy_image(self, layout: list[int] | None) -> DummyImage | None:
        if not layout:
            return None
        _, height, width = layout  # in patches
        patch_size = self.patch_shape[-1]
        return DummyImage(Extent(1, height * patch_size, width * patch_size), {"do_resize": False})

    def _num_counted_frames(self, num_steps: int) -> int:
        """How many frames the processor adds up before it compares their area with its bounds."""
        return num_steps * self.frames_per_step if self.size_counts_frames else 1

    def _default_max_area(self, processor: Any, max_embeds: int | None, num_steps: int) -> int:
        """The checkpoint's bound, lowered if that is needed to stay within `max_embeds`."""
        published = processor.size["longest_edge"]
        if max_embeds is None:
            return published
        timestamp_tokens = TIMESTAMP_TOKENS if self.video and self.size_counts_frames else 0
        embeds_per_step = max(max_embeds // num_steps - timestamp_tokens, 1)
        return min(published, embeds_per_step * self.square_size**2 * self._num_counted_frames(num_steps))

    def _frame_bounds(self, options: Options) -> PixelBounds:
        """The bounds on an image, or on a frame in a video of one time step."""
        size = options["size"]
        num_counted = self._num_counted_frames(num_steps=1)
        return PixelBounds(size["shortest_edge"] // num_counted, size["longest_edge"] // num_counted)

    def _grid(self, processed: Arrays) -> Grid:
        _, height, width = processed["video_grid_thw" if self.video else "image_grid_thw"][0].tolist()
        return Grid(height // self.merge_size, width // self.merge_size)


@dataclass(kw_only=True)
class RasterGrid(PatchGrid):
    """For PaddleOCR-VL's processor, which lists patches row by row. The tower does not depend on their order."""

    resized = staticmethod(paddle_smart_resize)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        grid = self._grid(processed)
        return self._units(self._square_by_square(processed["pixel_values"], grid), grid)


@dataclass(kw_only=True)
class LonePatches(EncoderLayout):
    """For Fuyu's processor. No patch sees another, so any run of them is a unit."""

    token_id: int
    patch_width: int  # the number of values in a flattened patch
    max_items: int | None = None

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds

    def shapes(self, num_embeds: int) -> KwargShapes:
        return {"pixel_values": KwargShape((num_embeds, self.patch_width), "float32")}

    def pixel_channels(self) -> np.ndarray:
        return np.arange(self.patch_width) % NUM_CHANNELS

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return [LONE_PATCHES_BUCKET]

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        return split_into_runs("pixel_values", processed["pixel_values"], LONE_PATCHES_BUCKET)


def _is_pixel_count(value: Any) -> bool:
    return isinstance(value, int) and value > 0
