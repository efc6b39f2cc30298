"""Patches for Gemma 4's processor, which scales every image or frame, up or down, to a budget of tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from tpu_mm.models.encoder_inputs.base import MAX_EMBEDS_OPTION, NUM_CHANNELS, Arrays, Extent, MediaBudget, Options
from tpu_mm.models.encoder_inputs.patches import TIMESTAMP_TOKENS, Grid, Patches
from tpu_mm.request import EncoderUnit

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the processor takes no other
BRACKET_TOKENS = 2  # around an image


@dataclass(kw_only=True)
class SoftTokens(Patches):
    """A unit is an image or a frame. Its sides are whole squares, so it has a few tokens fewer than its budget."""

    max_side: int  # in patches: the length of the tower's position tables
    video: bool = False

    size_option = "max_soft_tokens"

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        options = dict(requested)
        max_embeds = options.pop(MAX_EMBEDS_OPTION, budget.video if self.video else None)
        if options.get("size") is not None:
            raise ValueError("this model's processor does not read size; set max_soft_tokens")
        for name, own in {"patch_size": self.patch_shape[-1], "pooling_kernel_size": self.merge_size}.items():
            value = options.get(name, getattr(processor, name))
            if value != own:
                raise ValueError(f"{name} is {value}, and the model takes only {own}")

        max_soft_tokens = options.get("max_soft_tokens")
        if max_soft_tokens is None:
            max_soft_tokens = self._default_budget(processor.max_soft_tokens, max_embeds, num_frames)
        if not isinstance(max_soft_tokens, int) or max_soft_tokens not in TOKEN_BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {', '.join(map(str, TOKEN_BUDGETS))}")
        return options | {"max_soft_tokens": max_soft_tokens}

    def max_unit_embeds(self, options: Options) -> int:
        return options["max_soft_tokens"]

    def num_image_tokens(self, options: Options, extent: Extent) -> int:
        return self._num_embeds(options["max_soft_tokens"], extent) + BRACKET_TOKENS

    def embeds_per_frame(self, requested: Options, budget: MediaBudget, extent: Extent) -> float:
        max_soft_tokens = requested.get("max_soft_tokens") or TOKEN_BUDGETS[0]
        return self._num_embeds(max_soft_tokens, extent) + TIMESTAMP_TOKENS

    def pixel_channels(self) -> np.ndarray:
        return np.tile(np.arange(NUM_CHANNELS), self.patch_shape[-1] ** 2)

    def split(self, processed: Arrays) -> list[EncoderUnit]:
        """The processor lists the patches row by row, and then pads them to the budget."""
        pixels = processed["pixel_values_videos" if self.video else "pixel_values"]  # [frames, patches, values]
        positions = processed["video_position_ids" if self.video else "image_position_ids"][0]  # [patches, x and y]
        num_columns, num_rows = (positions.max(0) + 1).tolist()
        side = self.merge_size
        if num_rows % side or num_columns % side:
            raise ValueError(f"without do_resize, each side must be a multiple of {self.square_size} pixels")
        if max(num_rows, num_columns) > self.max_side:
            raise ValueError(f"a side has over {self.max_side} patches, which is the model's position_embedding_size")
        grid = Grid(num_rows // side, num_columns // side)
        by_row = pixels[:, : num_rows * num_columns].reshape(len(pixels), grid.height, side, grid.width, side, -1)
        by_square = by_row.swapaxes(2, 3)
        return self._units(by_square.reshape(-1, pixels.shape[-1]), grid)

    def _default_budget(self, published: int, max_embeds: int | None, num_frames: int) -> int:
        """The checkpoint's, or the largest below it that stays within `max_embeds`, or else the smallest."""
        if max_embeds is None:
            return published
        embeds_per_frame = max_embeds // num_frames - (TIMESTAMP_TOKENS if self.video else 0)
        fitting = [budget for budget in TOKEN_BUDGETS if budget <= min(published, embeds_per_frame)]
        return max(fitting, default=TOKEN_BUDGETS[0])

    def _num_embeds(self, max_soft_tokens: int, extent: Extent) -> int:
        height, width = get_aspect_ratio_preserving_size(
            extent.height,
            extent.width,
            patch_size=self.patch_shape[-1],
            max_patches=self.num_patches(max_soft_tokens),
            pooling_kernel_size=self.merge_size,
        )
        return height * width // self.square_size**2
