"""The videos that Pillow reads: animations, files of several pages, and vLLM's list of JPEGs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image, UnidentifiedImageError

from tpu_mm.inputs.containers import File, binary
from tpu_mm.inputs.images import POSTSCRIPT, as_viewed, decoding, load_image, open_file, pages_of
from tpu_mm.inputs.limits import MediaLimits
from tpu_mm.inputs.timeline import Footage, Timeline, timeline_of
from tpu_mm.inputs.urls import JPEG_LIST, decode_base64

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
