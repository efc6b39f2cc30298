"""A video as a multimodal item: which frames to take, and what the processor must know of their times."""

import hashlib
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from transformers.video_utils import VideoMetadata

from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.base import USUAL, MediaLimits, ModalityProcessor, keyed
from tpu_mm.inputs.containers import File, file_digest, reading
from tpu_mm.inputs.footage import Footage, frames_of, pillow_footage
from tpu_mm.inputs.image_files import load_image
from tpu_mm.inputs.video_streams import stream_footage
from tpu_mm.models.encoder_inputs.base import Extent, Options
from tpu_mm.request import MultiModalItem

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


SAMPLING = (
    "do_sample_frames",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "max_duration",
    "max_fps",
    "initial_shift",
)
SLACK = 2  # of the estimate of a frame's rows


class VideoProcessor(ModalityProcessor):
    modality = "video"

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        """For frames that have been chosen."""
        for name in given.keys() & {"fps", "num_frames"}:
            value, whole = given[name], name == "num_frames"
            if value is not None and not (isinstance(value, int if whole else int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a {'whole ' * whole}number above 0")
        rest = {name: value for name, value in given.items() if name not in SAMPLING}
        return super().options(rest, frames) | {"do_sample_frames": False}

    def make(self, source: Any, name: str, given: Options) -> MultiModalItem:
        self.options(given)  # refuse a bad one before it is used

        def process(key: bytes) -> MultiModalItem:
            arguments = self.arguments(load_video(source, name, self.limits), name, given)
            return self._checked(self._process(name, key, **arguments), name)

        if isinstance(source, bytes | os.PathLike):
            digest, process_file = keyed(source, name, process)
            return self._cached(digest, ["file", given], process_file)
        source = load_video(source, name, self.limits)
        return self._cached(source.digest(), [source.count, source.size, source.metadata, given], process)

    def sample(self) -> Any:
        return np.zeros((2, 64, 64, 3), np.uint8)

    def arguments(self, video: Video, name: str, given: Options) -> dict[str, Any]:
        """For the processor: the chosen frames, and their options."""
        known, frame_rows = video.metadata, self.layout.frame_rows(given, self.budget, Extent(1, *video.size))
        # Frames that come with no rate are as many a second as were asked for.
        fps = known.get("fps") or given.get("fps") or video.assumed_fps
        indices = np.array(known.get("frames_indices", range(video.count)))
        metadata = VideoMetadata(known.get("total_num_frames", video.count), fps, duration=known.get("duration"))

        chosen = np.arange(video.count)
        if given.get("do_sample_frames", known.get("do_sample_frames") or given.get("num_frames")):
            chosen = self._sampled(video.count, fps * video.count / metadata.total_num_frames, name, given)
            if not (given.get("fps") or given.get("num_frames")):  # left to us, so it must fit
                chosen = _thinned(chosen, int(self.budget.item / frame_rows))
        self._check_length(
            f"{name} has {len(chosen)} frames",
            len(chosen) * frame_rows / SLACK,
            "take fewer, as with num_frames in mm_processor_kwargs",
        )
        # Some processors refuse fewer frames than share a patch.
        chosen = np.pad(chosen, (0, max(self._depth - len(chosen), 0)), "edge")
        metadata.frames_indices = indices[chosen].tolist()
        options = self.options(given, len(chosen)) | {
            "video_metadata": [metadata],
            "input_data_format": "channels_last",
        }
        return {"videos": [video.frames(chosen.tolist())], "videos_kwargs": options}

    @property
    def _depth(self) -> int:
        return getattr(self.hf_preprocessor, "temporal_patch_size", None) or 1

    def _sampled(self, count: int, fps: float, name: str, given: Options) -> np.ndarray:
        """Evenly spread for a count, and otherwise as the model's processor takes them."""
        asked = {option: given[option] for option in SAMPLING[1:] if given.get(option) is not None}
        most = min(asked.get("num_frames", math.inf), asked.get("max_frames", math.inf), count)
        # Some processors take num_frames only as a limit on their rate, and others round it.
        if count <= self._depth or ("num_frames" in asked and "fps" not in asked):
            return _thinned(np.arange(count), most)
        if not ("fps" in asked or self.hf_preprocessor.fps or self.hf_preprocessor.num_frames):
            asked["fps"] = min(USUAL_FPS, fps)
        if "fps" in asked:  # some processors fail where that gives no frame
            asked["fps"] = max(asked["fps"], 1.001 * fps / count)
        try:
            chosen = self.hf_preprocessor.sample_frames(VideoMetadata(count, fps, duration=count / fps), **asked)
        except Exception as error:
            raise RequestError(f"the model's processor cannot choose frames of {name}: {error}") from error
        chosen = np.minimum(np.asarray(chosen), count - 1)
        return chosen if most == count else _thinned(chosen, most)  # not every processor reads these limits


def _thinned(indices: np.ndarray, most: int) -> np.ndarray:
    if len(indices) <= most:
        return indices
    return indices[np.linspace(0, len(indices) - 1, max(most, 1)).round().astype(int)]
