"""The frames of a video that FFmpeg reads, as a player shows them."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import Image

from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.colours import HLG, PQ, from_code_points, from_profile
from tpu_mm.inputs.containers import File, binary, opened
from tpu_mm.inputs.footage import Footage, Timeline, timeline_of
from tpu_mm.inputs.image_files import on_white
from tpu_mm.inputs.tracks import Box, end_of_edits, visible_box


@dataclass(frozen=True)
class Display:
    stored_width: int
    stored_height: int
    box: Box
    width: int  # with square pixels, before it is turned
    height: int
    mirrored: bool
    degrees: int  # anticlockwise, after the mirror
    profile: bytes  # ICC, or empty

    @classmethod
    def of(cls, stream: Any, first: Any, box: Box) -> Self:
        """FFmpeg attaches what the container says to each frame. The first one's holds for all."""
        mirrored, degrees = False, 0
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
            mirrored = a * d < b * c
            if mirrored:
                a, b = -a, -b
            degrees = -round(math.degrees(math.atan2(b, a)))
        width = max(round((box.right - box.left) * (stream.sample_aspect_ratio or 1)), 1)
        profile = bytes(first.side_data.get("ICC_PROFILE", b""))
        return cls(first.width, first.height, box, width, box.bottom - box.top, mirrored, degrees, profile)

    def show(self, frame: Any) -> Image.Image:
        """FFmpeg applies the frame's colour range and matrix. A frame of another size is scaled to the first one's."""
        from av.video.reformatter import Interpolation

        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        method = Interpolation.BILINEAR
        if frame.color_trc in (PQ, HLG):  # their steep curves would magnify the quick method's error
            method |= Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        pixels = frame.to_ndarray(
            format="rgba" if has_alpha else "rgb24",
            width=self.stored_width,
            height=self.stored_height,
            interpolation=method,
        )
        # Each step copies the picture, even where it would change nothing.
        picture = Image.fromarray(pixels)
        if self.box != (0, 0, *picture.size):
            picture = picture.crop(self.box)
        picture = on_white(picture, lambda x: self._in_srgb(x, frame)) if has_alpha else self._in_srgb(picture, frame)
        if picture.width != self.width:
            picture = picture.resize((self.width, self.height))
        if self.mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.degrees:
            picture = picture.rotate(self.degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
        return picture

    def _in_srgb(self, picture: Image.Image, frame: Any) -> Image.Image:
        if self.profile:
            return from_profile(picture, self.profile)
        return from_code_points(picture, frame.color_primaries, frame.color_trc)


ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own skip a WebM's transparency
UNSTATED_FPS = 24
MICROSECONDS = 10**6
LEEWAY = 0.5  # seconds: the tracks of an ordinary file start and end this near each other


@dataclass
class _Packets:
    """What a pass over a file finds without decoding. A header's count and rate may be missing or wrong."""

    skipped: int = 0  # before the first key frame, which no player can show
    times: list[int | None] = field(default_factory=list)  # of the frames, in the stream's time base
    last_duration: int = 0  # of the frame that is shown last
    rewinds: bool = False  # whether the clock starts again, as in recordings that were joined
    sound_end: float = -np.inf  # in seconds

    @property
    def timed(self) -> bool:
        return not self.rewinds and None not in self.times and len(set(self.times)) > len(self.times) / 2


def stream_footage(file: File, limits: MediaLimits) -> Footage:
    with opened(file, "video") as container:
        stream = _stream(container)
        limits.check_size(stream.codec_context.width, stream.codec_context.height)
        packets = _scan(container, stream)
        if not packets.times:
            raise ValueError("it has no frames")
        timeline = _timeline(container, stream, packets, _stated_end(file, container, stream), limits)
    with opened(file, "video") as container, binary(file) as data:
        stream = _stream(container)
        first = next(_decoded(container, stream, stream.codec_context, packets.skipped), None)
        if first is None:
            raise ValueError("it is damaged or cut short")
        display = Display.of(stream, first, visible_box(data, stream.index, first.width, first.height))
    limits.check_size(display.width, display.height)
    if display.degrees % 90:  # its corners stand out
        limits.check_size(display.width + display.height, display.width + display.height)
    width, height = display.show(first).size

    def pictures(wanted: Sequence[int]) -> Iterator[Image.Image]:
        with opened(file, "video") as container:
            for frame in _chosen(_numbered(container, packets), wanted):
                yield display.show(frame)

    return Footage(len(packets.times), (height, width), timeline, pictures)


def _stream(container: Any) -> Any:
    """The one that plays by default, and not a cover picture."""
    from av.stream import Disposition

    streams = [x for x in container.streams.video if x.codec_context and not x.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("it has no video")
    return next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])


def _scan(container: Any, stream: Any) -> _Packets:
    found, keyed = _Packets(), False
    number, previous_dts, latest = 0, -np.inf, -np.inf
    for packet in container.demux(stream, *container.streams.audio):
        if packet.stream.type == "audio":
            if packet.pts is not None and not packet.is_discard:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                found.sound_end = max(found.sound_end, end)
            continue
        if packet.is_corrupt:
            raise ValueError("it is damaged or cut short")
        if packet.is_keyframe and not keyed:
            found.skipped, found.times, keyed, latest = number, [], True, -np.inf
        number += 1
        if not packet.size or packet.is_discard:  # an edit list leaves it out
            continue
        time = packet.dts if _has_only_order(container) else packet.pts
        found.times.append(time)
        # An MP4's durations are those of decoding, so only its final packet's is left for the last frame.
        if time is not None and (time >= latest or _is_mp4(container)):
            latest, found.last_duration = time, packet.duration or 0
        if packet.dts is not None:
            found.rewinds |= (previous_dts - packet.dts) * stream.time_base > LEEWAY and _may_rewind(container)
            previous_dts = packet.dts
    return found


def _is_mp4(container: Any) -> bool:
    return "mp4" in container.format.name


def _has_only_order(container: Any) -> bool:
    """An AVI times its packets in the order of decoding, and FFmpeg only guesses when each is shown."""
    return bool(container.format.name == "avi")


def _may_rewind(container: Any) -> bool:
    from av.format import Flags

    return bool(container.format.flags & Flags.ts_discont.value)


def _timeline(
    container: Any, stream: Any, packets: _Packets, stated_end: float | None, limits: MediaLimits
) -> Timeline:
    stated_fps = float(stream.average_rate or stream.guessed_rate or UNSTATED_FPS)
    if not packets.timed:
        limits.check_seconds(len(packets.times) / stated_fps)
        return Timeline(stated_fps, np.arange(len(packets.times)))
    starts = np.sort(np.array(packets.times, float)) * float(stream.time_base)
    usual_step = np.median(np.diff(starts)) if len(starts) > 1 else 0
    last_lasts = float(packets.last_duration * stream.time_base) or usual_step or 1 / stated_fps
    end = _end(starts[-1], starts[-1] + last_lasts, stated_end, packets.sound_end)
    # The first picture stands in while only the sound has begun.
    opening = starts[0] if container.start_time is None else container.start_time / MICROSECONDS
    if starts[0] - opening > LEEWAY and not packets.skipped:
        starts[0] = opening
    limits.check_seconds(round(end - starts[0], 3))
    return timeline_of(starts - starts[0], float(end - starts[0]), stated_fps)


def _stated_end(file: File, container: Any, stream: Any) -> float | None:
    """Other formats' lengths are estimates, or counts that may be wrong."""
    if _is_mp4(container):
        with binary(file) as data:
            return end_of_edits(data, stream.index)
    if "matroska" in container.format.name and container.duration:
        return float(container.duration / MICROSECONDS)
    return None


def _end(last_start: float, last_end: float, stated_end: float | None, sound_end: float) -> float:
    """The last frame stays on show until the file ends, whatever its own packet says."""
    end = max(stated_end if stated_end and stated_end > last_start else last_end, sound_end)
    return end if abs(end - last_end) > LEEWAY else last_end


def _decoded(container: Any, stream: Any, decoder: Any, skipped: int) -> Iterator[Any]:
    for packet in itertools.islice(container.demux(stream), skipped, None):
        yield from decoder.decode(packet)


def _decoder(stream: Any) -> Any:
    import av

    own = stream.codec_context
    decoder: Any = own
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and own.name in ALPHA_DECODERS:
        decoder = av.CodecContext.create(ALPHA_DECODERS[own.name], "r")
        decoder.color_primaries, decoder.color_trc = own.color_primaries, own.color_trc
    decoder.thread_type = "AUTO"
    return decoder


def _numbered(container: Any, packets: _Packets) -> Iterator[tuple[int, Any]]:
    """By their times, since some packets give no picture."""
    stream = _stream(container)
    by_time = packets.timed and not _has_only_order(container)
    times = np.sort(np.array(packets.times, float))
    number = -1
    for frame in _decoded(container, stream, _decoder(stream), packets.skipped):
        number += 1
        if by_time and frame.pts is not None:
            number = max(number, int(np.searchsorted(times, frame.pts)))
        yield number, frame


def _chosen(numbered: Iterator[tuple[int, Any]], wanted: Sequence[int]) -> Iterator[Any]:
    """In place of a frame that gave no picture, the one before it stays on show."""
    shown_number, shown = -1, None
    following = next(numbered, None)
    for number in wanted:
        while following and (following[0] <= number or shown is None):
            shown_number, shown = following
            following = next(numbered, None)
        if shown is None or (not following and shown_number + 1 < 0.9 * number):
            raise ValueError("it is damaged or cut short")
        yield shown
