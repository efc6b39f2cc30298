"""Opens a file of audio or video with PyAV, and refuses one that is cut short or has another joined to it.

A recorder that cannot seek leaves its lengths open, or writes a stand-in, and such a file counts as whole.

The lengths are read here because FFmpeg cannot tell the two apart. It marks the last packet of a streamed WAV as
corrupt, just as it does that of a cut one. It shows no sign of a cut Ogg, GIF or WMV, or of a cut near the end of an
MP3, AIFF or WebM. And packets that end before the stated duration may only mean that the last frame is held.
"""

import hashlib
import io
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from tpu_mm.errors import MediaError, RequestError

File = bytes | os.PathLike[str]

DAMAGED = "it is damaged or cut short"
CLOCK_JUMP_SECONDS = 10  # as in FFmpeg, a longer jump is no pause, in a format whose clock may restart

# Most recorders' stand-ins for a length are 0, a round number, or a number from MIN_OPEN_LENGTH up.
MIN_OPEN_LENGTH = 0x7F000000
ROUND_FACTORS = (1, 2, 3, 4, 5, 15, 25)  # others, such as 8 and 16, give the true lengths of whole seconds of sound
ROUND_MEGABYTES = [factor * 10**power for factor in ROUND_FACTORS for power in range(4)]
ROUND_LENGTHS = [2**power for power in range(20, 31)]
ROUND_LENGTHS += [count * megabyte for count in ROUND_MEGABYTES for megabyte in (10**6, 2**20)]
MAX_HEADER_BYTES = 64  # a recorder may subtract its header from a round length
HUGE_LENGTH = 2**28  # over two hours of speech
MAX_STRAY_BYTES = 512  # after a WAV's samples; more are samples too
WAV_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LIST", b"id3 ")

WAVE64_SIGNATURE = b"riff\x2e\x91\xcf\x11"
ASF_SIGNATURE = b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
ASF_FILE_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
FLV_TAG_TYPES = (8, 9, 18)  # sound, picture and metadata

# The starts of files that FFmpeg does not read on into. Each is too long to occur in media by chance.
RIFF_START = re.compile(rb"RIFF.{4}(WAVE(fmt |JUNK|LIST|bext)|AVI LIST)", re.DOTALL)
AIFF_START = re.compile(rb"FORM.{4}AIF[FC]", re.DOTALL)
MATROSKA_START = re.compile(MATROSKA_SIGNATURE + rb".{1,40}\x42\x82.{1,8}(webm|matroska)", re.DOTALL)
SEARCH_BYTES = 2**16  # read at a time
MAX_START_BYTES = 64  # that one of those matches
MAX_JOINED_FILES = 10_000

# torchvision turns FFmpeg's log on. Without a handler, Python would print its lines bare among ours.
logging.getLogger("libav").addHandler(logging.NullHandler())


@contextmanager
def opened(file: File, kind: str) -> Iterator[Any]:
    """PyAV's container for a file that is whole and has a stream of this kind, "audio" or "video"."""
    import av  # on demand, since it takes a while

    with open_binary(file) as data:
        view = FileView(data)
        if _is_cut_short(view):
            raise ValueError(DAMAGED)
        if _next_file_offset(view):
            raise ValueError(f"it is several files joined end to end; pass each as a {kind} of its own")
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


def stated_seconds(file: File, name: str) -> float:
    """How long a file with audio says that it lasts, or 0. It decodes nothing, and `name` is for errors."""
    with reading(name):
        seconds = 0.0
        for part in split_joined(file):
            with opened(part, "audio") as container:
                seconds += max(container.duration or 0, 0) / 10**6
        return seconds


def may_restart_clock(container: Any) -> bool:
    """Whether its format lets recordings follow each other, each with its own clock, as MPEG-TS and Ogg do."""
    from av.format import Flags

    return bool(container.format.flags & Flags.ts_discont.value)


def split_joined(file: File) -> Iterator[File]:
    """The files that were joined end to end, as by `cat`, to make this one. For most files, that is the file itself."""
    with open_binary(file) as data:
        view = FileView(data)
        for _ in range(MAX_JOINED_FILES):
            length = _next_file_offset(view)
            if length is None:
                yield view.read(0, view.size) if view.start else file
                return
            yield view.read(0, length)
            view = FileView(data, start=view.start + length)
    raise ValueError(f"it is over {MAX_JOINED_FILES:,} files joined end to end")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns any error into a `RequestError` that names the item."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # decoders raise errors of every type for a bad file
        cause = getattr(error, "strerror", None) or error
        raise MediaError(f"cannot read {name}: {cause}") from error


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
    """Reads a file at any offset from `start`. Past its end there are no bytes, and every integer is 0."""

    def __init__(self, file: BinaryIO, start: int = 0) -> None:
        self._file = file
        self.start = start
        self.size = file.seek(0, io.SEEK_END) - start

    def read(self, offset: int, num_bytes: int) -> bytes:
        self._file.seek(self.start + min(offset, self.size))
        return self._file.read(num_bytes)

    def search(self, pattern: re.Pattern[bytes], offset: int) -> int | None:
        """The offset of the first match from `offset` on."""
        for block_offset in range(offset, self.size, SEARCH_BYTES):
            if match := pattern.search(self.read(block_offset, SEARCH_BYTES + MAX_START_BYTES)):
                return block_offset + match.start()
        return None

    def uint(self, offset: int, num_bytes: int = 1, byteorder: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(self.read(offset, num_bytes), byteorder)

    def vint_width(self, offset: int) -> int:
        """The bytes in a Matroska name or length: one more than the leading zero bits of its first."""
        return 9 - self.uint(offset).bit_length()


class _TopLevelBox(NamedTuple):
    name: bytes
    offset: int  # of its header
    end: int


class _RiffChunk(NamedTuple):
    offset: int  # of its 8-byte header
    length: int  # of its content

    @property
    def end(self) -> int:
        return self.offset + 8 + self.length


def _next_file_offset(view: FileView) -> int | None:
    """Where a second file of the same format starts. If the first one's length is open, all of it is searched."""
    start = view.read(0, 12)
    if start.startswith(b"RIFF"):
        content = _riff_content(view)
        if content is None:
            return None
        is_open = content.end > view.size or _is_round(content.length)
        return view.search(RIFF_START, content.offset if is_open else content.end)
    if start.startswith(b"FORM"):
        return view.search(AIFF_START, max(view.uint(4, 4), 12))
    if start.startswith(MATROSKA_SIGNATURE):
        segment_start = _matroska_end(view, 0) or len(start)
        has_segment = view.read(segment_start, 4) == MATROSKA_SEGMENT
        segment_end = _matroska_end(view, segment_start) if has_segment else None
        return view.search(MATROSKA_START, segment_end or segment_start)
    if start[4:8] == b"ftyp":
        return next((box.offset for box in _mp4_boxes(view) if box.name == b"ftyp" and box.offset), None)
    return None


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
    is_huge = stated_length >= MIN_OPEN_LENGTH or stated_length >= max(HUGE_LENGTH, 2 * view.size)
    return offset + stated_length > view.size and not _is_round(stated_length) and not is_huge


def _is_round(stated_length: int) -> bool:
    return any(abs(stated_length - length) <= MAX_HEADER_BYTES for length in ROUND_LENGTHS)


def _is_wav_past_its_length(view: FileView) -> bool:
    """Whether it is a WAV whose samples go on after a stand-in for their length, at which FFmpeg would stop."""
    if view.read(0, 4) != b"RIFF" or view.read(8, 4) != b"WAVE":
        return False
    samples = _riff_content(view)
    if samples is None:
        return False
    num_bytes_after = view.size - samples.end
    max_stray_bytes = 0 if _is_round(samples.length) else min(samples.length, MAX_STRAY_BYTES)
    if num_bytes_after <= max_stray_bytes:
        return False
    following = view.read(samples.end, 9).removeprefix(b"\0")  # a chunk of odd length may be padded
    is_chunk = re.match(rb"[\w ]{4}", following) and int.from_bytes(following[4:8], "little") <= num_bytes_after
    return not is_chunk and not following.startswith(WAV_TAGS)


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


def count_avi_frames(view: FileView, stream_index: int) -> int:
    """With the empty ones, which hold the picture and which FFmpeg skips. The header's count may be wrong."""
    frame_names = (b"%02ddc" % stream_index, b"%02ddb" % stream_index)
    num_frames = 0
    offset = 0
    while (name := view.read(offset, 4)).strip(b"\0"):
        length = 4 if name in (b"RIFF", b"LIST") else view.uint(offset + 4, 4, "little")  # a list is entered
        num_frames += name in frame_names
        offset += 8 + length + length % 2
    return num_frames


def _caf_is_cut(view: FileView) -> bool:
    offset = 8
    while offset + 12 <= view.size:
        length = view.uint(offset + 4, 8)
        if view.read(offset, 4) == b"data":
            return _ends_early(view, length, offset + 12)
        offset += 12 + length
    return False


def _asf_is_cut(view: FileView) -> bool:
    properties = asf_properties(view)
    return properties is not None and _ends_early(view, view.uint(properties + 40, 8, "little"))


def asf_properties(view: FileView) -> int | None:
    """The offset of the header's object that has the file's length and duration. None for a broadcast."""
    header_end = min(view.uint(16, 8, "little"), view.size)
    offset = 30
    while offset < header_end:
        if view.read(offset, 8) == ASF_FILE_PROPERTIES:
            is_broadcast = view.uint(offset + 88) & 1
            return None if is_broadcast else offset
        object_length = view.uint(offset + 16, 8, "little")
        offset += max(object_length, 24)
    return None


def _flv_is_cut(view: FileView) -> bool:
    """A tag has 11 bytes before its content and 4 after it. The last tag's 4 may be missing."""
    offset = view.uint(5, 4)
    while view.uint(offset + 4) in FLV_TAG_TYPES:
        content_length = view.uint(offset + 5, 3)
        offset += 4 + 11 + content_length
    return offset > view.size


def _mp4_is_cut(view: FileView) -> bool:
    """Only the boxes of media and of its index count, since a phone may put bytes that are no box after the last."""
    return any(box.end > view.size and box.name in (b"mdat", b"moov", b"moof") for box in _mp4_boxes(view))


def _mp4_boxes(view: FileView) -> Iterator[_TopLevelBox]:
    offset = 0
    while offset + 8 <= view.size:
        length = view.uint(offset, 4)
        if length == 1:  # a 64-bit length follows the name
            length = view.uint(offset + 8, 8)
        if length < 8:  # 0 means to the end of the file
            return
        yield _TopLevelBox(view.read(offset + 4, 4), offset, end=offset + length)
        offset += length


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
