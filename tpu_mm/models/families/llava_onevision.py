"""LLaVA-OneVision: LLaVA-NeXT whose large grids and whose frames are scaled down after the MLP."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.linear import llava_projector, parameter
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import Arrays, taking
from tpu_mm.models.encoder_inputs.tiles import FRAMES, SHARES, TAPS, BoundedResolution, Tiles, stretch
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.towers.tiled import NEWLINE, llava_names, llava_tower, tapped, with_newlines


@dataclass
class Frames(Tiles):
    """Each frame's last row is the newline, and only the last frame's is taken."""

    spare_rows = None

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        rows = np.arange(processed[FRAMES].shape[1] * self.tile_rows).reshape(-1, self.tile_rows)
        return taking(token_ids == self.token_id, np.append(rows[:, :-1], rows[-1, -1]))


class LlavaOnevision(MultiModalModel):
    architectures = ("LlavaOnevisionForConditionalGeneration",)
    names = llava_names({"linear_": "projector.fc"}, NEWLINE)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = tower = llava_tower(config)
        self.projector, self.newline = llava_projector(config, tower.width), parameter(self.decoder.width)
        area, side = int(config.vision_aspect_ratio.removeprefix("anyres_max_")), tower.tile.side
        grid = {"grids": config.image_grid_pinpoints, "area": area}
        self.halving = stretch(side, -(-side // 2))
        self.encoders = {
            "image": tower.tiles(config.image_token_id, tower.rows + 1, BoundedResolution, **grid),
            "video": tower.tiles(config.video_token_id, len(self.halving[0]) ** 2 + 1, Frames, pixels=FRAMES),
        }

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        if FRAMES in kwargs:
            x = self.projector(self.tower(kwargs[FRAMES])).unflatten(1, (self.tower.tile.side, -1))
            taps, shares = (torch.from_numpy(each).to(x.device) for each in self.halving)
            y = x.float()
            for _ in range(2):  # down, then across
                y = (y.index_select(1, taps.flatten()).unflatten(1, taps.shape) * shares[:, :, None, None]).sum(2)
                y = y.transpose(1, 2)
            return with_newlines(y.flatten(1, 2).to(x.dtype), self.newline).flatten(0, 1)
        x = with_newlines(self.projector(self.tower(kwargs["pixel_values"])), self.newline)
        return (tapped(x, kwargs[TAPS]).float() * kwargs[SHARES].flatten(0, 1)[:, :, None]).sum(1).to(x.dtype)
