"""Mel frames for Whisper's encoder, packed into buckets by their count. A window of the tower's length is a piece.

The reference pads a window to 30 seconds and masks the padding. Leaving the padding out gives the same rows.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tpu_mm.models.encoder_inputs.base import (
    SEGMENT_IDS,
    SUBSEGMENTS,
    Arrays,
    EncoderLayout,
    KwargShapes,
    MediaBudget,
    Options,
    packs,
)
from tpu_mm.request import EncoderUnit

STRIDE = 2  # mel frames for each of the tower's
KERNEL = 3  # of both its convolutions
REACH = 2 * KERNEL - 1  # mel frames that one of the tower's depends on


@dataclass
class MelFrames(EncoderLayout):
    token_id: int
    bins: int
    window: int  # the tower's frames
    stack: int  # so many of them become one row
    spare_rows: int = 0  # 1 if a row that is not full is dropped

    def patches(self, rows: int) -> int:
        return rows * self.stack

    def shapes(self, rows: int) -> KwargShapes:
        frames = self.patches(rows)
        return {
            "mel": ((frames, REACH, self.bins), "float32"),
            "inside": ((frames, KERNEL), "float32"),  # 0 where the second convolution reads past the window
            "frame_positions": ((frames,), "int32"),
            SEGMENT_IDS: ((frames,), "int32"),
            SUBSEGMENTS: ((frames,), "int32"),  # 1 for frames that only fill the last row
        }

    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        return packs(min(-(-self.window // self.stack), room.prompt))

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        span = self.window * STRIDE
        return [
            self._piece(mel[:, start : start + span].T, min(length - start, span))
            for mel, length in zip(processed["input_features"], processed["feature_attention_mask"].sum(-1).tolist())
            for start in range(0, length, span)
        ]

    def _piece(self, mel: np.ndarray, length: int) -> EncoderUnit:
        """Past `length`, `mel` is the processor's padding, which the convolutions see."""
        heard = -(-length // STRIDE)
        rows = -(-heard // self.stack)
        frames = np.arange(rows * self.stack, dtype=np.int32)
        padded = np.pad(mel, [(REACH // 2, self.stack * STRIDE + REACH), (0, 0)])
        read = frames[:, None] * STRIDE + np.arange(KERNEL) - KERNEL // 2
        kwargs = {
            "mel": sliding_window_view(padded, REACH, axis=0)[frames * STRIDE].transpose(0, 2, 1),
            "inside": ((read >= 0) & (read < len(mel))).astype(np.float32),
            "frame_positions": np.minimum(frames, self.window - 1),
            SUBSEGMENTS: (frames >= heard).astype(np.int32),
        }
        return EncoderUnit(kwargs, rows)
