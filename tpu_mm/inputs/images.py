"""Any image, as a person sees it: upright, opaque and 8-bit RGB."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from tpu_mm.errors import RequestError
from tpu_mm.inputs.limits import USUAL, MediaLimits

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # it starts at half the limit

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
        image = _open(source, limits)
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        image.load()
        plain = _opaque_rgb(_upright(image))
        plain.info = {}  # or a second reader would rotate it again
        return plain
    except UnidentifiedImageError as error:
        raise RequestError(f"cannot read {name}: it is empty, or not in a known image format") from error
    except Exception as error:  # decoders raise errors of every type for a bad file
        closed = isinstance(source, Image.Image) and getattr(source, "fp", True) is None and not str(error)
        cause = "its file was closed before it was loaded" if closed else getattr(error, "strerror", None) or error
        raise RequestError(f"cannot read {name}: {cause}") from error


def open_file(data: bytes, limits: MediaLimits) -> Image.Image:
    """Only its header is read."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this, and has no setting for a single file
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(limits.most_pixels + 1) // 2)
    try:
        with _decoding():
            image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise limits.too_large("too large") from error
    limits.check_size(*image.size)
    return image


@contextmanager
def _decoding() -> Iterator[None]:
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


def _open(source: Any, limits: MediaLimits) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            source = file.read()
    if isinstance(source, bytes):
        image = open_file(source, limits)
        with _decoding():
            image.load()
        return image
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


def _opaque_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # PIL would clip these to 255
        if not np.isfinite(values := np.asarray(image)).all():
            raise ValueError("it has pixels that are not finite")
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255) if values.max() <= w), 65535)
        values = np.where(values == image.info.get("transparency", np.nan), white, values)
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
