"""Any image as a person sees it: upright, opaque and 8-bit sRGB."""

import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tpu_mm.errors import RequestError
from tpu_mm.inputs.base import USUAL, MediaLimits
from tpu_mm.inputs.colours import from_code_points, from_gamma, from_profile

END = b"\xff\xd9"
SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker that has a length, and that length
SCAN = 0xDA
NOISE = bytes(range(0xDB, 0, -7))  # it starts with ones, where the decoder would invent zeros
# Noise wherever a decoder might look for more: here, and after each restart marker. It stops at a marker that is one
# or two ahead of its count, so there are two orders.
FILLERS = [NOISE + b"".join(bytes([0xFF, 0xD0 + (first + n) % 8]) + NOISE for n in range(8)) for first in (0, 3)]


def with_end_marker(data: bytes, channels: int) -> bytes | None:
    """None if more is missing. The decoder invents what is, so the picture must not depend on what follows the data."""
    data = data.removesuffix(END[:1])
    if not _has_every_scan(data, channels):
        return None
    pictures = {_decoded_digest(data + filler + END) for filler in (b"", *FILLERS)}
    return data + END if len(pictures) == 1 else None


def _decoded_digest(data: bytes) -> bytes:
    return hashlib.sha256(Image.open(io.BytesIO(data)).tobytes()).digest()


def _has_every_scan(data: bytes, channels: int) -> bool:
    """A progressive file that is cut between two scans decodes, but is blurred."""
    finished: set[tuple[int, int]] = set()  # a channel, and one of its 64 coefficients
    place = 0
    while segment := SEGMENT.search(data, place):
        place = segment.start(2) + int.from_bytes(segment[2])
        if place > len(data):
            return False
        if segment[1][0] == SCAN:
            _, *selectors, first, last, bits = data[segment.end() : place]
            if not bits & 0x0F:  # no low bits are left for a later scan
                finished.update((channel, each) for channel in selectors[::2] for each in range(first, last + 1))
    return len(finished) >= 64 * channels


pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # it starts at half the limit
# Editors leave megabytes of XMP in one chunk. Pillow's limit on all chunks together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")  # Pillow would run it in Ghostscript
PAGED = ("TIFF", "HEIF", "DCX", "MIC", "IM", "SPIDER")  # other formats' frames are an animation, layers or previews
PREVIEW_OR_MASK = 0b101  # of a TIFF's NewSubfileType
# Where a format has the numbers of its primaries and its transfer curve, which Pillow does not read.
CODE_POINTS = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)\0[\0\1]", re.DOTALL),
    "AVIF": re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL),
}
HEADER_BYTES = 2**16
USUAL_WHITES = (255, 65535)  # beside 1
OVERSHOOT, DIMMEST = 1.5, 1 / 16  # of a usual white: how bright an image on that scale may be

# EXIF's orientation -> what undoes it
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(source: Any, name: str, limits: MediaLimits = USUAL) -> Image.Image:
    """`source` is a PIL image, an array, a file's bytes or a `Path`. `name` is for errors."""
    try:
        if isinstance(source, os.PathLike):
            with open(source, "rb") as file:
                source = file.read()
        if isinstance(source, bytes):
            return as_viewed(_decoded(source, limits))
        image = _in_memory(source)
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        image.load()
        return on_white(_upright(image))
    except UnidentifiedImageError as error:
        raise RequestError(f"cannot read {name}: it is empty, or not in a known image format") from error
    except Exception as error:  # decoders raise errors of every type for a bad file
        closed = isinstance(source, Image.Image) and getattr(source, "fp", True) is None and not str(error)
        cause = "its file was closed before it was loaded" if closed else getattr(error, "strerror", None) or error
        raise RequestError(f"cannot read {name}: {cause}") from error


def open_file(file: BinaryIO, limits: MediaLimits, formats: Sequence[str] | None = None) -> Image.Image:
    """Only its header is read."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this, and has no setting for a single file
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(limits.most_pixels + 1) // 2)
    file.seek(0)
    header = file.read(HEADER_BYTES)
    try:
        with decoding():
            image = Image.open(file, formats=list(formats) if formats else None)
    except Image.DecompressionBombError as error:
        raise limits.too_large("too large") from error
    limits.check_size(*image.size)
    if image.format in CODE_POINTS and (found := CODE_POINTS[image.format].search(header)):
        image.info["nclx_profile"] = {"color_primaries": ord(found[1]), "transfer_characteristics": ord(found[2])}
    return image


def pages_of(image: Image.Image) -> list[int]:
    """Pillow's numbers for a document's pages, or none if its format has no pages."""
    if image.format not in PAGED:
        return []
    pages, place = [], image.tell()
    with decoding():
        for number in range(getattr(image, "n_frames", 1)):
            if image.format == "TIFF":
                image.seek(number)
            if not getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & PREVIEW_OR_MASK:
                pages.append(number)
        if image.tell() != place:
            image.seek(place)
    return pages or [place]


def as_viewed(image: Image.Image) -> Image.Image:
    """A file's loaded image, converted from its own colour space."""
    info = image.info

    def in_srgb(opaque: Image.Image) -> Image.Image:
        if profile := info.get("icc_profile"):
            return from_profile(opaque, profile)
        if codes := info.get("nclx_profile"):
            return from_code_points(opaque, codes["color_primaries"], codes["transfer_characteristics"])
        if "gamma" in info and "srgb" not in info:
            return from_gamma(opaque, info["gamma"])
        return opaque

    return on_white(_upright(image), in_srgb)


def on_white(image: Image.Image, in_srgb: Callable[[Image.Image], Image.Image] = lambda opaque: opaque) -> Image.Image:
    """A new image in RGB. `in_srgb` converts its colours, before the white of another colour space is mixed in."""
    if image.mode.startswith("I") or image.mode == "F":  # PIL would clip these to 255
        image = _eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("L", "LA")
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    plain = in_srgb(image).convert("RGB")
    plain.info = {}  # or a second reader would rotate it again
    if alpha is None:
        return plain
    plain.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", plain.size, "white"), plain).convert("RGB")


@contextmanager
def decoding() -> Iterator[None]:
    """Each decoder has its own words for the same fault, and not all of them name it."""
    try:
        yield
    except (UnidentifiedImageError, Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged or cut short ({str(error).strip()[:80]})") from error


def _upright(image: Image.Image) -> Image.Image:
    """PIL's exif_transpose also rewrites the other tags, and fails if one of them is malformed."""
    try:
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # a viewer shows such a file as it is stored
        turn = None
    return image if turn is None else image.transpose(turn)


def _decoded(data: bytes, limits: MediaLimits) -> Image.Image:
    image = open_file(io.BytesIO(data), limits)
    pages = pages_of(image)
    if len(pages) > 1:
        raise ValueError(f"it has {len(pages)} pages; pass each page as an image of its own")
    if pages and pages[0] != image.tell() and image.format == "TIFF":  # a preview comes first
        image.seek(pages[0])
        limits.check_size(*image.size)
    with decoding():
        try:
            image.load()
        except OSError:
            if image.format != "JPEG" or not (whole := with_end_marker(data, len(image.getbands()))):
                raise
            image = Image.open(io.BytesIO(whole))
            image.load()
    return image


def _in_memory(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if hasattr(source, "__array__"):
        return _from_array(np.asarray(source))
    raise ValueError(f"it is a {type(source).__name__}; pass a PIL image, an array, a file's bytes or a pathlib.Path")


def _from_array(array: np.ndarray) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise ValueError(f"an array must be uint8 [height, width, channels], not {array.dtype} {list(array.shape)}")
    return Image.fromarray(array)


def _eight_bits(image: Image.Image) -> Image.Image:
    """NaN, which marks a pixel with no data, is black."""
    values = np.asarray(image)
    if not np.isfinite(values).any():
        raise ValueError("none of its pixels is finite")
    has_16_bits = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    white = 65535 if has_16_bits else _white_of(values)
    levels = np.nan_to_num(np.clip(values / white, 0, 1)) * 255
    levels[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(np.rint(levels).astype(np.uint8))


def _white_of(values: np.ndarray) -> float:
    """Floats and 32-bit numbers state no scale. It is judged by the bulk of the pixels, so a few cannot change it."""
    lit = values[np.isfinite(values) & (values > 0)]
    bright = float(np.quantile(lit, 0.99, method="lower")) if lit.size else 0
    if bright <= OVERSHOOT:
        return 1
    return next((white for white in USUAL_WHITES if DIMMEST * white <= bright <= OVERSHOOT * white), bright)
