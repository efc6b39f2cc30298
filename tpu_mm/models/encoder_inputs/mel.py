"""Mel frames for an audio tower, packed into buckets by their count. A unit is one window of up to 30 seconds.

Where transformers pads a window and masks the padding, leaving the padding out gives the same embeddings.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tpu_mm.models.encoder_inputs.base import (
    MIN_PACKED_BUCKET,
    SEGMENT_IDS,
    SUBSEGMENTS,
    Arrays,
    EncoderLayout,
    KwargShape,
    KwargShapes,
    MediaBudget,
    Options,
    packed_buckets,
)
from tpu_mm.models.encoder_inputs.tiles import MAX_BATCH_PATCHES
from tpu_mm.request import EncoderUnit

STRIDE = 2  # mel frames for each frame of the tower
KERNEL_SIZE = 3  # of both its convolutions
RECEPTIVE_FIELD = 2 * KERNEL_SIZE - 1  # the mel frames that one frame of the tower depends on

SUBSAMPLING = STRIDE**2  # mel frames for each row of Gemma 4's tower, whose convolutions both have that stride
SUBSAMPLED_WINDOW = 480_000  # samples. Its feature extractor drops the rest, and has no field that says so
SUBSAMPLED_WINDOW_EMBEDS = 750

CHUNK_FRAMES = 100  # mel frames that Qwen3-ASR's tower convolves together: one second
CHUNK_STRIDE = STRIDE**3  # of its three convolutions
CHUNK_EMBEDS = math.ceil(CHUNK_FRAMES / CHUNK_STRIDE)


class SampleCounts(NamedTuple):
    window: int  # the most that the processor takes of a clip
    shortest: int  # enough for one embedding
    per_embed: int


class MelLayout(EncoderLayout):
    @abstractmethod
    def sample_counts(self, extractor: Any) -> SampleCounts:
        """`extractor` is transformers' feature extractor."""

    def _doubling_buckets(self, unit_embeds: int, budget: MediaBudget) -> list[int]:
        """Room for one unit, for two, for four and so on."""
        max_embeds = min(budget.batch, MAX_BATCH_PATCHES * unit_embeds // self.num_patches(unit_embeds))
        return [unit_embeds << power for power in range(max(max_embeds // unit_embeds, 1).bit_length())]


@dataclass(kw_only=True)
class MelFrames(MelLayout):
    """For Whisper's encoder. Here a frame is one of the tower's, unless it is called a mel frame."""

    token_id: int
    num_mel_bins: int
    frames_per_window: int
    frames_per_embed: int
    max_spare_embeds: int = 0  # 1 if the model drops a last embedding that has too few frames

    def sample_counts(self, extractor: Any) -> SampleCounts:
        return SampleCounts(
            window=extractor.n_samples,
            shortest=(STRIDE + 1) * extractor.hop_length,
            per_embed=self.frames_per_embed * STRIDE * extractor.hop_length,
        )

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds * self.frames_per_embed

    def shapes(self, num_embeds: int) -> KwargShapes:
        num_frames = self.num_patches(num_embeds)
        return {
            "mel": KwargShape((num_frames, RECEPTIVE_FIELD, self.num_mel_bins), "float32"),
            # 0 where the second convolution reads past the window.
            "inside": KwargShape((num_frames, KERNEL_SIZE), "float32"),
            "frame_positions": KwargShape((num_frames,), "int32"),
            SEGMENT_IDS: KwargShape((num_frames,), "int32"),
            # 1 for frames that only fill up the last embedding.
            SUBSEGMENTS: KwargShape((num_frames,), "int32"),
        }

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        embeds_per_window = math.ceil(self.frames_per_window / self.frames_per_embed)
        return packed_buckets(min(embeds_per_window, budget.prompt))

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        window_length = self.frames_per_window * STRIDE  # in mel frames, as are the other lengths
        lengths = processed["feature_attention_mask"].sum(-1).tolist()
        units = []
        for mel, length in zip(processed["input_features"], lengths):
            for start in range(0, length, window_length):
                window = mel[:, start : start + window_length].T
                units.append(self._unit(window, min(length - start, window_length)))
        return units

    def _unit(self, mel: np.ndarray, length: int) -> EncoderUnit:
        """`mel` is [mel frames, bins]. Past `length` it holds the processor's padding, which the convolutions see."""
        num_audio_frames = math.ceil(length / STRIDE)
        num_embeds = math.ceil(num_audio_frames / self.frames_per_embed)
        frames = np.arange(self.num_patches(num_embeds), dtype=np.int32)
        centres = frames * STRIDE  # each frame's place among the mel frames

        padding = (RECEPTIVE_FIELD // 2, self.frames_per_embed * STRIDE + RECEPTIVE_FIELD)
        receptive_fields = sliding_window_view(np.pad(mel, [padding, (0, 0)]), RECEPTIVE_FIELD, axis=0)
        second_conv_inputs = centres[:, None] + np.arange(KERNEL_SIZE) - KERNEL_SIZE // 2
        inside = (second_conv_inputs >= 0) & (second_conv_inputs < len(mel))
        kwargs = {
            "mel": receptive_fields[centres].transpose(0, 2, 1),
            "inside": inside.astype(np.float32),
            "frame_positions": np.minimum(frames, self.frames_per_window - 1),
            SUBSEGMENTS: (frames >= num_audio_frames).astype(np.int32),
        }
        return EncoderUnit(kwargs, num_embeds)


class WholeWindows(MelFrames):
    """For Voxtral, whose tower also hears the silence that fills a clip's last window. So all units are of one size."""

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        embeds_per_window = self.frames_per_window // self.frames_per_embed
        rounded = math.ceil(embeds_per_window / MIN_PACKED_BUCKET) * MIN_PACKED_BUCKET
        return self._doubling_buckets(rounded, budget)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        return [self._unit(window.T, window.shape[1]) for window in processed["input_features"]]


@dataclass(kw_only=True)
class MelChunks(MelLayout):
    """For Qwen3-ASR. A unit is a block of chunks that attend together. A clip's last chunk has spare embeddings."""

    token_id: int
    num_mel_bins: int
    chunks_per_block: int
    max_items = 1
    max_spare_embeds = CHUNK_EMBEDS - 1

    def sample_counts(self, extractor: Any) -> SampleCounts:
        per_embed = math.ceil(CHUNK_FRAMES * extractor.hop_length / CHUNK_EMBEDS)
        return SampleCounts(window=extractor.n_samples, shortest=extractor.n_fft, per_embed=per_embed)

    def num_patches(self, num_embeds: int) -> int:
        """In mel frames. The first convolution's output takes about what the layers would for so many rows."""
        return num_embeds // CHUNK_EMBEDS * CHUNK_FRAMES

    def shapes(self, num_embeds: int) -> KwargShapes:
        return {
            "mel": KwargShape((num_embeds // CHUNK_EMBEDS, self.num_mel_bins, CHUNK_FRAMES), "float32"),
            SEGMENT_IDS: KwargShape((num_embeds,), "int32"),
            SUBSEGMENTS: KwargShape((num_embeds,), "int32"),  # 1 for the spare rows
        }

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        half_block = math.ceil(self.chunks_per_block / 2) * CHUNK_EMBEDS
        return sorted({half_block, *self._doubling_buckets(self.chunks_per_block * CHUNK_EMBEDS, budget)})

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        (mel,) = processed["input_features"]  # [bins, frames], with zeros that fill the last chunk
        chunks = mel.reshape(len(mel), -1, CHUNK_FRAMES).transpose(1, 0, 2)
        chunk_lengths = processed["input_features_mask"].reshape(-1, CHUNK_FRAMES).sum(-1)
        is_spare = np.arange(CHUNK_EMBEDS) * CHUNK_STRIDE >= chunk_lengths[:, None]  # [chunks, rows]
        units = []
        for start in range(0, len(chunks), self.chunks_per_block):
            block = slice(start, start + self.chunks_per_block)
            kwargs = {"mel": chunks[block].copy(), SUBSEGMENTS: is_spare[block].ravel().astype(np.int32)}
            units.append(EncoderUnit(kwargs, is_spare[block].size))
        return units


@dataclass(kw_only=True)
class SubsampledMel(MelLayout):
    """For Gemma 4's conformer. Two convolutions each halve the frames, and every row that is left is an embedding."""

    token_id: int
    num_mel_bins: int

    def sample_counts(self, extractor: Any) -> SampleCounts:
        return SampleCounts(
            window=SUBSAMPLED_WINDOW, shortest=extractor.frame_length, per_embed=SUBSAMPLING * extractor.hop_length
        )

    def num_patches(self, num_embeds: int) -> int:
        return num_embeds

    def shapes(self, num_embeds: int) -> KwargShapes:
        return {
            "mel": KwargShape((num_embeds * SUBSAMPLING, self.num_mel_bins), "float32"),
            # For each frame after the first convolution: its place in its clip, and 0 if that is past the clip's end.
            "halved_positions": KwargShape((num_embeds * STRIDE,), "int32"),
            "inside": KwargShape((num_embeds * STRIDE,), "float32"),
            "row_positions": KwargShape((num_embeds,), "int32"),
        }

    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        return packed_buckets(min(SUBSAMPLED_WINDOW_EMBEDS, budget.prompt))

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        lengths = processed["input_features_mask"].sum(-1).tolist()
        return [self._unit(mel[:length]) for mel, length in zip(processed["input_features"], lengths)]

    def _unit(self, mel: np.ndarray) -> EncoderUnit:
        """`mel` is [mel frames, bins]."""
        num_embeds = math.ceil(len(mel) / SUBSAMPLING)
        halved_positions = np.arange(num_embeds * STRIDE, dtype=np.int32)
        kwargs = {
            "mel": np.pad(mel, [(0, -len(mel) % SUBSAMPLING), (0, 0)]),
            "halved_positions": halved_positions,
            "inside": (halved_positions * STRIDE < len(mel)).astype(np.float32),
            "row_positions": np.arange(num_embeds, dtype=np.int32),
        }
        return EncoderUnit(kwargs, num_embeds)
