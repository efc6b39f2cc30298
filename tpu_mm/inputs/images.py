"""Any image, as a person sees it: upright, opaque and 8-bit RGB."""

import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tpu_mm.errors import RequestError


def load_image(source: Any, name: str) -> Image.Image:
    """`source` is a PIL image, an array, a file's bytes or a `Path`. `name` is for errors."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = _open(source)
            if not image.width or not image.height:
                raise ValueError("it has no pixels")
            return _opaque_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError as error:
        raise RequestError(f"cannot read {name}: it is empty, or not in a known image format") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise RequestError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _open(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            source = file.read()
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source))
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
        values = np.asarray(image)
        white = 65535 if image.mode.startswith("I;16") else next((w for w in (1, 255) if values.max() <= w), 65535)
        values = np.where(values == image.info.get("transparency", np.nan), white, values)
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
