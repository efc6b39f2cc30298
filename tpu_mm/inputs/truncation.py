"""Whether a file of audio or video ends before its own structure does. FFmpeg plays what there is, and says nothing.

A recorder that cannot seek leaves its lengths open, and such a file counts as whole.
"""

import io
from typing import BinaryIO

OPEN_RIFF = 0x7F000000  # in place of a length, recorders write 0 or a number from here up
SEGMENT = b"\x18\x53\x80\x67"  # Matroska's


def is_cut_short(file: BinaryIO) -> bool:
    view = _View(file)
    start = view.read(0, 12)
    if start.startswith(b"RIFF"):
        return _riff(view)
    if start.startswith(b"RF64"):
        return int.from_bytes(view.read(28, 8), "little") > view.size  # the samples' length
    if start.startswith(b"FORM"):  # AIFF
        return view.size < view.number(4, 4) < OPEN_RIFF
    if start[4:8] == b"ftyp":
        return _boxes(view)
    if start.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska(view)
    if start.startswith(b"OggS"):
        return _ogg(view)
    if start.startswith(b"GIF8"):
        return _gif(view)
    return _mp3(view)


class _View:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, io.SEEK_END)

    def read(self, place: int, count: int) -> bytes:
        self._file.seek(min(place, self.size))
        return self._file.read(count)

    def number(self, place: int, count: int = 1) -> int:
        return int.from_bytes(self.read(place, count))


def _riff(view: _View) -> bool:
    """By the chunk of samples or frames, since many programs get the file's own length wrong."""
    place = 12
    while len(header := view.read(place, 12)) == 12:
        length = int.from_bytes(header[4:8], "little")
        if header.startswith(b"data") or header[8:] == b"movi":
            return length < OPEN_RIFF and place + length > view.size
        place += 8 + length + length % 2
    return False


def _boxes(view: _View) -> bool:
    """MP4, MOV and M4A. A phone may put bytes that are no box after the last."""
    place = 0
    while place + 8 <= view.size:
        length = view.number(place + 8, 8) if (short := view.number(place, 4)) == 1 else short
        if length < 8:  # 0 means to the end
            return False
        if place + length > view.size:
            return view.read(place + 4, 4) in (b"mdat", b"moov", b"moof")
        place += length
    return False


def _matroska(view: _View) -> bool:
    def end_of(place: int) -> int | None:
        width = 9 - view.number(place + 4).bit_length()
        unknown = 2 ** (7 * width) - 1
        length = view.number(place + 4, width) & unknown
        return None if length == unknown else place + 4 + width + length

    segment = end_of(0) or 0
    return view.read(segment, 4) == SEGMENT and (end_of(segment) or 0) > view.size


def _ogg(view: _View) -> bool:
    place = 0
    while view.read(place, 4) == b"OggS":
        segments = view.number(place + 26)
        place += 27 + segments + sum(view.read(place + 27, segments))
    return place > view.size


def _gif(view: _View) -> bool:
    """It may lack its closing byte, but not part of a block."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    place = 13 + palette(view.number(10))
    while (kind := view.read(place, 1)) in (b"!", b","):
        place += 2 if kind == b"!" else 11 + palette(view.number(place + 9))
        while length := view.number(place):
            place += 1 + length
        place += 1
    return place > view.size


def _mp3(view: _View) -> bool:
    """Only the header that encoders put in the first frame has the length."""
    start = 0
    if view.read(0, 3) == b"ID3":
        start = 10 + sum((byte & 0x7F) << 7 * (3 - n) for n, byte in enumerate(view.read(6, 4)))
    frame = view.read(start, 56)
    place = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or place < 0 or not (flags := view.number(start + place + 4, 4)) & 2:
        return False
    return view.number(start + place + 8 + 4 * (flags & 1), 4) > view.size  # some count their tags in, and some not
