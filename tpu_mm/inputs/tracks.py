"""What an MP4, MOV or Matroska file says of a track, and PyAV does not pass on: its crop, and when its edits end."""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple

from tpu_mm.inputs.containers import View

EBML = b"\x1a\x45\xdf\xa3"
SEGMENT, TRACKS, TRACK, VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
PIXEL_CROPS = b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa"  # left, top, right and bottom
# The bytes before a box's children: a count of entries, and a video's fixed fields.
DESCRIPTIONS_HEADER, VIDEO_ENTRY_HEADER = 8, 78


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class _Element(NamedTuple):
    name: bytes
    start: int  # of its content
    end: int


Children = Callable[[View, int, int], Iterator[_Element]]


def visible_box(file: BinaryIO, track: int, width: int, height: int) -> Box:
    """`track` counts from 0. As in FFmpeg, a crop that does not fit the picture is passed over."""
    view = View(file)
    read = _matroska_crop if view.read(0, 4) == EBML else _clean_aperture
    box = read(view, track, width, height)
    if box and 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height:
        return box
    return Box(0, 0, width, height)


def end_of_edits(file: BinaryIO, track: int) -> float | None:
    """In seconds, if it is an MP4 or MOV with an edit list. FFmpeg cuts that to the time that decoding takes."""
    view = View(file)
    movie = _find(view, _boxes, _Element(b"", 0, view.size), [b"moov"])
    header = _find(view, _boxes, movie, [b"mvhd"])
    edits = _find(view, _boxes, _find(view, _boxes, movie, [b"trak"], track), [b"edts", b"elst"])
    if not header or not edits:
        return None
    # A box's first byte is its version, and version 1 has wider times.
    per_second = view.number(header.start + (20 if view.number(header.start) else 12), 4)
    width = 8 if view.number(edits.start) else 4
    places = range(edits.start + 8, edits.end, 2 * width + 4)
    lengths = [int.from_bytes(view.read(place, width), signed=True) for place in places]
    if not per_second or min(lengths, default=0) <= 0:  # a recorder left it open
        return None
    return sum(lengths) / per_second


def _matroska_crop(view: View, track: int, width: int, height: int) -> Box | None:
    tracks = _find(view, _elements, _Element(b"", 0, view.size), [SEGMENT, TRACKS])
    entry = _find(view, _elements, tracks, [TRACK], track)
    if not (video := _find(view, _elements, entry, [VIDEO])):
        return None
    crops = (_find(view, _elements, video, [name]) for name in PIXEL_CROPS)
    left, top, right, bottom = (view.number(crop.start, min(crop.end - crop.start, 8)) if crop else 0 for crop in crops)
    return Box(left, top, width - right, height - bottom)


def _clean_aperture(view: View, track: int, width: int, height: int) -> Box | None:
    movie = _find(view, _boxes, _Element(b"", 0, view.size), [b"moov"])
    own = _find(view, _boxes, movie, [b"trak"], track)
    if not (descriptions := _find(view, _boxes, own, [b"mdia", b"minf", b"stbl", b"stsd"])):
        return None
    if not (entry := next(_boxes(view, descriptions.start + DESCRIPTIONS_HEADER, descriptions.end), None)):
        return None
    aperture = _find(view, _boxes, entry._replace(start=entry.start + VIDEO_ENTRY_HEADER), [b"clap"])
    if not aperture or aperture.end - aperture.start < 32:
        return None
    fractions = struct.iter_unpack(">ii", view.read(aperture.start, 32))
    kept_width, kept_height, across, down = (above / (below or 1) for above, below in fractions)
    left = int((width - kept_width) / 2 + across)  # the offsets are from the centre
    top = int((height - kept_height) / 2 + down)
    return Box(left, top, left + round(kept_width), top + round(kept_height))


def _find(
    view: View, children: Children, parent: _Element | None, path: Sequence[bytes], skipped: int = 0
) -> _Element | None:
    """At each step, the first child of that name after `skipped` others."""
    for name in path:
        if parent:
            named = (child for child in children(view, parent.start, parent.end) if child.name == name)
            parent = next(islice(named, skipped, None), None)
    return parent


def _boxes(view: View, place: int, end: int) -> Iterator[_Element]:
    while place + 8 <= end:
        header, length = 8, view.number(place, 4) or end - place
        if length == 1:
            header, length = 16, view.number(place + 8, 8)
        if not header <= length <= end - place:
            return
        yield _Element(view.read(place + 4, 4), place + header, place + length)
        place += length


def _elements(view: View, place: int, end: int) -> Iterator[_Element]:
    """A name's and a length's first byte says how wide it is. An open length is all ones, and runs to the end."""
    while place < end:
        name = view.read(place, 9 - view.number(place).bit_length())
        place += len(name)
        width = 9 - view.number(place).bit_length()
        if len(name) > 4 or width > 8:
            return
        start = place + width
        place = min(start + view.number(place, width) % 2 ** (7 * width), end)
        yield _Element(name, min(start, place), place)
