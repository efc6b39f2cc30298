"""A video file's frames and their times, and the videos that Pillow reads.

A processor expects a steady frame rate. So frames of different durations are laid on a timeline of even ticks, and a
frame is repeated for each tick at which it is on show.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.containers import File, open_binary
from tpu_mm.inputs.fetch import JPEG_LIST, decode_base64
from tpu_mm.inputs.image_files import Size, as_viewed, decoding, load_image, open_file, page_indices, refuse_postscript

# A timeline's rate is one of these if one fits. Processors take up to 2 frames a second, but no more than a video has.
WHOLE_TICK_RATES = range(2, 61)
MIN_FALLBACK_TICK_RATE = 30
MAX_FALLBACK_TICK_RATE = 240
MAX_TICKS = 2**20  # so that a wild timestamp costs no memory
ROUNDING_SECONDS = 0.001  # many containers count in milliseconds
JITTER_SECONDS = 0.05

# Pillow's formats that can hold several frames. GIF is left to FFmpeg, which times it without decoding it.
PILLOW_FORMATS = ("PNG", "WEBP", "AVIF", "HEIF", "TIFF", "FLI", "DCX", "JPEG")
PILLOW_STILL_FORMATS = ("WEBP", "AVIF", "HEIF")  # even one frame is Pillow's, as FFmpeg may take a tile for the whole
# Browsers show a frame of up to 10 ms for 100 ms.
MAX_IGNORED_DURATION_MS = 10
DEFAULT_DURATION_MS = 100


class Timeline(NamedTuple):
    fps: float
    frame_at_tick: np.ndarray  # for each tick at that rate, the index of the frame that is on show


class Footage(NamedTuple):
    """A file's own frames, before any is chosen."""

    num_frames: int
    size: Size
    timeline: Timeline | None  # None if the frames have no times
    read_frames: Callable[[Sequence[int]], Iterator[Image.Image]]  # distinct ascending indices -> a picture at a time


def make_timeline(starts: np.ndarray, end: float, stated_fps: float | None = None) -> Timeline:
    """`starts` is when each frame appears, in ascending seconds from 0, and `end` is when the last one goes."""
    if fps := _steady_fps(starts, end, stated_fps):
        return Timeline(fps, np.arange(len(starts)))
    max_fps = max(MAX_TICKS, len(starts)) / end
    fps = min(_tick_rate(starts), max_fps)
    last_frame_tick = round(starts[-1] * fps)
    num_ticks = max(round(end * fps), last_frame_tick + 1)
    tick_middles = (np.arange(num_ticks) + 0.5) / fps
    return Timeline(fps, np.searchsorted(starts, tick_middles) - 1)


def _steady_fps(starts: np.ndarray, end: float, stated_fps: float | None) -> float | None:
    """The rate of an ordinary video, whose frames are its ticks. None for any other."""
    num_steps = len(starts) - 1
    step = float(starts[-1] / num_steps if num_steps else end)
    drift = np.abs(starts - step * np.arange(len(starts))).max()
    is_slide_show = step > 1 + ROUNDING_SECONDS
    is_uneven = drift >= min(step / 2, JITTER_SECONDS)
    holds_last_frame = end - starts[-1] - step > max(step / 2, JITTER_SECONDS)
    if is_slide_show or is_uneven or holds_last_frame:
        return None
    # Timestamps are rounded and the stated rate is not, so it wins if it is within a tenth of a frame over the video.
    if stated_fps and abs(stated_fps * step - 1) * max(num_steps, 1) < 0.1:
        return stated_fps
    return 1 / step


def _tick_rate(starts: np.ndarray) -> float:
    """The lowest rate at which every frame appears on a tick, or else one that is fine enough for most frames."""
    for rate in WHOLE_TICK_RATES:
        nearest_ticks = np.rint(starts * rate) / rate
        if np.abs(starts - nearest_ticks).max() <= ROUNDING_SECONDS:
            return float(rate)
    median_step = max(np.median(np.diff(starts)), 1 / MAX_FALLBACK_TICK_RATE)
    return float(max(1 / median_step, MIN_FALLBACK_TICK_RATE))


def pillow_footage(file: File, name: str, limits: MediaLimits) -> Footage | None:
    """None if the file is one for FFmpeg. `name` is for errors."""
    with open_binary(file) as data:
        if data.read(len(JPEG_LIST)) == JPEG_LIST:
            return _jpeg_list_footage(data.read().split(b","), name, limits)

    @contextmanager
    def open_image() -> Iterator[Image.Image]:
        with open_binary(file) as data:
            yield open_file(data, limits, PILLOW_FORMATS)

    try:
        with open_image() as image:
            with decoding():
                is_animated = getattr(image, "is_animated", False)
            if not is_animated and image.format not in PILLOW_STILL_FORMATS:
                return None
            pillow_indices, timeline = list_frames(image, limits)
    except UnidentifiedImageError:
        return None

    def read_frames(indices: Sequence[int]) -> Iterator[Image.Image]:
        with open_image() as image:
            for index in indices:
                _load_frame(image, pillow_indices[index], limits)
                yield as_viewed(image)

    (first,) = read_frames([0])
    return Footage(num_frames=len(pillow_indices), size=Size.of(first), timeline=timeline, read_frames=read_frames)


def list_frames(image: Image.Image, limits: MediaLimits) -> tuple[Sequence[int], Timeline | None]:
    """Pillow's indices of the frames, and their times unless they are pages."""
    if pages := page_indices(image):
        return pages, None
    first_index = 1 if image.info.get("default_image") else 0  # an APNG's picture for viewers that cannot play it
    indices = range(first_index, getattr(image, "n_frames", 1))
    starts_ms = []
    end_ms = 0.0
    for index in indices:
        _load_frame(image, index, limits)  # some formats give a frame's duration only with its pixels
        duration_ms = image.info.get("duration") or 0
        starts_ms.append(end_ms)
        end_ms += duration_ms if duration_ms > MAX_IGNORED_DURATION_MS else DEFAULT_DURATION_MS
        limits.check_seconds(end_ms / 1000)
    return indices, make_timeline(np.array(starts_ms) / 1000, end_ms / 1000)


def _load_frame(image: Image.Image, index: int, limits: MediaLimits) -> None:
    with decoding():
        image.seek(index)
    limits.check_size(image.width, image.height)
    with decoding():
        image.load()


def _jpeg_list_footage(base64_frames: list[bytes], name: str, limits: MediaLimits) -> Footage:
    def read_frames(indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            data = decode_base64(base64_frames[index])
            refuse_postscript(data)
            yield load_image(data, f"frame {index + 1} of {name}", limits)

    (first,) = read_frames([0])
    return Footage(num_frames=len(base64_frames), size=Size.of(first), timeline=None, read_frames=read_frames)
