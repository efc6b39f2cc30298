"""A video -> an item: which frames to take, and what the processor must know of their times."""

import math
import os
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from tpu_mm.errors import RequestError
from tpu_mm.inputs.items.files import keyed
from tpu_mm.inputs.items.maker import Maker
from tpu_mm.inputs.video import USUAL_FPS, Video, load_video
from tpu_mm.models.encoders.encoder import Extent, Options
from tpu_mm.records.request import Item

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


class VideoMaker(Maker):
    modality = "video"

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        """For frames that have been chosen."""
        for name in given.keys() & {"fps", "num_frames"}:
            value, whole = given[name], name == "num_frames"
            if value is not None and not (isinstance(value, int if whole else int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a {'whole ' * whole}number above 0")
        rest = {name: value for name, value in given.items() if name not in SAMPLING}
        return super().options(rest, frames) | {"do_sample_frames": False}

    def make(self, source: Any, name: str, given: Options) -> Item:
        self.options(given)  # refuse a bad one before it is used

        def process(key: bytes) -> Item:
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
        known, frame_rows = video.metadata, self.encoder.frame_rows(given, self.room, Extent(1, *video.size))
        # Frames that come with no rate are as many a second as were asked for.
        fps = known.get("fps") or given.get("fps") or video.assumed_fps
        indices = np.array(known.get("frames_indices", range(video.count)))
        metadata = VideoMetadata(known.get("total_num_frames", video.count), fps, duration=known.get("duration"))

        chosen = np.arange(video.count)
        if given.get("do_sample_frames", known.get("do_sample_frames") or given.get("num_frames")):
            chosen = self._sampled(video.count, fps * video.count / metadata.total_num_frames, name, given)
            if not (given.get("fps") or given.get("num_frames")):  # left to us, so it must fit
                chosen = _thinned(chosen, int(self.room.item / frame_rows))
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
        return getattr(self.preprocessor, "temporal_patch_size", None) or 1

    def _sampled(self, count: int, fps: float, name: str, given: Options) -> np.ndarray:
        """Evenly spread for a count, and otherwise as the model's processor takes them."""
        asked = {option: given[option] for option in SAMPLING[1:] if given.get(option) is not None}
        most = min(asked.get("num_frames", math.inf), asked.get("max_frames", math.inf), count)
        # Some processors take num_frames only as a limit on their rate, and others round it.
        if count <= self._depth or ("num_frames" in asked and "fps" not in asked):
            return _thinned(np.arange(count), most)
        if not ("fps" in asked or self.preprocessor.fps or self.preprocessor.num_frames):
            asked["fps"] = min(USUAL_FPS, fps)
        if "fps" in asked:  # some processors fail where that gives no frame
            asked["fps"] = max(asked["fps"], 1.001 * fps / count)
        try:
            chosen = self.preprocessor.sample_frames(VideoMetadata(count, fps, duration=count / fps), **asked)
        except Exception as error:
            raise RequestError(f"the model's processor cannot choose frames of {name}: {error}") from error
        chosen = np.minimum(np.asarray(chosen), count - 1)
        return chosen if most == count else _thinned(chosen, most)  # not every processor reads these limits


def _thinned(indices: np.ndarray, most: int) -> np.ndarray:
    if len(indices) <= most:
        return indices
    return indices[np.linspace(0, len(indices) - 1, max(most, 1)).round().astype(int)]
