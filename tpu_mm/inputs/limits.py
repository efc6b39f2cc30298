"""How large a file of media may be. A small file can hold a huge picture, so these are checked before decoding."""

import math
from dataclasses import dataclass
from typing import Self

from PIL import Image

from tpu_mm.config.options import Config

USUAL_PIXELS = 2**28  # a phone's largest photo has 200 million, which Pillow by itself refuses


@dataclass(frozen=True)
class MediaLimits:
    pixels: int | None = None  # of an image or a frame
    seconds: int | None = None
    video_pixels: int | None = None  # of the frames that are taken

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.max_image_pixels, config.max_media_seconds, config.max_video_pixels)

    @property
    def most_pixels(self) -> float:
        """A program that has raised Pillow's own limit keeps it."""
        return self.pixels or max(USUAL_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or math.inf))

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.most_pixels:
            raise self.too_large(f"{width}x{height}")

    def too_large(self, size: str) -> ValueError:
        return ValueError(f"it is {size}, over the limit of {self.most_pixels:,} pixels (--max-image-pixels)")

    def check_seconds(self, seconds: float) -> None:
        if self.seconds and seconds > self.seconds:
            raise ValueError(f"it lasts over the limit of {self.seconds:,} s (--max-media-seconds)")

    def check_frames(self, count: int, height: int, width: int) -> None:
        if self.video_pixels and count * height * width > self.video_pixels:
            raise ValueError(
                f"{count} frames of {width}x{height} are over the limit of {self.video_pixels:,} pixels "
                "(--max-video-pixels); take fewer, as with num_frames in mm_processor_kwargs"
            )


USUAL = MediaLimits()
