"""Tells a JPEG that lacks only its end marker, as some cameras write it, from one that is cut short."""

import hashlib
import io
import re

from PIL import Image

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
