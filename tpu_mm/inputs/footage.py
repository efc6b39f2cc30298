"""A video file's frames and their times, and the videos that Pillow reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.containers import File, binary
from tpu_mm.inputs.fetch import JPEG_LIST, decode_base64
from tpu_mm.inputs.image_files import POSTSCRIPT, as_viewed, decoding, load_image, open_file, pages_of

WHOLE_RATES = range(2, 61)  # processors take up to 2 frames a second, and never more than a video has
USUAL_RATE, FASTEST_RATE = 30, 240
MOST_TICKS = 2**20  # so that a wild timestamp costs no memory
ROUNDING = 0.001  # seconds: many containers count in milliseconds
JITTER = 0.05  # seconds


class Timeline(NamedTuple):
    fps: float
    shown: np.ndarray  # for each tick at that rate, the number of the frame that is on show


class Footage(NamedTuple):
    """A file's own frames, before any is chosen."""

    frame_count: int
    size: tuple[int, int]  # height and width
    timeline: Timeline | None  # None if the frames have no times
    pictures: Callable[[Sequence[int]], Iterator[Image.Image]]  # from distinct ascending numbers, one at a time


def timeline_of(starts: np.ndarray, end: float, stated_fps: float | None = None) -> Timeline:
    """`starts` is when each frame appears, in ascending seconds from 0, and `end` is when the last one goes."""
    if fps := _steady_rate(starts, end, stated_fps):
        return Timeline(fps, np.arange(len(starts)))
    fps = min(_fitting_rate(starts), max(MOST_TICKS, len(starts)) / end)
    ticks = max(round(end * fps), round(starts[-1] * fps) + 1)
    middles = (np.arange(ticks) + 0.5) / fps
    return Timeline(fps, np.searchsorted(starts, middles) - 1)


def _steady_rate(starts: np.ndarray, end: float, stated_fps: float | None) -> float | None:
    """Of an ordinary video, which keeps its own frames. One with less than a frame a second is a slide show."""
    steps = len(starts) - 1
    step = float(starts[-1] / steps if steps else end)
    drift = np.abs(starts - step * np.arange(len(starts))).max()
    held = end - starts[-1] - step
    if step > 1 + ROUNDING or drift >= min(step / 2, JITTER) or held > max(step / 2, JITTER):
        return None
    if stated_fps and abs(stated_fps * step - 1) * max(steps, 1) < 0.1:  # timestamps are rounded, and it is not
        return stated_fps
    return 1 / step


def _fitting_rate(starts: np.ndarray) -> float:
    """The lowest at which every frame appears on a tick, or else one that is fine enough for most."""
    for rate in WHOLE_RATES:
        if np.abs(starts - np.rint(starts * rate) / rate).max() <= ROUNDING:
            return float(rate)
    usual_step = max(np.median(np.diff(starts)), 1 / FASTEST_RATE)
    return float(max(1 / usual_step, USUAL_RATE))


# Pillow's formats that can hold several frames, but for GIF, which FFmpeg times without decoding it.
FORMATS = ("PNG", "WEBP", "AVIF", "HEIF", "TIFF", "FLI", "DCX", "JPEG")
STILL_FORMATS = ("WEBP", "AVIF", "HEIF")  # FFmpeg may take a tile of one for the whole
SHORTEST_MS, UNSTATED_MS = 10, 100  # browsers show a frame of up to 10 ms for 100


def pillow_footage(file: File, name: str, limits: MediaLimits) -> Footage | None:
    """None if the file is one for FFmpeg. `name` is for errors."""
    with binary(file) as data:
        if data.read(len(JPEG_LIST)) == JPEG_LIST:
            return _jpeg_list(data.read().split(b","), name, limits)

    @contextmanager
    def reopened() -> Iterator[Image.Image]:
        with binary(file) as data:
            yield open_file(data, limits, FORMATS)

    try:
        with reopened() as image:
            with decoding():
                animated = getattr(image, "is_animated", False)
            if not animated and image.format not in STILL_FORMATS:
                return None
            numbers, timeline = frames_of(image, limits)
    except UnidentifiedImageError:
        return None

    def pictures(wanted: Sequence[int]) -> Iterator[Image.Image]:
        with reopened() as image:
            for number in wanted:
                _turn_to(image, numbers[number], limits)
                yield as_viewed(image)

    (first,) = pictures([0])
    return Footage(len(numbers), (first.height, first.width), timeline, pictures)


def frames_of(image: Image.Image, limits: MediaLimits) -> tuple[Sequence[int], Timeline | None]:
    """Pillow's numbers for the frames, and their times unless they are pages."""
    if pages := pages_of(image):
        return pages, None
    first = int(image.info.get("default_image", 0))  # an APNG's stand-in for viewers that cannot play it
    numbers = range(first, getattr(image, "n_frames", 1))
    milliseconds = [0.0]
    for number in numbers:
        _turn_to(image, number, limits)  # some formats give a frame's duration only with its pixels
        duration = image.info.get("duration") or 0
        milliseconds.append(milliseconds[-1] + (duration if duration > SHORTEST_MS else UNSTATED_MS))
        limits.check_seconds(milliseconds[-1] / 1000)
    return numbers, timeline_of(np.array(milliseconds[:-1]) / 1000, milliseconds[-1] / 1000)


def _turn_to(image: Image.Image, number: int, limits: MediaLimits) -> None:
    with decoding():
        image.seek(number)
    limits.check_size(*image.size)
    with decoding():
        image.load()


def _jpeg_list(texts: list[bytes], name: str, limits: MediaLimits) -> Footage:
    def pictures(wanted: Sequence[int]) -> Iterator[Image.Image]:
        for number in wanted:
            data = decode_base64(texts[number])
            if data.startswith(POSTSCRIPT):
                raise ValueError("PostScript is not supported")
            yield load_image(data, f"frame {number + 1} of {name}", limits)

    (first,) = pictures([0])
    return Footage(len(texts), (first.height, first.width), None, pictures)
