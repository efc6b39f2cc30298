"""A picture in any colour space -> sRGB, which models are trained on."""

import io
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFilter

D65_WHITE = (0.3127, 0.3290)


class Primaries(NamedTuple):
    """The chromaticity of each, as x and y."""

    red: tuple[float, float]
    green: tuple[float, float]
    blue: tuple[float, float]
    white: tuple[float, float] = D65_WHITE


# Videos and newer image formats name their primaries and transfer curve by code points: the numbers of ITU-T H.273.
BT709 = 1  # sRGB's primaries
BT2020 = 9
SRGB = 13  # its transfer curve
PQ = 16  # the two transfer curves of HDR
HLG = 18
P3_PRIMARIES = Primaries((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
# Those of standard-definition television are so near sRGB's that they are left out.
PRIMARIES = {
    BT709: Primaries((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    4: Primaries((0.670, 0.330), (0.210, 0.710), (0.140, 0.080)),  # NTSC of 1953
    8: Primaries((0.681, 0.319), (0.243, 0.692), (0.145, 0.049)),  # film
    BT2020: Primaries((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: P3_PRIMARIES,
    12: P3_PRIMARIES,
}
ADOBE_RGB_PRIMARIES = Primaries((0.640, 0.330), (0.210, 0.710), (0.150, 0.060))
ADOBE_RGB_EXPONENT = 563 / 256
CHROMATICITY_MARGIN = 0.01  # primaries this near sRGB's are taken for them
# CIE XYZ -> the cone responses that are scaled to adapt colours to another white
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
WHITE_NITS = 203  # the reference white of ITU-R BT.2408
HLG_PEAK_NITS = 1000  # its reference display
KNEE = 0.8  # light up to this share of white is kept, and all brighter light is compressed into the rest
TABLE_SIZE = 52  # a point at every fifth of the 256 levels
PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # an ICC profile's colour space -> Pillow's mode


def from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """`image` is opaque. As in a viewer, an ICC profile that is damaged or is for other channels is ignored."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES.get(source.profile.xcolor_space.strip(), "")
        is_grey_in_rgb = mode == "RGB" and image.mode == "L"
        if mode != image.mode and not is_grey_in_rgb:
            return image
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), inMode=mode, outMode="RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return image
    # There are many profiles of sRGB itself, and a conversion from one would only add rounding. A few colours tell.
    probe_colours = np.rint(_grid(6) * 255).astype(np.uint8)
    probe = Image.fromarray(probe_colours[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    if np.abs(change).max() <= 1:
        return image
    return transform.apply(image if image.mode == mode else image.convert(mode))


def from_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """`image` is opaque. HDR is tone-mapped."""
    if primaries not in PRIMARIES:
        primaries = BT2020 if transfer in (PQ, HLG) else BT709
    if primaries == BT709 and transfer not in TRANSFER_CURVES:
        return image
    return image.convert("RGB").filter(_lookup_table(PRIMARIES[primaries], transfer))


def from_gamma(image: Image.Image, gamma: float) -> Image.Image:
    """`image` is opaque, and `gamma` is a PNG's: its values are the light raised to that power."""
    exponent = _exponent(gamma)
    if exponent is None:
        return image
    light = np.linspace(0, 1, 256) ** exponent
    levels = np.rint(_srgb_signal(light) * 255).astype(int).tolist()
    return image.convert("RGB").point(levels * 3)


def from_chromaticities(image: Image.Image, chromaticities: Sequence[float], gamma: float | None) -> Image.Image:
    """`image` is opaque. The rest is a PNG's: x and y of white, red, green and blue. Impossible ones are ignored."""
    white, red, green, blue = zip(chromaticities[::2], chromaticities[1::2], strict=True)
    primaries = Primaries(red=red, green=green, blue=blue, white=white)
    is_near_srgb = np.allclose(primaries, PRIMARIES[BT709], atol=CHROMATICITY_MARGIN)
    if is_near_srgb or not _are_possible(primaries):
        return from_gamma(image, gamma) if gamma else image
    return image.convert("RGB").filter(_lookup_table(primaries, exponent=_exponent(gamma)))


def from_adobe_rgb(image: Image.Image) -> Image.Image:
    """`image` is opaque."""
    return image.convert("RGB").filter(_lookup_table(ADOBE_RGB_PRIMARIES, exponent=ADOBE_RGB_EXPONENT))


def _exponent(gamma: float | None) -> float | None:
    """The power that turns a PNG's values into light. None if sRGB's curve is to be used."""
    if gamma is None or not 0.1 <= gamma <= 10:
        return None
    is_near_srgb = abs(gamma * 2.2 - 1) < 0.05  # by libpng's margin
    return None if is_near_srgb else 1 / gamma


def _are_possible(primaries: Primaries) -> bool:
    """Whether they are colours, and white is a mix of the three."""
    if not all(y > 0 and x + y <= 1.001 for x, y in primaries):
        return False
    try:
        return bool((_rgb_to_xyz(primaries)[1] > 0).all())
    except np.linalg.LinAlgError:
        return False


@lru_cache(maxsize=8)
def _lookup_table(primaries: Primaries, transfer: int = SRGB, exponent: float | None = None) -> ImageFilter.Color3DLUT:
    """The conversion to sRGB, as a Pillow filter. An `exponent` takes the place of the transfer curve.

    FFmpeg cannot do this: PyAV's build has no zscale, and its scaler takes seconds to start and either clips
    highlights or dims everything else.
    """
    to_light = TRANSFER_CURVES.get(transfer, _srgb_light)
    grid = _grid(TABLE_SIZE)
    light = grid**exponent if exponent else to_light(grid)  # [points, 3], where white is 1
    to_xyz = _adaptation_to_d65(primaries.white) @ _rgb_to_xyz(primaries)
    to_srgb = np.linalg.solve(_rgb_to_xyz(PRIMARIES[BT709]), to_xyz)
    light = np.maximum(light @ to_srgb.T, 0)
    if transfer in (PQ, HLG):
        light = _tone_map(light)
    signal = _srgb_signal(np.minimum(light, 1))
    return ImageFilter.Color3DLUT(TABLE_SIZE, signal.astype(np.float32))


def _grid(size: int) -> np.ndarray:
    """[size ** 3, 3]: colours from 0 to 1, with red changing fastest."""
    blue, green, red = np.indices((size,) * 3).reshape(3, -1) / (size - 1)
    return np.stack([red, green, blue], 1)


def _rgb_to_xyz(primaries: Primaries) -> np.ndarray:
    """The 3x3 matrix from linear RGB to CIE XYZ. Its columns are scaled so that RGB of all ones is white."""
    matrix = np.stack([_xyz(primaries.red), _xyz(primaries.green), _xyz(primaries.blue)], axis=1)
    return matrix * np.linalg.solve(matrix, _xyz(primaries.white))


def _adaptation_to_d65(white: tuple[float, float]) -> np.ndarray:
    """The 3x3 matrix within CIE XYZ that makes this white sRGB's."""
    gains = (BRADFORD @ _xyz(D65_WHITE)) / (BRADFORD @ _xyz(white))
    return np.linalg.solve(BRADFORD, gains[:, None] * BRADFORD)


def _xyz(chromaticity: tuple[float, float]) -> np.ndarray:
    """The colour that has this chromaticity and a luminance of 1."""
    x, y = chromaticity
    return np.array([x, y, 1 - x - y]) / y


def _tone_map(light: np.ndarray) -> np.ndarray:
    """The three channels are scaled together, which keeps the hue."""
    brightest = np.maximum(light.max(1, keepdims=True), KNEE)
    excess = (brightest - KNEE) / (1 - KNEE)
    compressed = KNEE + (1 - KNEE) * excess / (1 + excess)
    return light * compressed / brightest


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
    dark = signal**2 / 3
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, dark, bright)
    luminance = scene @ _rgb_to_xyz(PRIMARIES[BT2020])[1]
    return scene * luminance[:, None] ** 0.2 * HLG_PEAK_NITS / WHITE_NITS


# Each curve's function from signal to light. Players show the other curves, such as BT.709's, as if they were sRGB's.
TRANSFER_CURVES: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    5: lambda signal: signal**2.8,  # PAL
    8: lambda signal: signal,  # linear
    9: lambda signal: 100 ** (signal - 1),  # logarithmic
    10: lambda signal: 10 ** (2.5 * (signal - 1)),  # logarithmic, with a wider range
    PQ: _pq_light,
    17: lambda signal: signal**2.6 * 52.37 / 48,  # cinema
    HLG: _hlg_light,
}
