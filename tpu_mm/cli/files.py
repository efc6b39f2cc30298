"""The media files that a command names, and the samples that stand in when it names none."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.config.options import Config
from tpu_mm.inputs.audio import load_audio
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.image_files import load_image
from tpu_mm.inputs.video import load_video

PACKAGE = Path(__file__).parents[1]
LOADERS: dict[str, Callable[..., Any]] = {"image": load_image, "video": load_video, "audio": load_audio}


def load_files(named: Sequence[tuple[str, str]], config: Config) -> list[tuple[str, Any]]:
    """Each modality and path -> the modality and what the file holds."""
    limits = MediaLimits.of(config)
    return [(modality, LOADERS[modality](Path(path), f"{modality} {path}", limits)) for modality, path in named]


def sample_photos() -> list[Image.Image]:
    return [load_image(PACKAGE / "photos" / f"{name}.jpg", name) for name in ("cat", "coffee", "astronaut", "rocket")]


def sample_of(modality: str) -> Any:
    if modality == "audio":
        return load_audio(PACKAGE / "sounds" / "speech.wav", "the sample of speech")
    cat = sample_photos()[0]
    if modality == "image":
        return cat
    pan = [np.asarray(cat)[:, left : left + cat.height] for left in (0, cat.width - cat.height)]
    return load_video((pan, {"fps": 1}), "the sample video")
