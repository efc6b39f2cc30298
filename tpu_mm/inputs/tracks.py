"""What an MP4, MOV or Matroska file says of a track, and PyAV does not pass on: its crop, and when its edits end.

Both formats are trees of named elements, which MP4 calls boxes.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import BinaryIO, NamedTuple, Self

from tpu_mm.inputs.containers import MATROSKA_SEGMENT, MATROSKA_SIGNATURE, FileView

# The names of Matroska's elements.
TRACKS = b"\x16\x54\xae\x6b"
TRACK_ENTRY = b"\xae"
VIDEO = b"\xe0"
CROP_LEFT = b"\x54\xcc"
CROP_TOP = b"\x54\xbb"
CROP_RIGHT = b"\x54\xdd"
CROP_BOTTOM = b"\x54\xaa"

# The bytes before the children of two MP4 boxes.
DESCRIPTIONS_HEADER_BYTES = 8  # a count of entries
VIDEO_ENTRY_HEADER_BYTES = 78  # a video's fixed fields
APERTURE_BYTES = 32  # four fractions


class CropBox(NamedTuple):
    """The part of a picture that is shown, in the order that Pillow takes."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class _Element:
    view: FileView
    name: bytes
    start: int  # of its content
    end: int

    @classmethod
    def root(cls, view: FileView) -> Self:
        return cls(view, name=b"", start=0, end=view.size)

    def children(self) -> Iterator[Self]:
        raise NotImplementedError

    def child(self, name: bytes, index: int = 0) -> Self | None:
        """Among the children that have this name, the one at `index`."""
        named = (child for child in self.children() if child.name == name)
        return next(islice(named, index, None), None)

    def find(self, *path: bytes) -> Self | None:
        """At each step of the path, the first child of that name."""
        element = self
        for name in path:
            child = element.child(name)
            if child is None:
                return None
            element = child
        return element


class _Mp4Box(_Element):
    def children(self) -> Iterator[Self]:
        offset = self.start
        while offset + 8 <= self.end:
            header_bytes = 8
            length = self.view.uint(offset, 4) or self.end - offset  # 0 means to the end
            if length == 1:  # a 64-bit length follows the name
                header_bytes = 16
                length = self.view.uint(offset + 8, 8)
            if not header_bytes <= length <= self.end - offset:
                return
            yield replace(self, name=self.view.read(offset + 4, 4), start=offset + header_bytes, end=offset + length)
            offset += length


class _MatroskaElement(_Element):
    def children(self) -> Iterator[Self]:
        offset = self.start
        while offset < self.end:
            name = self.view.read(offset, self.view.vint_width(offset))
            offset += len(name)
            width = self.view.vint_width(offset)
            if len(name) > 4 or width > 8:
                return
            length = self.view.uint(offset, width) % 2 ** (7 * width)
            start = offset + width
            end = min(start + length, self.end)  # an open length is all ones, and so runs to the parent's end
            yield replace(self, name=name, start=min(start, end), end=end)
            offset = end

    def uint(self, name: bytes) -> int:
        """The value of a child that is an integer, or 0 if there is none."""
        child = self.child(name)
        if child is None:
            return 0
        return self.view.uint(child.start, min(child.end - child.start, 8))


def visible_box(file: BinaryIO, track_index: int, width: int, height: int) -> CropBox:
    """The track's crop. As in FFmpeg, one that does not fit the picture is ignored."""
    view = FileView(file)
    read_crop = _matroska_crop if view.read(0, 4) == MATROSKA_SIGNATURE else _mp4_crop
    box = read_crop(view, track_index, width=width, height=height)
    if box and 0 <= box.left < box.right <= width and 0 <= box.top < box.bottom <= height:
        return box
    return CropBox(left=0, top=0, right=width, bottom=height)


def end_of_edits(file: BinaryIO, track_index: int) -> float | None:
    """The seconds that an MP4's or MOV's edit list plays for. FFmpeg cuts that to the time that its packets span."""
    view = FileView(file)
    movie_header = _Mp4Box.root(view).find(b"moov", b"mvhd")
    track = _mp4_track(view, track_index)
    edits = track.find(b"edts", b"elst") if track else None
    if not movie_header or not edits:
        return None
    # A box's first byte is its version, and version 1 has wider times.
    timescale_offset = 20 if view.uint(movie_header.start) else 12
    ticks_per_second = view.uint(movie_header.start + timescale_offset, 4)
    time_bytes = 8 if view.uint(edits.start) else 4
    entry_offsets = range(edits.start + 8, edits.end, 2 * time_bytes + 4)
    durations = [int.from_bytes(view.read(offset, time_bytes), signed=True) for offset in entry_offsets]
    if not ticks_per_second or min(durations, default=0) <= 0:  # a recorder left it open
        return None
    return sum(durations) / ticks_per_second


def _matroska_crop(view: FileView, track_index: int, width: int, height: int) -> CropBox | None:
    tracks = _MatroskaElement.root(view).find(MATROSKA_SEGMENT, TRACKS)
    track = tracks.child(TRACK_ENTRY, track_index) if tracks else None
    video = track.child(VIDEO) if track else None
    if video is None:
        return None
    return CropBox(
        left=video.uint(CROP_LEFT),
        top=video.uint(CROP_TOP),
        right=width - video.uint(CROP_RIGHT),
        bottom=height - video.uint(CROP_BOTTOM),
    )


def _mp4_crop(view: FileView, track_index: int, width: int, height: int) -> CropBox | None:
    """From the clean aperture box: a width, a height, and their offsets from the picture's centre."""
    track = _mp4_track(view, track_index)
    descriptions = track.find(b"mdia", b"minf", b"stbl", b"stsd") if track else None
    if descriptions is None:
        return None
    entries = replace(descriptions, start=descriptions.start + DESCRIPTIONS_HEADER_BYTES)
    entry = next(entries.children(), None)
    if entry is None:
        return None
    extensions = replace(entry, start=entry.start + VIDEO_ENTRY_HEADER_BYTES)
    aperture = extensions.child(b"clap")
    if aperture is None or aperture.end - aperture.start < APERTURE_BYTES:
        return None
    fractions = struct.iter_unpack(">ii", view.read(aperture.start, APERTURE_BYTES))
    values = [numerator / (denominator or 1) for numerator, denominator in fractions]
    crop_width, crop_height, x_offset, y_offset = values
    left = int((width - crop_width) / 2 + x_offset)
    top = int((height - crop_height) / 2 + y_offset)
    return CropBox(left=left, top=top, right=left + round(crop_width), bottom=top + round(crop_height))


def _mp4_track(view: FileView, track_index: int) -> _Mp4Box | None:
    movie = _Mp4Box.root(view).child(b"moov")
    return movie.child(b"trak", track_index) if movie else None
