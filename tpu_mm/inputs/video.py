"""Any video, as a count of evenly spaced frames and a way to get some of them, upright and in 8-bit RGB."""

import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.errors import suggest
from tpu_mm.inputs.containers import File, opened, reading
from tpu_mm.inputs.images import load_image
from tpu_mm.inputs.limits import USUAL, MediaLimits

METADATA = ("fps", "duration", "total_num_frames", "frames_indices", "do_sample_frames")
INCIDENTAL = ("width", "height", "video_backend")  # the rest of vLLM's and transformers' metadata


@dataclass(frozen=True)
class Video:
    count: int
    size: tuple[int, int]  # height and width
    digest: bytes
    metadata: Mapping[str, Any]  # those of METADATA that are known
    frames: Callable[[Sequence[int]], np.ndarray]  # ascending indices -> [frames, height, width, 3]


def load_video(source: Any, name: str, limits: MediaLimits = USUAL) -> Video:
    """`source` is frames, (frames, metadata), a file's bytes or a `Path`. `name` is for errors."""
    if isinstance(source, Video):
        return source
    with reading(name):
        if isinstance(source, bytes | os.PathLike):
            return _from_file(source, name, limits)
        frames, metadata = source if has_metadata(source) else (source, None)
        array = _stacked(frames, name)
        digest = hashlib.sha256(array.data).digest()
        known = _completed(_checked(dict(metadata or {}), len(array)), len(array))
        return Video(len(array), array.shape[1:3], digest, known, array.__getitem__)


def has_metadata(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping | None)


def is_frame(source: Any) -> bool:
    return isinstance(source, Image.Image) or getattr(source, "ndim", 0) == 3


def _stacked(frames: Any, name: str) -> np.ndarray:
    if not isinstance(frames, list | tuple):
        if not hasattr(frames, "__array__") or isinstance(frames, Image.Image):
            raise ValueError(
                f"it is a {type(frames).__name__}; pass an array, a list of frames, a file's bytes or a pathlib.Path"
            )
        frames = np.asarray(frames)
        if frames.ndim != 4:
            raise ValueError(f"an array must be [frames, height, width, 3], not {list(frames.shape)}")
        if frames.dtype.kind == "f" and frames.size and frames.min() >= 0 and 1 < frames.max() <= 255:
            frames = np.rint(frames).astype(np.uint8)  # as Qwen's own tools give them
        if frames.dtype == np.uint8 and frames.shape[-1] == 3 and frames.size:
            return np.ascontiguousarray(frames)
    images = [load_image(frame, f"frame {number} of {name}") for number, frame in enumerate(frames, 1)]
    if len({image.size for image in images}) != 1:
        raise ValueError("its frames differ in size" if images else "it has no frames")
    return np.stack([np.asarray(image) for image in images])


def _checked(metadata: Mapping[str, Any], count: int) -> dict[str, Any]:
    for field in [field for field in metadata if field not in METADATA + INCIDENTAL]:
        raise ValueError(f"its metadata has the unknown field {field}{suggest(str(field), METADATA)}")
    known = {field: np.asarray(metadata[field]).tolist() for field in METADATA if metadata.get(field) is not None}
    for field in known.keys() & {"fps", "duration", "total_num_frames"}:
        if not isinstance(known[field], numbers.Real) or not 0 < known[field] < math.inf:
            raise ValueError(f"{field} in its metadata must be a number above 0")
    indices = np.asarray(known.get("frames_indices", range(count)))
    if indices.shape != (count,) or indices.dtype.kind != "i" or indices.min() < 0:
        raise ValueError(f"frames_indices in its metadata must have an index for each of its {count} frames")
    return known


def _completed(known: dict[str, Any], count: int) -> dict[str, Any]:
    """With what follows from the rest, since each processor reads other fields. The frames span the whole video."""
    fps, duration, indices = map(known.get, ("fps", "duration", "frames_indices"))
    spanned = indices[-1] + (indices[-1] - indices[0]) / max(count - 1, 1) if indices else count
    least = max(indices) + 1 if indices else count
    total = known.get("total_num_frames") or max(round(fps * duration if fps and duration else spanned), least)
    spread = [int(frame * total / count) for frame in range(count)]
    return {
        "total_num_frames": total,
        "frames_indices": spread,
        **({"fps": total / duration} if duration else {}),
    } | known


def _from_file(file: File, name: str, limits: MediaLimits) -> Video:
    """A header's count and rate may be missing or wrong, so both come from the packets. Nothing is decoded yet."""
    with opened(file, "video") as container:
        stream, digest, times = _stream(container), hashlib.sha256(), list[int | None]()
        limits.check_size(stream.codec_context.width, stream.codec_context.height)
        digest.update(stream.codec_context.extradata or b"")
        start = None  # the first key frame: a recording may begin between two
        for number, packet in enumerate(container.demux(stream)):
            if start is None and packet.is_keyframe:
                start, times = number, []
            if packet.is_corrupt:
                raise ValueError("it is damaged or cut short")
            digest.update(packet)
            if packet.size and not packet.is_discard:
                times.append(packet.pts)
        if not times:
            raise ValueError("it has no frames")
        fps, shown = _clock(times, stream)
    limits.check_seconds(len(times) / fps)
    first = next(_decoded(file, start or 0, [0]))
    digest.update(first.tobytes() + shown.tobytes())  # the first frame shows any rotation

    def frames(indices: Sequence[int]) -> np.ndarray:
        with reading(name):
            limits.check_frames(len(indices), *first.shape[:2])
            return np.fromiter(
                _decoded(file, start or 0, shown[indices].tolist()), (np.uint8, first.shape), len(indices)
            )

    metadata = {"fps": fps, "duration": len(times) / fps, "do_sample_frames": True}
    return Video(len(times), first.shape[:2], digest.digest(), metadata, frames)


def _stream(container: Any) -> Any:
    """Not a cover picture."""
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & type(stream.disposition).attached_pic:
            return stream
    raise ValueError("it has no video")


def _clock(times: list[int | None], stream: Any) -> tuple[float, np.ndarray]:
    """The mean rate, and which of the file's frames is on show at each tick of it."""
    stated, count = float(stream.average_rate or stream.guessed_rate or 24), len(times)
    if None in times or len(set(times)) < 2:
        return stated, np.arange(count)
    seconds = np.sort(np.array(times, float)) * float(stream.time_base)
    ticks, step = np.linspace(seconds[0], seconds[-1], count, retstep=True)
    steady = abs(stated * step - 1) * (count - 1) < 0.1  # timestamps are rounded, and the stated rate is not
    shown = np.append(0, np.searchsorted(seconds, ticks[1:] + step / 2) - 1)
    return stated if steady else 1 / float(step), shown


def _decoded(file: File, start: int, wanted: list[int]) -> Iterator[np.ndarray]:
    """One at a time, so that only the wanted frames take memory. They all get the first one's size."""
    with opened(file, "video") as container:
        stream, size = _stream(container), dict[str, int]()
        stream.thread_type = "AUTO"
        packets = itertools.islice(container.demux(stream), start, None)
        frames, frame, passed = (each for packet in packets for each in packet.decode()), None, 0
        for index in wanted:
            while passed <= index and (following := next(frames, None)):
                frame, passed = following, passed + 1
                size = size or {"width": frame.width, "height": frame.height}
            # A few packets, such as those that refer to frames before the first key frame, give no picture.
            if frame is None or passed < 0.9 * index:
                raise ValueError("it is damaged or cut short")
            yield _upright_rgb(frame, size)


def _upright_rgb(frame: Any, size: Mapping[str, int]) -> np.ndarray:
    if any(component.is_alpha for component in frame.format.components):
        pixels = np.asarray(load_image(Image.fromarray(frame.to_ndarray(format="rgba", **size)), "a frame"))
    else:
        pixels = frame.to_ndarray(format="rgb24", **size)
    return np.rot90(pixels, round(frame.rotation / 90))
