"""Any image as a person sees it: upright, opaque and 8-bit sRGB."""

import hashlib
import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tpu_mm.errors import MediaError
from tpu_mm.inputs.base import DEFAULT_LIMITS, MediaLimits
from tpu_mm.inputs.colours import from_adobe_rgb, from_chromaticities, from_code_points, from_gamma, from_profile
from tpu_mm.inputs.containers import DAMAGED, File, read_bytes
from tpu_mm.inputs.document_files import PREVIEW_OR_MASK
from tpu_mm.inputs.grey_levels import to_eight_bits

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # it starts at half the limit
# Editors leave megabytes of XMP in one chunk. Pillow's limit on all chunks together still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

# The formats that Pillow decodes by itself. Not among them are EPS, which it runs in Ghostscript; IPTC, whose content
# it opens as any format, EPS too; and those that it only identifies or hands to other code, such as WMF.
SAFE_FORMATS = {
    "AVIF", "BLP", "BMP", "CUR", "DCX", "DDS", "DIB", "FITS", "FLI", "FPX", "FTEX", "GBR", "GIF", "HEIF", "ICNS", "ICO",
    "IM", "IMT", "JPEG", "JPEG2000", "MCIDAS", "MIC", "MSP", "PCD", "PCX", "PIXAR", "PNG", "PPM", "PSD", "QOI", "SGI",
    "SPIDER", "SUN", "TGA", "TIFF", "WEBP", "XBM", "XPM", "XVTHUMB",
}  # fmt: skip
POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")  # its signatures
PAGED_FORMATS = ("TIFF", "HEIF", "DCX", "MIC", "IM", "SPIDER")  # others' frames are an animation, layers or previews

# Formats whose size and orientation are both known once the header is read.
HEADER_ORIENTED_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
# A PNG's orientation may follow its pixels, in a chunk that has one of these in its name or keyword.
PNG_ORIENTATION_MARKS = (b"eXIf", b"exif", b"XML:com.adobe.xmp")

# Where a format has the numbers of its primaries and its transfer curve, which Pillow does not read.
CODE_POINTS = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)\0[\0\1]", re.DOTALL),
    "AVIF": re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL),
}
HEADER_BYTES = 2**16  # searched for those

# Bits of the flags in a WebP's header.
WEBP_FLAGS_OFFSET = 20
WEBP_ANIMATION = 0x02
WEBP_ALPHA = 0x10

# Cameras mark Adobe RGB in EXIF, with no profile: as uncalibrated with this index, or with a colour space of its own.
ADOBE_RGB_INDEX = "R03"
EXIF_SRGB = 1
EXIF_ADOBE_RGB = 2

# EXIF's orientation -> what undoes it
UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

JPEG_END = b"\xff\xd9"
JPEG_SEGMENT = re.compile(rb"\xff(?P<marker>[\xc0-\xcf\xda-\xfe])(?P<length>..)", re.DOTALL)
JPEG_START_OF_SCAN = b"\xda"
JPEG_NOISE = bytes(range(0xDB, 0, -7))  # it starts with ones, where the decoder would invent zeros


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def of(cls, image: Image.Image) -> "Size":
        return cls(image.height, image.width)


def load_image(source: Any, name: str, limits: MediaLimits = DEFAULT_LIMITS) -> Image.Image:
    """`source` is a PIL image, an array, a file's bytes or a `Path`. `name` is for errors."""
    try:
        if isinstance(source, bytes | os.PathLike):
            return as_viewed(_decode(read_bytes(source), limits))
        image = _from_memory(source)
        if not image.width or not image.height:
            raise ValueError("it has no pixels")
        if _has_several_pages(image):
            raise ValueError(
                "it is an open file of several pages; pass each page as an image of its own, "
                "as with [page.copy() for page in ImageSequence.Iterator(image)]"
            )
        return as_given(image)
    except Exception as error:  # decoders raise errors of every type for a bad file
        raise MediaError(f"cannot read {name}: {_describe_failure(source, error)}") from error


def image_size(source: Any, name: str, limits: MediaLimits) -> Size:
    """The size of what `load_image` returns. For most files, no pixel is decoded."""
    if isinstance(source, bytes | os.PathLike):
        with suppress(Exception):  # load_image names the fault
            if size := _size_from_header(source, limits):
                return size
    return Size.of(load_image(source, name, limits))


def open_file(file: BinaryIO, limits: MediaLimits, formats: Sequence[str] | None = None) -> Image.Image:
    """Reads only the header. `formats` narrows SAFE_FORMATS."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this, and has no setting for a single file
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(limits.max_pixels + 1) // 2)
    file.seek(0)
    header = file.read(HEADER_BYTES)
    if header[8:16] == b"WEBPVP8X":
        file = _with_webp_alpha(header + file.read())
    try:
        with decoding():
            image = Image.open(file, formats=list(formats or _installed_safe_formats()))
    except Image.DecompressionBombError as error:
        raise limits.size_error("too large") from error
    limits.check_size(image.width, image.height)
    pattern = CODE_POINTS.get(image.format or "")
    match = pattern.search(header) if pattern else None
    if match:  # stored as pillow_heif stores a HEIF's
        image.info["nclx_profile"] = {"color_primaries": ord(match[1]), "transfer_characteristics": ord(match[2])}
        if image.format == "PNG":  # there, the code points take precedence over a profile
            image.info.pop("icc_profile", None)
    return image


def refuse_postscript(data: bytes) -> None:
    """This only gives the error a name. What keeps a file from Ghostscript is SAFE_FORMATS."""
    if data.startswith(POSTSCRIPT):
        raise ValueError("PostScript is not supported")


def page_indices(image: Image.Image) -> list[int]:
    """Pillow's frame indices of a document's pages. Empty if its format has no pages."""
    if image.format not in PAGED_FORMATS:
        return []
    current = image.tell()
    pages = []
    with decoding():
        for index in range(getattr(image, "n_frames", 1)):
            if image.format == "TIFF":
                image.seek(index)
            subfile_type = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
            if not subfile_type & PREVIEW_OR_MASK:
                pages.append(index)
        if image.tell() != current:
            image.seek(current)
    return pages or [current]


def as_given(image: Image.Image) -> Image.Image:
    """The current frame of a caller's image, upright and opaque, but with its colours as they are."""
    image.load()
    return on_white(_upright(image))


def as_viewed(image: Image.Image) -> Image.Image:
    """A file's loaded image, upright, opaque and converted from its own colour space."""
    info = image.info

    def to_srgb(opaque: Image.Image) -> Image.Image:
        if profile := info.get("icc_profile"):
            return from_profile(opaque, profile)
        if codes := info.get("nclx_profile"):
            return from_code_points(opaque, codes["color_primaries"], codes["transfer_characteristics"])
        if "srgb" in info:
            return opaque
        if "chromaticity" in info:
            return from_chromaticities(opaque, info["chromaticity"], info.get("gamma"))
        if "gamma" in info:
            return from_gamma(opaque, info["gamma"])
        return from_adobe_rgb(opaque) if _is_adobe_rgb(image) else opaque

    return on_white(_upright(image), to_srgb)


def on_white(image: Image.Image, to_srgb: Callable[[Image.Image], Image.Image] = lambda opaque: opaque) -> Image.Image:
    """A new image in RGB. `to_srgb` converts its colours first, since the white that is mixed in is sRGB's."""
    if image.mode.startswith("I") or image.mode == "F":  # PIL would clip these to 255
        image = to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("L", "LA")
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    result = to_srgb(image).convert("RGB")
    result.info = {}  # or a second reader would rotate it again
    if alpha is None:
        return result
    result.putalpha(alpha)
    background = Image.new("RGBA", result.size, "white")
    return Image.alpha_composite(background, result).convert("RGB")


@contextmanager
def decoding() -> Iterator[None]:
    """Gives Pillow's errors one wording. Each decoder has its own for a damaged file, and some are unclear."""
    try:
        yield
    except (UnidentifiedImageError, Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{DAMAGED} ({str(error).strip()[:80]})") from error


@cache
def _installed_safe_formats() -> tuple[str, ...]:
    """In the order in which Pillow tries them. Some need a library that may be missing."""
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name in SAFE_FORMATS)


def _describe_failure(source: Any, error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not in a known image format, and no PDF"
    has_no_file = isinstance(source, Image.Image) and getattr(source, "fp", True) is None
    if has_no_file and not str(error):  # Pillow fails a bare assertion
        return "its file was closed before it was loaded"
    return str(getattr(error, "strerror", None) or error)


def _with_webp_alpha(data: bytes) -> BinaryIO:
    """An animation is transparent wherever no frame covers it, but Pillow keeps that only if the header says so."""
    marked = bytearray(data)
    if len(marked) > WEBP_FLAGS_OFFSET and marked[WEBP_FLAGS_OFFSET] & WEBP_ANIMATION:
        marked[WEBP_FLAGS_OFFSET] |= WEBP_ALPHA
    return io.BytesIO(marked)


def _has_several_pages(image: Image.Image) -> bool:
    """For a caller's image. Seeking in it would undo their edits, so a TIFF's file is opened a second time."""
    if image.format not in PAGED_FORMATS or not getattr(image, "is_animated", False):
        return False
    if image.format == "TIFF":  # its other frames may be only previews
        with suppress(Exception):  # the file may be closed
            file = getattr(image, "filename", None) or image._fp  # type: ignore[attr-defined]
            with Image.open(file, formats=["TIFF"]) as reopened:
                return page_indices(reopened) != [image.tell()]
    return True


def _is_adobe_rgb(image: Image.Image) -> bool:
    with suppress(Exception):  # as in a viewer, a damaged EXIF block is ignored
        exif = image.getexif()
        colour_space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace, EXIF_SRGB)
        if colour_space in (EXIF_SRGB, EXIF_ADOBE_RGB):
            return colour_space == EXIF_ADOBE_RGB
        return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == ADOBE_RGB_INDEX
    return False


def _decode(data: bytes, limits: MediaLimits) -> Image.Image:
    refuse_postscript(data)
    image = open_file(io.BytesIO(data), limits)
    pages = page_indices(image)
    if len(pages) > 1:
        raise ValueError(f"it has {len(pages)} pages; pass each page as an image of its own")
    if image.format == "TIFF" and pages[0] != image.tell():  # a preview comes first
        image.seek(pages[0])
        limits.check_size(image.width, image.height)
    with decoding():
        try:
            image.load()
        except OSError:
            if image.format != "JPEG":
                raise
            mended = _with_jpeg_end(data, num_channels=len(image.getbands()))
            if mended is None:
                raise
            image = _open_jpeg(mended)
            image.load()
    return image


def _size_from_header(file: File, limits: MediaLimits) -> Size | None:
    """None if only decoding the file can tell."""
    data = read_bytes(file)
    image = open_file(io.BytesIO(data), limits)
    if image.format == "PNG" and not any(mark in data for mark in PNG_ORIENTATION_MARKS):
        return Size.of(image)
    if image.format not in HEADER_ORIENTED_FORMATS:
        return None
    if _orientation(image) in SIDEWAYS_ORIENTATIONS:
        return Size(height=image.width, width=image.height)
    return Size.of(image)


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # a viewer shows a file with a damaged EXIF block as it is stored
        return 1


def _upright(image: Image.Image) -> Image.Image:
    """PIL's exif_transpose also rewrites the other tags, and fails if one of them is malformed."""
    transpose = UPRIGHT_TRANSPOSES.get(_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def _from_memory(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if hasattr(source, "__array__"):
        return _from_array(np.asarray(source))
    raise ValueError(f"it is a {type(source).__name__}; pass a PIL image, an array, a file's bytes or a pathlib.Path")


def _from_array(array: np.ndarray) -> Image.Image:
    channel_counts = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channel_counts and array.shape[0] in channel_counts:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    is_grey = array.ndim == 2
    is_colour = array.ndim == 3 and array.shape[2] in channel_counts
    if array.dtype != np.uint8 or not (is_grey or is_colour):
        raise ValueError(f"an array must be uint8 [height, width, channels], not {array.dtype} {list(array.shape)}")
    return Image.fromarray(array)


def _open_jpeg(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=["JPEG"])


def _with_jpeg_end(data: bytes, num_channels: int) -> bytes | None:
    """The JPEG with its end marker added, or None if it lacks more than that.

    The decoder invents missing data and reports nothing. So the file is decoded with several fillers after it, and
    nothing is missing if they all give the same picture.
    """
    data = data.removesuffix(JPEG_END[:1])
    if not _has_every_scan(data, num_channels):
        return None
    # The decoder stops at a restart marker that is one or two ahead of its count, so there are two orders of them.
    fillers = [b"", _jpeg_filler(first_restart=0), _jpeg_filler(first_restart=3)]
    digests = set()
    for filler in fillers:
        picture = _open_jpeg(data + filler + JPEG_END)
        digests.add(hashlib.sha256(picture.tobytes()).digest())
    return data + JPEG_END if len(digests) == 1 else None


def _jpeg_filler(first_restart: int) -> bytes:
    """Noise wherever a decoder might look for more data: at once, and after each of the eight restart markers."""
    filler = JPEG_NOISE
    for restart in range(first_restart, first_restart + 8):
        filler += bytes([0xFF, 0xD0 + restart % 8]) + JPEG_NOISE
    return filler


def _has_every_scan(data: bytes, num_channels: int) -> bool:
    """A progressive JPEG that is cut between two scans decodes, but is blurred."""
    finished: dict[int, set[int]] = {}  # for each channel, which of its 64 coefficients have all their bits
    offset = 0
    while segment := JPEG_SEGMENT.search(data, offset):
        offset = segment.start("length") + int.from_bytes(segment["length"])
        if offset > len(data):
            return False
        if segment["marker"] != JPEG_START_OF_SCAN:
            continue
        _, *selectors, first_coefficient, last_coefficient, bit_positions = data[segment.end() : offset]
        if bit_positions & 0x0F:  # the low bits are left for a later scan
            continue
        for channel in selectors[::2]:
            finished.setdefault(channel, set()).update(range(first_coefficient, last_coefficient + 1))
    return sum(map(len, finished.values())) >= 64 * num_channels
