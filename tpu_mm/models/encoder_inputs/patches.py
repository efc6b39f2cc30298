"""Patches at native resolution, packed into buckets by their count. A piece is what attends within itself: an image,
or the frames that share a patch."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from tpu_mm.models.encoder_inputs.base import (
    MOST_ROWS,
    SEGMENT_IDS,
    SUBSEGMENTS,
    Arrays,
    EncoderLayout,
    Extent,
    KwargShapes,
    MediaBudget,
    Options,
    packs,
)
from tpu_mm.request import TEXT, EncoderUnit

LONE_PATCHES = 256  # their one bucket
FRAME_ROWS = 128  # a video loses frames before its frames get smaller than this, as in Qwen's own tools
STAMP_TOKENS = 10  # about as many as a time step's timestamp and brackets take


class PositionTable(NamedTuple):
    """A learned square of positions, stretched over each image."""

    side: int
    mode: str
    align_corners: bool

    def weights(self, length: int) -> np.ndarray:
        """[length, side]: the share of each of the table's rows, or columns, in each of an image's."""
        identity = torch.eye(self.side)[None, None]
        stretched = functional.interpolate(identity, (length, self.side), None, self.mode, self.align_corners)
        return stretched[0, 0].numpy()


@dataclass
class Patches(EncoderLayout):
    token_id: int
    patch: tuple[int, ...]  # channels, any frames, height, width
    merge: int = 1  # a square of so many patches on a side becomes one row
    table: PositionTable | None = None
    window: int | None = None  # rows on the side of an attention window

    @property
    def row_side(self) -> int:
        """In pixels."""
        return self.patch[-1] * self.merge

    @abstractmethod
    def most_rows(self, options: Options) -> int:
        """Of a piece under these options, however long the context is."""

    @abstractmethod
    def image_tokens(self, options: Options, extent: Extent) -> int:
        """How many the processor would give an image, without running it. ValueError if it would refuse the image."""

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        return packs(min(self.most_rows(options), room.prompt))

    def patches(self, rows: int) -> int:
        return rows * self.merge**2

    def shapes(self, rows: int) -> KwargShapes:
        patches = self.patches(rows)
        shapes: KwargShapes = {
            "pixel_values": ((patches, math.prod(self.patch)), "float32"),
            "patch_positions": ((patches, 2), "int32"),
            SEGMENT_IDS: ((patches,), "int32"),
        }
        if self.table:
            shapes["table_weights"] = ((patches, 2, self.table.side), "float32")
        if self.window:
            shapes[SUBSEGMENTS] = ((patches,), "int32")
        return shapes

    def pieces(self, pixels: np.ndarray, height: int, width: int) -> list[EncoderUnit]:
        """`pixels` lists the patches of each time step square by square, and the grid counts squares."""
        order, windows = self.window_order(height, width)
        row, column = np.divmod(order.astype(np.int32)[:, None], width)
        down, right = np.indices((self.merge, self.merge), np.int32).reshape(2, -1)
        ys, xs = (row * self.merge + down).ravel(), (column * self.merge + right).ravel()
        shared = {"patch_positions": np.stack([ys, xs], axis=1)}
        if self.table:
            along = self.table.weights(height * self.merge)[ys], self.table.weights(width * self.merge)[xs]
            shared["table_weights"] = np.stack(along, axis=1)
        steps = pixels.reshape(-1, len(order), self.merge**2, pixels.shape[-1])
        if self.window:
            steps, shared[SUBSEGMENTS] = steps[:, order], windows.astype(np.int32).repeat(self.merge**2)
        return [EncoderUnit({"pixel_values": step.reshape(len(ys), -1), **shared}, len(order)) for step in steps]

    def window_order(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The squares of a grid, so that each window's lie together, and the window of each."""
        side = self.window or max(height, width)
        row, column = np.indices((height, width)).reshape(2, -1)
        windows = row // side * -(-width // side) + column // side
        order = np.argsort(windows, kind="stable")
        return order, windows[order]


@dataclass
class PatchRows(Patches):
    """For Pixtral's processor, which bounds the longest edge and returns the image whole."""

    def options(self, processor: Any, given: Options, room: MediaBudget, frames: int = 1) -> dict[str, Any]:
        options = dict(given)
        edge = processor.size["longest_edge"]
        if rows := options.pop(MOST_ROWS, None):
            edge = min(edge, math.isqrt(rows) * self.row_side)
        size = given.get("size") or {"longest_edge": edge}
        edge = size.get("longest_edge") if isinstance(size, dict) and len(size) == 1 else None
        if not isinstance(edge, int) or edge < 1:
            raise ValueError('size must be a count of pixels under longest_edge, such as {"longest_edge": 1024}')
        return options | {"size": size}

    def most_rows(self, options: Options) -> int:
        return math.ceil(options["size"]["longest_edge"] / self.row_side) ** 2

    def image_tokens(self, options: Options, extent: Extent) -> int:
        ratio = max(max(extent.height, extent.width) / options["size"]["longest_edge"], 1)
        height, width = (math.ceil(math.floor(side / ratio) / self.row_side) for side in (extent.height, extent.width))
        if not height or not width:
            raise ValueError("a side is scaled down to nothing")
        return height * (width + 1)  # a token ends each row

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (pixels,), side = processed["pixel_values"], self.row_side
        channels, height, width = len(pixels), pixels.shape[1] // side, pixels.shape[2] // side
        grid = pixels[:, : height * side, : width * side].reshape(channels, height, side, width, side)
        return self.pieces(grid.transpose(1, 3, 0, 2, 4).reshape(height * width, -1), height, width)

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {"size": {"longest_edge": max(layout)}}) if layout else None


@dataclass
class PatchGrid(Patches):
    """For Qwen2-VL's processors and their heirs, which bound the area. Rows have a place in time, height and width."""

    video: bool = False
    size_counts_frames: bool = False  # whether the processor's bounds are on all frames together
    positions_per_second: float | None = None  # without it, each time step is one position later
    swallows: tuple[str, str] = ("", "")

    own_options = ("min_pixels", "max_pixels")
    size_option = "max_pixels"
    layout_field = "image_grid_thw"

    @property
    def depth(self) -> int:
        """Frames in a time step."""
        return self.patch[1]

    def options(self, processor: Any, given: Options, room: MediaBudget, frames: int = 1) -> dict[str, Any]:
        """The processor calls its bounds on the area edges. min_pixels and max_pixels, as vLLM's users know them,
        bound an image or one frame."""
        options, published, steps = dict(given), processor.size, -(-frames // self.depth)
        counted = steps * self.depth if self.size_counts_frames else 1
        rows = options.pop(MOST_ROWS, room.video if self.video else None)
        size = dict(options.pop("size", None) or {})
        bounds = [options.pop(name, None) for name in self.own_options]
        edges = [size.pop(name, None) for name in ("shortest_edge", "longest_edge")]
        if size or not all(each is None or (isinstance(each, int) and each > 0) for each in bounds + edges):
            raise ValueError(
                "min_pixels and max_pixels, or size's shortest_edge and longest_edge, must be pixel counts"
            )
        least, most = (bound * counted if bound else edge for bound, edge in zip(bounds, edges))
        if not most:
            most = published["longest_edge"]
            if rows is not None:
                stamp = STAMP_TOKENS if self.video and self.size_counts_frames else 0
                step_rows = max(rows // steps - stamp, 1)
                most = min(most, step_rows * self.row_side**2 * counted)
            most = max(most, least or 0)
        least = least or min(published["shortest_edge"], most)
        if least > most:
            raise ValueError(f"min_pixels ({least // counted}) is more than max_pixels ({most // counted})")
        if getattr(processor, "cap_pixels_per_frame", False) is None:  # what None means, without the warning
            options.setdefault("cap_pixels_per_frame", False)
        return options | {"size": {"shortest_edge": least, "longest_edge": most}}

    def most_rows(self, options: Options) -> int:
        least, most = (pixels / self.row_side**2 for pixels in self._areas(options))
        enlarged = least + 5 * math.sqrt(least) + 1  # both sides are then rounded up; this covers up to 20 to 1
        return math.ceil(max(most, enlarged))

    def image_tokens(self, options: Options, extent: Extent) -> int:
        height, width = smart_resize(extent.height, extent.width, self.row_side, *self._areas(options))
        return height * width // self.row_side**2

    def frame_rows(self, given: Options, room: MediaBudget, extent: Extent) -> float:
        edge = None if self.size_counts_frames else (given.get("size") or {}).get("longest_edge")
        most = given.get("max_pixels") or edge or min(FRAME_ROWS, room.item) * self.row_side**2
        pixels = max(min(most, extent.height * extent.width), given.get("min_pixels") or 0)
        return max(pixels / self.row_side**2, 1) / self.depth

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        _, height, width = self._grid(processed)
        return self.pieces(processed["pixel_values_videos" if self.video else "pixel_values"], height, width)

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        _, height, width = self._grid(processed)
        plain, place = super().gather(processed, token_ids), np.argsort(self.window_order(height, width)[0])
        return np.where(plain == TEXT, TEXT, plain - plain % len(place) + place[plain % len(place)])

    def positions(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """A run of rows takes its place in the grid, and text resumes after the largest."""
        _, height, width = self._grid(processed)
        interval = np.float32(1)  # transformers rounds a float32 product down
        if self.video and self.positions_per_second:
            interval = np.float32(self.positions_per_second) * np.float32(processed["second_per_grid_ts"][0])
        embedded, parts, first = token_ids == self.token_id, [], 0
        for run in np.split(embedded, np.flatnonzero(np.diff(embedded)) + 1):
            if run[0]:
                part = np.indices((len(run) // (height * width), height, width)).reshape(3, -1)
                part[0] = part[0].astype(np.float32) * interval
            else:
                part = np.tile(np.arange(len(run)), (3, 1))
            parts.append(first + part)
            first += part.max() + 1
        return np.concatenate(parts, axis=1)

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *(side * self.patch[-1] for side in layout[1:])), {"do_resize": False}) if layout else None

    def _areas(self, options: Options) -> tuple[int, int]:
        """The least and the most pixels of an image, or of a frame in a video of one time step."""
        counted = self.depth if self.size_counts_frames else 1
        return options["size"]["shortest_edge"] // counted, options["size"]["longest_edge"] // counted

    def _grid(self, processed: Arrays) -> tuple[int, int, int]:
        steps, height, width = processed["video_grid_thw" if self.video else "image_grid_thw"][0].tolist()
        return steps, height // self.merge, width // self.merge


@dataclass
class LonePatches(EncoderLayout):
    """For Fuyu's processor. No patch sees another, so any run of them is a piece."""

    token_id: int
    size: int  # of a patch, flat
    most_items: int | None = None

    def patches(self, rows: int) -> int:
        return rows

    def shapes(self, rows: int) -> KwargShapes:
        return {"pixel_values": ((rows, self.size), "float32")}

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        return [LONE_PATCHES]

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        pixels = processed["pixel_values"]
        runs = np.split(pixels, range(LONE_PATCHES, len(pixels), LONE_PATCHES))
        return [EncoderUnit({"pixel_values": run}, len(run)) for run in runs]

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        return (Extent(1, *layout), {}) if layout else None
