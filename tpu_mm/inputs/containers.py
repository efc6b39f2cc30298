"""Opens a file of audio or video with PyAV, and refuses one that is cut short.

A recorder that cannot seek leaves its lengths open, or writes a stand-in, and such a file counts as whole.

The lengths are read here because FFmpeg cannot tell the two apart. It marks the last packet of a streamed WAV as
corrupt, just as it does that of a cut one. It shows no sign of a cut Ogg, GIF or WMV, or of a cut near the end of an
MP3, AIFF or WebM. And packets that end before the stated duration may only mean that the last frame is held.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from tpu_mm.errors import RequestError

File = bytes | os.PathLike[str]

DAMAGED = "it is damaged or cut short"

# Most recorders' stand-ins for a length are 0, a round number, or a number from MIN_OPEN_LENGTH up.
MIN_OPEN_LENGTH = 0x7F000000
ROUND_LENGTHS = [2**power for power in range(20, 31)] + [10**power for power in range(6, 10)]
MAX_HEADER_BYTES = 64  # a recorder may subtract its header from a round length
HUGE_LENGTH = 2**28  # over two hours of speech

WAVE64_SIGNATURE = b"riff\x2e\x91\xcf\x11"
ASF_SIGNATURE = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
ASF_FILE_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
FLV_TAG_TYPES = (8, 9, 18)  # sound, picture and metadata


@contextmanager
def opened(file: File, kind: str) -> Iterator[Any]:
    """PyAV's container for a file that is whole and has a stream of this kind, "audio" or "video"."""
    import av  # on demand, since it takes a while

    with open_binary(file) as data:
        view = FileView(data)
        if _is_cut_short(view):
            raise ValueError(DAMAGED)
        options = {"protocol_whitelist": "none"}  # so that a playlist cannot make FFmpeg open anything else
        if _is_wav_past_its_length(view):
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
                raise ValueError(f"{DAMAGED} ({error.strerror})") from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns any error into a `RequestError` that names the item."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # decoders raise errors of every type for a bad file
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"cannot read {name}: {cause}") from error


def open_binary(file: File) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")


def read_bytes(file: File) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def file_digest(file: File) -> bytes:
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    with Path(file).open("rb") as data:
        return hashlib.file_digest(data, "sha256").digest()


class FileView:
    """Reads a file at any offset. Past its end there are no bytes, and every integer is 0."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)

    def read(self, offset: int, num_bytes: int) -> bytes:
        self._file.seek(min(offset, self.size))
        return self._file.read(num_bytes)

    def uint(self, offset: int, num_bytes: int = 1, byteorder: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(self.read(offset, num_bytes), byteorder)

    def vint_width(self, offset: int) -> int:
        """The bytes in a Matroska name or length: one more than the leading zero bits of its first."""
        return 9 - self.uint(offset).bit_length()


class _RiffChunk(NamedTuple):
    offset: int  # of its 8-byte header
    length: int  # of its content


def _is_cut_short(view: FileView) -> bool:
    """Whether the file ends before its own header or structure says that it does."""
    start = view.read(0, 12)
    if start.startswith(b"RIFF"):  # WAV and AVI
        return _riff_is_cut(view)
    if start.startswith(b"RF64"):
        return _ends_early(view, view.uint(28, 8, "little"))  # the samples' length
    if start.startswith(WAVE64_SIGNATURE):
        return _ends_early(view, view.uint(16, 8, "little"))
    if start.startswith(b".snd"):  # AU
        return _ends_early(view, view.uint(8, 4))
    if start.startswith(b"caff"):
        return _caf_is_cut(view)
    if start.startswith(ASF_SIGNATURE):  # WMA and WMV
        return _asf_is_cut(view)
    if start.startswith(b"FLV\x01"):
        return _flv_is_cut(view)
    if start.startswith(b"FORM"):  # AIFF
        return _ends_early(view, view.uint(4, 4))
    if start[4:8] == b"ftyp":  # MP4, MOV and M4A
        return _mp4_is_cut(view)
    if start.startswith(MATROSKA_SIGNATURE):  # WebM too
        return _matroska_is_cut(view)
    if start.startswith(b"OggS"):
        return _ogg_is_cut(view)
    if start.startswith(b"GIF8"):
        return _gif_is_cut(view)
    return _mp3_is_cut(view)


def _ends_early(view: FileView, stated_length: int, offset: int = 0) -> bool:
    """A stand-in does not count. That is a round number, or one that is out of all proportion to the file."""
    is_round = any(abs(stated_length - length) <= MAX_HEADER_BYTES for length in ROUND_LENGTHS)
    is_huge = stated_length >= MIN_OPEN_LENGTH or stated_length >= max(HUGE_LENGTH, 2 * view.size)
    return offset + stated_length > view.size and not is_round and not is_huge


def _is_wav_past_its_length(view: FileView) -> bool:
    """Whether it is a WAV with a small stand-in, such as its first block's length, at which FFmpeg would stop."""
    if view.read(0, 4) != b"RIFF" or view.read(8, 4) != b"WAVE":
        return False
    samples = _riff_content(view)
    if samples is None:
        return False
    stated_end = samples.offset + 8 + samples.length
    num_bytes_after = view.size - stated_end
    if num_bytes_after <= samples.length:
        return False
    following = view.read(stated_end, 9).removeprefix(b"\0")  # a chunk of odd length may be padded
    is_chunk = re.match(rb"[\w ]{4}", following) and int.from_bytes(following[4:8], "little") <= num_bytes_after
    is_tag = following.startswith((b"ID3", b"TAG"))
    return not is_chunk and not is_tag


def _riff_is_cut(view: FileView) -> bool:
    """It goes by the chunk of samples or frames, since many programs get the whole file's length wrong."""
    content = _riff_content(view)
    return content is not None and _ends_early(view, content.length, content.offset)


def _riff_content(view: FileView) -> _RiffChunk | None:
    """The chunk of a WAV's samples or an AVI's frames."""
    offset = 12
    while offset + 12 <= view.size:
        header = view.read(offset, 12)
        length = int.from_bytes(header[4:8], "little")
        if header.startswith(b"data") or header[8:] == b"movi":
            return _RiffChunk(offset, length)
        offset += 8 + length + length % 2
    return None


def _caf_is_cut(view: FileView) -> bool:
    offset = 8
    while offset + 12 <= view.size:
        length = view.uint(offset + 4, 8)
        if view.read(offset, 4) == b"data":
            return _ends_early(view, length, offset + 12)
        offset += 12 + length
    return False


def _asf_is_cut(view: FileView) -> bool:
    """One of the header's objects has the file's length, unless the file is a broadcast."""
    header_end = min(view.uint(16, 8, "little"), view.size)
    offset = 30
    while offset < header_end:
        if view.read(offset, 8) == ASF_FILE_PROPERTIES:
            is_broadcast = view.uint(offset + 88) & 1
            return not is_broadcast and _ends_early(view, view.uint(offset + 40, 8, "little"))
        object_length = view.uint(offset + 16, 8, "little")
        offset += max(object_length, 24)
    return False


def _flv_is_cut(view: FileView) -> bool:
    """A tag has 11 bytes before its content and 4 after it. The last tag's 4 may be missing."""
    offset = view.uint(5, 4)
    while view.uint(offset + 4) in FLV_TAG_TYPES:
        content_length = view.uint(offset + 5, 3)
        offset += 4 + 11 + content_length
    return offset > view.size


def _mp4_is_cut(view: FileView) -> bool:
    """Only the boxes of media and of its index count, since a phone may put bytes that are no box after the last."""
    offset = 0
    while offset + 8 <= view.size:
        length = view.uint(offset, 4)
        if length == 1:  # a 64-bit length follows the name
            length = view.uint(offset + 8, 8)
        if length < 8:  # 0 means to the end of the file
            return False
        if offset + length > view.size:
            return view.read(offset + 4, 4) in (b"mdat", b"moov", b"moof")
        offset += length
    return False


def _matroska_is_cut(view: FileView) -> bool:
    """The file is a header, and then a segment that holds everything else."""
    segment_start = _matroska_end(view, 0) or 0
    if view.read(segment_start, 4) != MATROSKA_SEGMENT:
        return False
    segment_end = _matroska_end(view, segment_start)
    return segment_end is not None and segment_end > view.size


def _matroska_end(view: FileView, offset: int) -> int | None:
    """The end of an element whose name has 4 bytes. None if its length is open, which is written as all ones."""
    width = view.vint_width(offset + 4)
    all_ones = 2 ** (7 * width) - 1
    length = view.uint(offset + 4, width) & all_ones
    if length == all_ones:
        return None
    return offset + 4 + width + length


def _ogg_is_cut(view: FileView) -> bool:
    """A page has a header of 27 bytes, the length of each of its segments, and then the segments."""
    offset = 0
    while view.read(offset, 4) == b"OggS":
        num_segments = view.uint(offset + 26)
        segment_lengths = view.read(offset + 27, num_segments)
        offset += 27 + num_segments + sum(segment_lengths)
    return offset > view.size


def _gif_is_cut(view: FileView) -> bool:
    """It may lack its closing byte, but not part of a block."""
    offset = 13 + _gif_palette_bytes(view.uint(10))
    while True:
        introducer = view.read(offset, 1)
        if introducer == b"!":  # an extension
            offset += 2
        elif introducer == b",":  # a frame
            offset += 11 + _gif_palette_bytes(view.uint(offset + 9))
        else:
            return offset > view.size
        while length := view.uint(offset):  # the data is in sub-blocks, and an empty one ends it
            offset += 1 + length
        offset += 1


def _gif_palette_bytes(flags: int) -> int:
    has_palette = flags & 0x80
    return 6 << (flags & 7) if has_palette else 0


def _mp3_is_cut(view: FileView) -> bool:
    """Only the Xing or Info header, which encoders put in the first frame, has the length."""
    frame_start = _id3_bytes(view)
    frame = view.read(frame_start, 56)
    header_in_frame = max(frame.find(b"Xing"), frame.find(b"Info"))
    if not frame.startswith(b"\xff") or header_in_frame < 0:
        return False
    header_start = frame_start + header_in_frame
    flags = view.uint(header_start + 4, 4)
    has_frame_count = flags & 1
    has_length = flags & 2
    if not has_length:
        return False
    length_offset = header_start + (12 if has_frame_count else 8)
    # Some encoders count the tags in the length and some do not, so it is compared with the whole file.
    return view.uint(length_offset, 4) > view.size


def _id3_bytes(view: FileView) -> int:
    """The size of the tag that starts the file, or 0. Its length is written with 7 bits in each byte."""
    if view.read(0, 3) != b"ID3":
        return 0
    length = 0
    for byte in view.read(6, 4):
        length = length << 7 | byte & 0x7F
    return 10 + length
