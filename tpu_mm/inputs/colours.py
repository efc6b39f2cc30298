"""A picture in any colour space -> sRGB, which models are trained on."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# Videos and newer image formats name their primaries and transfer curve by the numbers of ITU-T H.273.
UNSPECIFIED = 2
BT709, BT2020 = 1, 9
PQ, HLG = 16, 18
# The x and y of red, green and blue. Those of standard-definition television are so near sRGB's that they are left out.
P3 = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080)),  # NTSC of 1953
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049)),  # film
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: P3,
    12: P3,
}
D65 = 0.3127, 0.3290
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408's white paper, and its display
KNEE = 0.8  # of white: brighter light is squeezed into what is left
TABLE_SIZE = 52  # a point at every fifth of the 256 levels
PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """`image` is opaque. As in a viewer, an ICC profile that is damaged or is for other channels is passed over."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES.get(source.profile.xcolor_space.strip(), "")
        if mode != image.mode and (mode, image.mode) != ("RGB", "L"):
            return image
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return image
    # There are many profiles of sRGB itself, and a conversion from one would only add rounding.
    probe = Image.fromarray(np.rint(_grid(6) * 255).astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    if np.abs(change).max() <= 1:
        return image
    return transform.apply(image if image.mode == mode else image.convert(mode))


def from_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """`image` is opaque. HDR is tone-mapped."""
    if primaries not in PRIMARIES:
        primaries = BT2020 if transfer in (PQ, HLG) else BT709
    if primaries == BT709 and transfer not in CURVES:
        return image
    return image.convert("RGB").filter(_table(primaries, transfer))


def from_gamma(image: Image.Image, gamma: float) -> Image.Image:
    """`image` is opaque, and `gamma` is a PNG's: the power of the light that it stores."""
    if not 0.1 <= gamma <= 10 or abs(gamma * 2.2 - 1) < 0.05:  # libpng's margin for the usual one
        return image
    light = np.linspace(0, 1, 256) ** (1 / gamma)
    levels = np.rint(_srgb_signal(light) * 255).astype(int).tolist()
    return image.convert("RGB").point(levels * 3)


@lru_cache(maxsize=8)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """PyAV's FFmpeg has no zscale. Its scaler takes seconds to start, and either clips highlights or dims all else."""
    light = CURVES.get(transfer, _srgb_light)(_grid(TABLE_SIZE))  # [points, 3], where white is 1
    to_srgb = np.linalg.solve(_to_xyz(BT709), _to_xyz(primaries))
    light = np.maximum(light @ to_srgb.T, 0)
    if transfer in (PQ, HLG):
        light = _tone_mapped(light)
    signal = _srgb_signal(np.minimum(light, 1))
    return ImageFilter.Color3DLUT(TABLE_SIZE, signal.astype(np.float32))


def _grid(size: int) -> np.ndarray:
    """[size ** 3, 3]: colours from 0 to 1, with red changing fastest."""
    blue, green, red = np.indices((size,) * 3).reshape(3, -1) / (size - 1)
    return np.stack([red, green, blue], 1)


def _to_xyz(primaries: int) -> np.ndarray:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*PRIMARIES[primaries], D65))
    matrix = np.stack(colours, 1)
    return matrix * np.linalg.solve(matrix, white)


def _tone_mapped(light: np.ndarray) -> np.ndarray:
    """The three channels are scaled together, which keeps the hue."""
    brightest = np.maximum(light.max(1, keepdims=True), KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    squeezed = KNEE + (1 - KNEE) * excess / (1 + excess)
    return light * squeezed / brightest


def _srgb_signal(light: np.ndarray) -> np.ndarray:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _srgb_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _pq_light(signal: np.ndarray) -> np.ndarray:
    """By ITU-R BT.2100, table 4."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return ratio ** (1 / 0.1593017578125) * 10000 / WHITE_NITS


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    """By ITU-R BT.2100, table 5."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    luminance = scene @ _to_xyz(BT2020)[1]
    return scene * luminance[:, None] ** 0.2 * HLG_PEAK_NITS / WHITE_NITS


# Signal -> light. Players show the other curves, such as BT.709's, as if they were sRGB's.
CURVES: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    9: lambda signal: 100 ** (signal - 1),
    10: lambda signal: 10 ** (2.5 * (signal - 1)),
    PQ: _pq_light,
    17: lambda signal: signal**2.6 * 52.37 / 48,  # cinema
    HLG: _hlg_light,
}
