"""Opens a file of audio or video with PyAV, and refuses one that is cut short.

A recorder that cannot seek leaves its lengths open, or writes a stand-in, and such a file counts as whole.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tpu_mm.errors import RequestError

OPEN_LENGTH = 0x7F000000  # most recorders' stand-ins are 0 or a number from here up
HUGE_LENGTH = 2**28  # over two hours of speech
ROUND_LENGTHS = [2**power for power in range(20, 31)] + [10**power for power in range(6, 10)]
HEADER_BYTES = 64  # a recorder may take its header off a round length
WAVE64, ASF = b"riff\x2e\x91\xcf\x11", b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
ASF_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
SEGMENT = b"\x18\x53\x80\x67"  # Matroska's


def is_cut_short(file: BinaryIO) -> bool:
    view = View(file)
    start = view.read(0, 12)
    if start.startswith(b"RIFF"):
        return _riff(view)
    if start.startswith(b"RF64"):
        return _falls_short(view, int.from_bytes(view.read(28, 8), "little"))  # the samples' length
    if start.startswith(WAVE64):
        return _falls_short(view, int.from_bytes(view.read(16, 8), "little"))
    if start.startswith(b".snd"):  # AU
        return _falls_short(view, view.number(8, 4))
    if start.startswith(b"caff"):
        return _caf(view)
    if start.startswith(ASF):
        return _asf(view)
    if start.startswith(b"FLV\x01"):
        return _flv(view)
    if start.startswith(b"FORM"):  # AIFF
        return _falls_short(view, view.number(4, 4))
    if start[4:8] == b"ftyp":
        return _boxes(view)
    if start.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska(view)
    if start.startswith(b"OggS"):
        return _ogg(view)
    if start.startswith(b"GIF8"):
        return _gif(view)
    return _mp3(view)


def outruns_its_length(file: BinaryIO) -> bool:
    """Whether it is a WAV with a small stand-in, such as its first block's length, at which FFmpeg would stop."""
    view = View(file)
    if view.read(8, 4) != b"WAVE" or view.read(0, 4) != b"RIFF" or not (samples := _riff_content(view)):
        return False
    end = samples.place + 8 + samples.length
    if view.size - end <= samples.length:
        return False
    after = view.read(end, 9).removeprefix(b"\0")  # a chunk of odd length may be padded
    is_chunk = re.match(rb"[\w ]{4}", after) and int.from_bytes(after[4:8], "little") <= view.size - end
    return not is_chunk and not after.startswith((b"ID3", b"TAG"))


class _Chunk(NamedTuple):
    place: int
    length: int


class View:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, io.SEEK_END)

    def read(self, place: int, count: int) -> bytes:
        self._file.seek(min(place, self.size))
        return self._file.read(count)

    def number(self, place: int, count: int = 1) -> int:
        return int.from_bytes(self.read(place, count))


def _falls_short(view: View, length: int, start: int = 0) -> bool:
    """Of a stated length, unless that is a stand-in: a round number, or one that is out of all proportion."""
    is_round = any(abs(length - each) <= HEADER_BYTES for each in ROUND_LENGTHS)
    is_huge = length >= min(max(HUGE_LENGTH, 2 * view.size), OPEN_LENGTH)
    return start + length > view.size and not is_round and not is_huge


def _riff(view: View) -> bool:
    """By the chunk of samples or frames, since many programs get the file's own length wrong."""
    content = _riff_content(view)
    return content is not None and _falls_short(view, content.length, content.place)


def _riff_content(view: View) -> _Chunk | None:
    place = 12
    while len(header := view.read(place, 12)) == 12:
        length = int.from_bytes(header[4:8], "little")
        if header.startswith(b"data") or header[8:] == b"movi":
            return _Chunk(place, length)
        place += 8 + length + length % 2
    return None


def _caf(view: View) -> bool:
    place = 8
    while place + 12 <= view.size:
        length = view.number(place + 4, 8)
        if view.read(place, 4) == b"data":
            return _falls_short(view, length, place + 12)
        place += 12 + length
    return False


def _asf(view: View) -> bool:
    """WMA and WMV. One of the header's objects has the file's length."""
    place, header_end = 30, min(int.from_bytes(view.read(16, 8), "little"), view.size)
    while place < header_end:
        if view.read(place, 8) == ASF_PROPERTIES:
            is_broadcast = view.number(place + 88) & 1
            return not is_broadcast and _falls_short(view, int.from_bytes(view.read(place + 40, 8), "little"))
        place += max(int.from_bytes(view.read(place + 16, 8), "little"), 24)
    return False


def _flv(view: View) -> bool:
    """Each tag of sound, picture or metadata has 11 bytes before its content, and 4 after it that may be left out."""
    place = view.number(5, 4)
    while view.number(place + 4) in (8, 9, 18):
        place += 4 + 11 + view.number(place + 5, 3)
    return place > view.size


def _boxes(view: View) -> bool:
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


def _matroska(view: View) -> bool:
    def end_of(place: int) -> int | None:
        width = 9 - view.number(place + 4).bit_length()
        unknown = 2 ** (7 * width) - 1
        length = view.number(place + 4, width) & unknown
        return None if length == unknown else place + 4 + width + length

    segment = end_of(0) or 0
    return view.read(segment, 4) == SEGMENT and (end_of(segment) or 0) > view.size


def _ogg(view: View) -> bool:
    place = 0
    while view.read(place, 4) == b"OggS":
        segments = view.number(place + 26)
        place += 27 + segments + sum(view.read(place + 27, segments))
    return place > view.size


def _gif(view: View) -> bool:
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


def _mp3(view: View) -> bool:
    """Only the header that encoders put in the first frame has the length."""
    start = 0
    if view.read(0, 3) == b"ID3":
        start = 10 + sum((byte & 0x7F) << 7 * (3 - n) for n, byte in enumerate(view.read(6, 4)))
    frame = view.read(start, 56)
    place = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or place < 0 or not (flags := view.number(start + place + 4, 4)) & 2:
        return False
    return view.number(start + place + 8 + 4 * (flags & 1), 4) > view.size  # some count their tags in, and some not


File = bytes | os.PathLike[str]


def binary(file: File) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")


def file_digest(file: File) -> bytes:
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    with Path(file).open("rb") as data:
        return hashlib.file_digest(data, "sha256").digest()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """`name` is for errors."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # decoders raise errors of every type for a bad file
        raise RequestError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def opened(file: File, kind: str) -> Iterator[Any]:
    """It has a stream of this kind. With no protocol allowed, a playlist cannot make FFmpeg open anything else."""
    import av  # on demand, since it takes a while

    with binary(file) as data:
        if is_cut_short(data):
            raise ValueError("it is damaged or cut short")
        options = {"protocol_whitelist": "none"}
        if outruns_its_length(data):
            options["ignore_length"] = "1"
        data.seek(0)
        try:
            container = av.open(data, "r", options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"it is empty, cut short, or not in a known {kind} format") from error
        with container:
            if not any(stream.codec_context for stream in getattr(container.streams, kind)):
                raise ValueError(f"it has no {kind}")
            try:
                yield container
            except av.FFmpegError as error:
                raise ValueError(f"it is damaged or cut short ({error.strerror})") from error
