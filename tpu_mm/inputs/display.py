"""A decoded frame -> the picture that a player shows: cropped, in sRGB, opaque, with square pixels and upright."""

import math
import struct
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from tpu_mm.inputs.colours import HLG, PQ, from_code_points, from_profile
from tpu_mm.inputs.images import on_white
from tpu_mm.inputs.tracks import Box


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
