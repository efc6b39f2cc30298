"""A grey image of 16-bit or 32-bit integers, or of floats -> 8 bits. Pillow itself would clip it to 255."""

from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

# Floats and 32-bit integers state no scale. White is one of these, if the bright pixels lie in the range below.
COMMON_WHITES = (1, 255, 65535)
MIN_SHARE_OF_WHITE = 1 / 16
MAX_SHARE_OF_WHITE = 1.05
MAX_UNDERSHOOT = 1 / 8  # of the bright pixels; filters leave values a little below black
OUTLIER_SHARE = 0.01  # at each end, so that a few pixels cannot change the scale

# A value marks pixels with no data if its magnitude is so many times that of every other value.
MARKER_RATIO = 100
COMMON_MARKER_RATIO = 1.1
COMMON_MARKERS = (999, 9999, 99999, 999999, -999, -9999, -99999, -999999, -32767, -32768)
MAX_MARKERS = 3

# A TIFF's tags and their values.
GDAL_NO_DATA = 42113
WHITE_IS_ZERO = 0
UNSIGNED = 1


class _Scale(NamedTuple):
    black: float
    white: float


def to_eight_bits(image: Image.Image) -> Image.Image:
    """NaN becomes black. Any other mark of a pixel with no data is off the scale, and so is black or white."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    if tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (UNSIGNED,))[0] == UNSIGNED:
        values = values.view(np.uint32)  # Pillow has only signed 32-bit integers
    is_finite = np.isfinite(values)
    if not is_finite.any():
        raise ValueError("none of its pixels is finite")

    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        num_bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        scale = _Scale(0, 2**num_bits - 1)
    else:
        scale = _guess_scale(_without_markers(values[is_finite].astype(float), tags.get(GDAL_NO_DATA)))
    levels = np.clip((values.astype(float) - scale.black) / (scale.white - scale.black), 0, 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        levels = 1 - levels
    levels[values == image.info.get("transparency", np.nan)] = 1
    return Image.fromarray(np.rint(np.nan_to_num(levels) * 255).astype(np.uint8))


def _without_markers(values: np.ndarray, stated_marker: str | None) -> np.ndarray:
    """The values less those that stand for no data. One of only two values is part of the picture."""
    try:
        measured = values[values != float(stated_marker or "nan")]
    except (TypeError, ValueError):  # the tag is no number
        measured = values
    if measured.size:
        values = measured
    for _ in range(MAX_MARKERS):
        extreme = max(values.min(), values.max(), key=abs)
        others = values[values != extreme]
        ratio = COMMON_MARKER_RATIO if extreme in COMMON_MARKERS else MARKER_RATIO
        if not others.size or not np.ptp(others) or abs(extreme) < ratio * np.abs(others).max():
            break
        values = others
    return values


def _guess_scale(values: np.ndarray) -> _Scale:
    """A common scale if one suits the values, and otherwise their own range."""
    if not np.ptp(values):  # a blank image has no range
        return _Scale(0, next((white for white in COMMON_WHITES if values[0] <= white), values[0]))
    nonzero = values[values != 0]  # a sparse picture's background would outnumber it
    dark = float(np.quantile(nonzero, OUTLIER_SHARE, method="higher"))
    bright = float(np.quantile(nonzero, 1 - OUTLIER_SHARE, method="lower"))
    if dark < -MAX_UNDERSHOOT * bright:
        return _Scale(dark, bright) if dark < bright else _Scale(values.min(), values.max())
    for white in COMMON_WHITES:
        if MIN_SHARE_OF_WHITE * white <= bright <= MAX_SHARE_OF_WHITE * white:
            return _Scale(0, white)
    is_far_from_zero = bright / 2 < dark < bright and len(nonzero) == len(values)  # as temperatures in kelvin are
    return _Scale(dark if is_far_from_zero else 0, bright)
