"""Any video, as a count of evenly spaced frames and a way to get some of them, as a player shows them."""

import hashlib
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.errors import suggest
from tpu_mm.inputs.animations import frames_of, pillow_footage
from tpu_mm.inputs.containers import File, file_digest, reading
from tpu_mm.inputs.images import load_image
from tpu_mm.inputs.limits import USUAL, MediaLimits
from tpu_mm.inputs.streams import stream_footage
from tpu_mm.inputs.timeline import Footage

METADATA = ("fps", "duration", "total_num_frames", "frames_indices", "do_sample_frames")
INCIDENTAL = ("width", "height", "video_backend")  # the rest of vLLM's and transformers' metadata
UNKNOWN_FPS = 24  # what transformers assumes
USUAL_FPS = 2  # frames taken a second, where nothing names a rate; as in Qwen's own tools


@dataclass(frozen=True)
class Video:
    count: int
    size: tuple[int, int]  # height and width
    digest: Callable[[], bytes]
    metadata: Mapping[str, Any]  # those of METADATA that are known
    frames: Callable[[Sequence[int]], np.ndarray]  # ascending indices -> [frames, height, width, 3]
    assumed_fps: float = UNKNOWN_FPS  # where neither the metadata nor the options have a rate


def load_video(source: Any, name: str, limits: MediaLimits = USUAL) -> Video:
    """`source` is frames, (frames, metadata), a PIL animation, a file's bytes or a `Path`. `name` is for errors."""
    if isinstance(source, Video):
        return source
    with reading(name):
        if isinstance(source, bytes | os.PathLike):
            return _from_file(source, name, limits)
        if isinstance(source, Image.Image) and getattr(source, "is_animated", False):
            return _from_animation(source, name, limits)
        frames, metadata = source if has_metadata(source) else (source, None)
        array = _stacked(frames, name)
        known = _completed(_checked(dict(metadata or {}), len(array)), len(array))
        return Video(
            len(array), array.shape[1:3], lambda: hashlib.sha256(array.data).digest(), known, array.__getitem__
        )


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
    footage = pillow_footage(file, name, limits) or stream_footage(file, limits)
    return _from_footage(footage, lambda: file_digest(file), name, limits)


def _from_animation(image: Image.Image, name: str, limits: MediaLimits) -> Video:
    """The caller may close or move it afterwards, so its frames are copied now."""
    place = image.tell()
    numbers, timeline = frames_of(image, limits)
    limits.check_frames(len(numbers), image.height, image.width)
    pictures = []
    for number in numbers:
        image.seek(number)
        pictures.append(load_image(image, name))
    image.seek(place)

    def digest() -> bytes:
        total = hashlib.sha256(timeline.shown.tobytes() if timeline else b"")
        for picture in pictures:
            total.update(picture.tobytes())
        return total.digest()

    size = pictures[0].height, pictures[0].width
    footage = Footage(len(pictures), size, timeline, lambda wanted: (pictures[number] for number in wanted))
    return _from_footage(footage, digest, name, limits)


def _from_footage(footage: Footage, digest: Callable[[], bytes], name: str, limits: MediaLimits) -> Video:
    """Frames that have no times were chosen by whoever sent them, so all are used."""
    shown, metadata = np.arange(footage.frame_count), dict[str, Any]()
    if footage.timeline:
        fps, shown = footage.timeline
        metadata = {"fps": fps, "duration": len(shown) / fps, "do_sample_frames": True}

    def frames(indices: Sequence[int]) -> np.ndarray:
        with reading(name):
            limits.check_frames(len(indices), *footage.size)
            numbers = shown[indices]
            distinct = np.unique(numbers).tolist()
            array = np.empty((len(numbers), *footage.size, 3), np.uint8)
            for number, picture in zip(distinct, footage.pictures(distinct), strict=True):
                if (picture.height, picture.width) != footage.size:
                    raise ValueError("its frames differ in size")
                array[numbers == number] = np.asarray(picture)
            return array

    return Video(len(shown), footage.size, digest, metadata, frames, USUAL_FPS)
