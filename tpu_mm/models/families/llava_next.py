"""LLaVA-NeXT: LLaVA over a whole image and a grid of its tiles. LLaVA-NeXT-Video adds frames, pooled before the MLP."""

from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import llava_projector, parameter
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import FRAMES, AnyResolution
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.towers.tiled import NEWLINE, llava_names, llava_tower, squares, with_newlines


class LlavaNext(MultiModalModel):
    architectures = ("LlavaNextForConditionalGeneration", "LlavaNextVideoForConditionalGeneration")
    names = llava_names({"linear_": "projector.fc"}, NEWLINE)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = tower = llava_tower(config)
        self.projector, self.newline = llava_projector(config, tower.width), parameter(self.decoder.width)
        grids = config.image_grid_pinpoints
        self.encoders = {"image": tower.tiles(config.image_token_id, tower.rows + 1, AnyResolution, grids=grids)}
        if config.model_type == "llava_next_video":
            self.mode, self.stride = config.spatial_pool_mode, config.spatial_pool_stride
            if self.mode not in ("average", "max"):
                raise CheckpointError(f"the spatial_pool_mode {self.mode} is not supported; average and max are")
            rows = (tower.tile.side // self.stride) ** 2
            self.encoders |= {"video": tower.tiles(config.video_token_id, rows, pixels=FRAMES)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        if FRAMES in kwargs:
            x = squares(self.tower(kwargs[FRAMES]), self.stride)
            return self.projector(x.amax(1) if self.mode == "max" else x.mean(1))
        return with_newlines(self.projector(self.tower(kwargs["pixel_values"])), self.newline).flatten(0, 1)
