"""Encoder inputs for a tower that takes a clip as one whole window of mel frames, padded with silence."""

from dataclasses import dataclass
from typing import Any

from tpu_mm.models.encoder_inputs.base import Arrays, KwargShape, KwargShapes, MediaBudget, Options
from tpu_mm.models.encoder_inputs.mel import STRIDE, MelLayout, SampleCounts
from tpu_mm.request import EncoderUnit

INPUT_FEATURES = "input_features"
NO_PLACEHOLDER = -1


@dataclass(kw_only=True)
class PaddedWindow(MelLayout):
    """For a decoder that cross-attends to every frame, the padding's too. The clip has no token in the prompt."""

    num_mel_bins: int
    num_frames: int  # of the tower

    def __post_init__(self) -> None:
        self.token_id = NO_PLACEHOLDER
        self.max_items = 1
        self.max_spare_embeds = self.num_frames

    def sample_counts(self, extractor: Any) -> SampleCounts:
        return SampleCounts(window=extractor.n_samples, shortest=1, per_embed=STRIDE * extractor.hop_length)

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_windows = num_embeds // self.num_frames
        return {INPUT_FEATURES: KwargShape((num_windows, self.num_mel_bins, STRIDE * self.num_frames), "float32")}

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return [self.num_frames]  # one window already has more frames than are worth batching

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        return [EncoderUnit({INPUT_FEATURES: processed[INPUT_FEATURES]}, self.num_frames)]
