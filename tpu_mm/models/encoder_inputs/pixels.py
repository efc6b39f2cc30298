"""Pixels that stay uint8 until the encode graph normalises them, so that they take a quarter of the bytes."""

from dataclasses import dataclass

import numpy as np

from tpu_mm.models.encoder_inputs.base import (
    NUM_CHANNELS,
    EncoderBuckets,
    EncoderLayout,
    KwargShape,
    KwargShapes,
)
from tpu_mm.request import EncoderUnit

# A kwarg with four terms for each channel of each tile or patch: (pixel * scale + pixel * remainder - mean) / divisor.
# They cannot be constants of the graph, since a request may set its own, and a batch mixes requests.
NORMALISATION = "normalisation"
NUM_TERMS = 4


@dataclass
class RawPixels(EncoderBuckets):
    """A layout's inputs, with uint8 pixels and their normalisation in place of float32 pixels."""

    layout: EncoderLayout

    def shapes(self, num_embeds: int) -> KwargShapes:
        shapes = self.layout.shapes(num_embeds)
        pixels_shape = shapes[self.layout.pixels_kwarg].shape
        return shapes | {
            self.layout.pixels_kwarg: KwargShape(pixels_shape, "uint8"),
            NORMALISATION: KwargShape((pixels_shape[0], NUM_TERMS, NUM_CHANNELS), "float32"),
        }

    def num_patches(self, num_embeds: int) -> int:
        return self.layout.num_patches(num_embeds)

    def with_normalisation(self, unit: EncoderUnit, normalisation: np.ndarray) -> EncoderUnit:
        """`unit` is one that the layout cut from uint8 pixels, and `normalisation` is [terms, channels]."""
        # This copies, since a view would keep the processor's whole output alive.
        pixels = unit.kwargs[self.layout.pixels_kwarg].astype(np.uint8, order="C", casting="safe")
        kwargs = dict(unit.kwargs)
        kwargs[self.layout.pixels_kwarg] = pixels
        kwargs[NORMALISATION] = normalisation[None].repeat(len(pixels), axis=0)
        num_padding_rows = len(pixels) * self.layout.num_padding_embeds(unit) // unit.num_embeds
        kwargs[NORMALISATION][len(pixels) - num_padding_rows :] = 0  # a processor pads after it normalises
        return EncoderUnit(kwargs, unit.num_embeds)
