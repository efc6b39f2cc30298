"""The frames of a video that FFmpeg reads, as a player shows them."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.colours import HLG, PQ, from_code_points, from_profile
from tpu_mm.inputs.containers import (
    CLOCK_JUMP_SECONDS,
    DAMAGED,
    File,
    FileView,
    asf_properties,
    count_avi_frames,
    may_restart_clock,
    open_binary,
    opened,
)
from tpu_mm.inputs.footage import Footage, Timeline, make_timeline
from tpu_mm.inputs.image_files import Size, on_white
from tpu_mm.inputs.tracks import CropBox, end_of_edits, visible_box

ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own skip a WebM's transparency
UNSTATED_FPS = 24
MICROSECONDS_PER_SECOND = 10**6
LEEWAY_SECONDS = 0.5  # the tracks of an ordinary file start and end this near each other
MIN_DECODED_SHARE = 0.9  # a file is cut short if its pictures end before this share of its frames
# Where two MPEG-TS recordings meet, FFmpeg marks a packet as corrupt, up to this many before the second's key frame.
MAX_PACKETS_BEFORE_JOIN = 2
RECENT_FRAMES = 32  # these give the frame rate at the end of a recording
# Players take HD video that names no colour matrix to have BT.709's, where FFmpeg takes BT.601's.
UNSPECIFIED_MATRIX = 2
HD_WIDTH = 1280
HD_HEIGHT = 720


@dataclass(frozen=True)
class Display:
    """How a player turns a decoded frame into the picture that it shows."""

    stored_width: int
    stored_height: int
    crop: CropBox
    width: int  # after the crop and with square pixels, but before the rotation
    height: int
    mirrored: bool
    degrees: int  # anticlockwise, after the mirror
    icc_profile: bytes  # empty if there is none

    @classmethod
    def of(cls, stream: Any, first_frame: Any, crop: CropBox) -> Self:
        """FFmpeg attaches what the container says to each frame. The first one's holds for all."""
        mirrored = False
        degrees = 0
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            xx, xy, _, yx, yy = struct.unpack_from("=5i", bytes(matrix))  # the start of a 3x3 matrix
            mirrored = xx * yy < xy * yx  # its determinant is negative
            radians = math.atan2(-xy, -xx) if mirrored else math.atan2(xy, xx)
            degrees = -round(math.degrees(radians))
        pixel_aspect_ratio = stream.sample_aspect_ratio or 1
        return cls(
            stored_width=first_frame.width,
            stored_height=first_frame.height,
            crop=crop,
            width=max(round((crop.right - crop.left) * pixel_aspect_ratio), 1),
            height=crop.bottom - crop.top,
            mirrored=mirrored,
            degrees=degrees,
            icc_profile=bytes(first_frame.side_data.get("ICC_PROFILE", b"")),
        )

    def show(self, frame: Any, stretch: float = 1) -> Image.Image:
        """FFmpeg applies the frame's colour range and matrix. `stretch` is as in `_IndexedFrame`.

        A frame of another size keeps its shape, and is fitted into the first one's between black bars.
        """
        from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        interpolation = Interpolation.BILINEAR
        if frame.color_trc in (PQ, HLG):  # their steep curves would magnify the quick method's error
            interpolation |= Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        is_hd = frame.width >= HD_WIDTH or frame.height >= HD_HEIGHT
        is_untagged = frame.colorspace == UNSPECIFIED_MATRIX and not frame.format.is_rgb
        # PyAV's own reformatter would stay with this thread, and a later fork would hang on its threads.
        converted = VideoReformatter().reformat(
            frame,
            format="rgba" if has_alpha else "rgb24",
            src_colorspace=Colorspace.ITU709 if is_hd and is_untagged else None,
            interpolation=interpolation,
        )
        # Pillow copies the picture at each step, so those that would change nothing are skipped.
        picture = Image.fromarray(converted.to_ndarray())
        if picture.size != (self.stored_width, self.stored_height):
            picture = self._fit(picture, stretch)
        if self.crop != (0, 0, picture.width, picture.height):
            picture = picture.crop(self.crop)
        if has_alpha:
            picture = on_white(picture, lambda opaque: self._to_srgb(opaque, frame))
        else:
            picture = self._to_srgb(picture, frame)
        if picture.width != self.width:
            picture = picture.resize((self.width, self.height))
        if self.mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.degrees:
            picture = picture.rotate(self.degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
        return picture

    def _fit(self, picture: Image.Image, stretch: float) -> Image.Image:
        scale = min(self.stored_width / (picture.width * stretch), self.stored_height / picture.height)
        width = max(round(picture.width * stretch * scale), 1)
        height = max(round(picture.height * scale), 1)
        return ImageOps.pad(picture.resize((width, height)), (self.stored_width, self.stored_height))

    def _to_srgb(self, picture: Image.Image, frame: Any) -> Image.Image:
        if self.icc_profile:
            return from_profile(picture, self.icc_profile)
        return from_code_points(picture, frame.color_primaries, frame.color_trc)


@dataclass
class _PacketScan:
    """What a pass over a file finds without decoding. A header's count and rate may be missing or wrong."""

    num_skipped: int = 0  # packets before the first key frame, which no player can show
    times: list[int | None] = field(default_factory=list)  # of the frames, in the stream's time base
    last_duration: int = 0  # of the frame that is shown last
    is_joined: bool = False  # whether the clock starts again; `times` then carry on from the recording before
    audio_end: float = -math.inf  # in seconds

    @property
    def has_usable_times(self) -> bool:
        if None in self.times:
            return False
        return len(set(self.times)) > len(self.times) / 2

    def sorted_times(self) -> np.ndarray:
        return np.sort(np.array(self.times, float))

    def end_time(self) -> int:
        """When the frames so far end, if the last one lasts as long as those just before it."""
        recent = sorted(time for time in self.times[-RECENT_FRAMES:] if time is not None)
        step = int(np.median(np.diff(recent))) if len(recent) > 1 else self.last_duration
        return max(recent, default=0) + step


class _IndexedFrame(NamedTuple):
    frame_index: int
    frame: Any
    stretch: float  # its pixel aspect ratio over the first frame's


def stream_footage(file: File, limits: MediaLimits) -> Footage:
    with opened(file, "video") as container:
        stream = _video_stream(container)
        limits.check_size(stream.codec_context.width, stream.codec_context.height)
        scan = _scan_packets(container, stream)
        if not scan.times:
            raise ValueError("it has no frames")
        timeline = _timeline(stream, scan, stated_end=_stated_end(file, stream), limits=limits)

    with opened(file, "video") as container, open_binary(file) as data:
        stream = _video_stream(container)
        first_frame = next(_decode(stream, stream.codec_context, scan), None)
        if first_frame is None:
            raise ValueError(DAMAGED)
        crop = visible_box(data, stream.index, width=first_frame.width, height=first_frame.height)
        display = Display.of(stream, first_frame, crop)
    limits.check_size(display.width, display.height)
    if display.degrees % 90:  # the rotated picture's corners make it larger, by this much at most
        max_side = display.width + display.height
        limits.check_size(max_side, max_side)
    size = Size.of(display.show(first_frame))

    def read_frames(indices: Sequence[int]) -> Iterator[Image.Image]:
        with opened(file, "video") as container:
            for selected in _select_frames(_indexed_frames(container, scan), indices):
                yield display.show(selected.frame, selected.stretch)

    return Footage(num_frames=len(scan.times), size=size, timeline=timeline, read_frames=read_frames)


def _video_stream(container: Any) -> Any:
    """The one that plays by default, and not a cover picture."""
    from av.stream import Disposition

    decodable = [stream for stream in container.streams.video if stream.codec_context]
    streams = [stream for stream in decodable if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("it has no video")
    return next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])


def _scan_packets(container: Any, stream: Any) -> _PacketScan:
    scan = _PacketScan()
    seen_key_frame = False
    num_packets = 0
    previous_dts = None
    latest_time = -math.inf
    clock_shift = 0
    corrupt_number = None  # of a corrupt packet that no key frame has followed yet
    for packet in container.demux(stream, *container.streams.audio):
        if packet.stream.type == "audio":
            if packet.pts is not None and not packet.is_discard:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                scan.audio_end = max(scan.audio_end, end)
            continue
        may_be_join = corrupt_number is not None or packet.is_corrupt
        if corrupt_number is not None and num_packets - corrupt_number > MAX_PACKETS_BEFORE_JOIN:
            raise ValueError(DAMAGED)
        if packet.is_keyframe:
            corrupt_number = None
        if packet.is_corrupt and corrupt_number is None:
            if container.format.name != "mpegts":
                raise ValueError(DAMAGED)
            corrupt_number = num_packets
        if packet.is_keyframe and not seen_key_frame:  # the video starts here
            seen_key_frame = True
            scan.num_skipped = num_packets
            scan.times = []
            latest_time = -math.inf
        num_packets += 1
        if not packet.size or packet.is_discard:  # an edit list leaves it out
            continue
        time = packet.dts if _is_avi(container) else packet.pts
        if time is not None and packet.dts is not None:
            seconds_on = 0 if previous_dts is None else (packet.dts - previous_dts) * stream.time_base
            restarts = seconds_on < -LEEWAY_SECONDS or (may_be_join and seconds_on > CLOCK_JUMP_SECONDS)
            if restarts and may_restart_clock(container):
                scan.is_joined = True
                clock_shift = scan.end_time() - time
            previous_dts = packet.dts
        if time is not None:
            time += clock_shift
        scan.times.append(time)
        # An MP4's durations are in the order of decoding, so the last frame's is that of the final packet.
        if time is not None and (time >= latest_time or _is_mp4(container)):
            latest_time = time
            scan.last_duration = packet.duration or 0
    if corrupt_number is not None:
        raise ValueError(DAMAGED)
    return scan


def _is_mp4(container: Any) -> bool:
    return "mp4" in container.format.name


def _is_avi(container: Any) -> bool:
    """An AVI times its packets in the order of decoding, and FFmpeg only guesses when each is shown."""
    return bool(container.format.name == "avi")


def _timeline(stream: Any, scan: _PacketScan, stated_end: float | None, limits: MediaLimits) -> Timeline:
    stated_fps = float(stream.average_rate or stream.guessed_rate or UNSTATED_FPS)
    if not scan.has_usable_times:
        limits.check_seconds(len(scan.times) / stated_fps)
        return Timeline(stated_fps, np.arange(len(scan.times)))

    starts = scan.sorted_times() * float(stream.time_base)
    median_step = np.median(np.diff(starts)) if len(starts) > 1 else 0
    last_duration = float(scan.last_duration * stream.time_base) or median_step or 1 / stated_fps
    end = starts[-1] + last_duration
    # The last frame stays on show until the file ends, whatever its own packet says.
    video_end = stated_end if stated_end and stated_end > starts[-1] else end
    file_end = video_end if scan.is_joined else max(video_end, scan.audio_end)
    if abs(file_end - end) > LEEWAY_SECONDS:
        end = file_end

    # Likewise, the first frame is on show while only the sound has begun.
    if stream.container.start_time is not None and not scan.num_skipped:
        file_start = stream.container.start_time / MICROSECONDS_PER_SECOND
        if starts[0] - file_start > LEEWAY_SECONDS:
            starts[0] = file_start

    duration = end - starts[0]
    limits.check_seconds(round(duration, 3))
    return make_timeline(starts - starts[0], float(duration), stated_fps)


def _stated_end(file: File, stream: Any) -> float | None:
    """In seconds, for MP4, Matroska, FLV, AVI and WMV. Other formats' lengths are estimates."""
    container = stream.container
    if _is_mp4(container):
        with open_binary(file) as data:
            return end_of_edits(data, stream.index)
    if _is_avi(container):
        with open_binary(file) as data:
            num_frames = count_avi_frames(FileView(data), stream.index)
        return float(((stream.start_time or 0) + num_frames) * stream.time_base)
    if container.format.name == "asf" and stream.duration:
        with open_binary(file) as data:
            return float(stream.duration * stream.time_base) if asf_properties(FileView(data)) else None
    if container.format.name in ("matroska,webm", "flv") and container.duration:
        return float(container.duration / MICROSECONDS_PER_SECOND)
    return None


def _decoder(stream: Any) -> Any:
    import av

    default_decoder = stream.codec_context
    decoder: Any = default_decoder
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and default_decoder.name in ALPHA_DECODERS:
        decoder = av.CodecContext.create(ALPHA_DECODERS[default_decoder.name], "r")
        decoder.color_primaries = default_decoder.color_primaries
        decoder.color_trc = default_decoder.color_trc
    decoder.thread_type = "AUTO"
    return decoder


def _decode(stream: Any, decoder: Any, scan: _PacketScan) -> Iterator[Any]:
    """The frames from the first key frame on."""
    for packet in itertools.islice(stream.container.demux(stream), scan.num_skipped, None):
        yield from decoder.decode(packet)


def _indexed_frames(container: Any, scan: _PacketScan) -> Iterator[_IndexedFrame]:
    """A frame's index is found from its time where possible, since some packets give no picture."""
    stream = _video_stream(container)
    index_by_time = scan.has_usable_times and not scan.is_joined and not _is_avi(container)
    times = scan.sorted_times()
    index = -1
    decoder = _decoder(stream)
    first_pixel_aspect_ratio = None
    for frame in _decode(stream, decoder, scan):
        pixel_aspect_ratio = float(decoder.sample_aspect_ratio or 1)
        first_pixel_aspect_ratio = first_pixel_aspect_ratio or pixel_aspect_ratio
        index += 1
        if index_by_time and frame.pts is not None:
            index = max(index, int(np.searchsorted(times, frame.pts)))
        yield _IndexedFrame(index, frame, stretch=pixel_aspect_ratio / first_pixel_aspect_ratio)


def _select_frames(frames: Iterator[_IndexedFrame], indices: Sequence[int]) -> Iterator[_IndexedFrame]:
    """The frame at each of the ascending indices. Where a packet gave no picture, the one before stays on show."""
    current = next(frames, None)
    if current is None:
        raise ValueError(DAMAGED)
    following = next(frames, None)
    for index in indices:
        while following and following.frame_index <= index:
            current = following
            following = next(frames, None)
        if not following and current.frame_index + 1 < MIN_DECODED_SHARE * index:
            raise ValueError(DAMAGED)
        yield current
