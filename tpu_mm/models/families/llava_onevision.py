"""LLaVA-OneVision: LLaVA-NeXT whose large grids and whose frames are scaled down after the MLP."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.linear import parameter
from tpu_mm.layers.transformer import llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import Arrays, gather_from
from tpu_mm.models.encoder_inputs.tiles import FRAMES, SHARES, TAPS, BoundedResolution, Tiles, linear_interpolation
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.towers.tiled import NEWLINE_PREFIXES, append_newline, gather_taps, llava_names, llava_tower


@dataclass(kw_only=True)
class Frames(Tiles):
    """The encoder ends each frame with the newline. The prompt takes only the last frame's."""

    max_spare_embeds = None

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        num_frames = processed[FRAMES].shape[1]
        indices = np.arange(num_frames * self.embeds_per_tile).reshape(-1, self.embeds_per_tile)
        last_newline = indices[-1, -1]
        return gather_from(token_ids == self.token_id, np.append(indices[:, :-1], last_newline))


class LlavaOnevision(MultiModalModel):
    architectures = ("LlavaOnevisionForConditionalGeneration",)
    names = llava_names({"linear_": "projector.fc"}, NEWLINE_PREFIXES)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = llava_tower(config)
        self.projector = llava_projector(config, self.tower.width)
        self.newline = parameter(self.decoder.width)

        image = self.tower.tiles(
            config.image_token_id,
            self.tower.rows + 1,  # with the newline
            layout_type=BoundedResolution,
            grid_pinpoints=config.image_grid_pinpoints,
            max_area=int(config.vision_aspect_ratio.removeprefix("anyres_max_")),
        )
        frame_side = math.ceil(self.tower.tile.side / 2)
        self.halving = linear_interpolation(self.tower.tile.side, frame_side)
        video = self.tower.tiles(config.video_token_id, frame_side**2 + 1, layout_type=Frames, pixels_kwarg=FRAMES)
        self.encoders = {"image": image, "video": video}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        if FRAMES in kwargs:
            return self._encode_frames(kwargs[FRAMES])
        embeds = append_newline(self.projector(self.tower(kwargs["pixel_values"])), self.newline)
        tapped = gather_taps(embeds, kwargs[TAPS]).float()  # [embeds, taps, width]
        shares = kwargs[SHARES].flatten(0, 1)[:, :, None]
        return (tapped * shares).sum(1).to(embeds.dtype)

    def _encode_frames(self, frames: Tensor) -> Tensor:
        """Halves each frame's grid of embeddings by bilinear interpolation."""
        embeds = self.projector(self.tower(frames)).unflatten(1, (self.tower.tile.side, -1))
        taps = torch.from_numpy(self.halving.taps).to(embeds.device)
        shares = torch.from_numpy(self.halving.shares).to(embeds.device)
        grid = embeds.float()  # [frames, rows, columns, width]
        for _ in range(2):  # halves the rows, and then the columns
            tapped = grid.index_select(1, taps.flatten()).unflatten(1, taps.shape)
            grid = (tapped * shares[:, :, None, None]).sum(2).transpose(1, 2)
        halved = grid.flatten(1, 2).to(embeds.dtype)
        return append_newline(halved, self.newline).flatten(0, 1)
