"""LLaVA-NeXT: LLaVA over a whole image and a grid of its tiles. LLaVA-NeXT-Video adds frames, pooled before the MLP."""

from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import parameter
from tpu_mm.layers.transformer import llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import FRAMES, AnyResolution
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.towers.tiled import NEWLINE_PREFIXES, append_newline, group_into_squares, llava_names, llava_tower


class LlavaNext(MultiModalModel):
    architectures = ("LlavaNextForConditionalGeneration", "LlavaNextVideoForConditionalGeneration")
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
            layout_type=AnyResolution,
            grid_pinpoints=config.image_grid_pinpoints,
        )
        self.encoders = {"image": image}
        if config.model_type == "llava_next_video":
            self.pool_mode = config.spatial_pool_mode
            self.pool_stride = config.spatial_pool_stride
            if self.pool_mode not in ("average", "max"):
                raise CheckpointError(f"the spatial_pool_mode {self.pool_mode} is not supported; average and max are")
            embeds_per_frame = (self.tower.tile.side // self.pool_stride) ** 2
            video = self.tower.tiles(config.video_token_id, embeds_per_frame, pixels_kwarg=FRAMES)
            self.encoders = {"image": image, "video": video}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        if FRAMES in kwargs:
            return self._encode_frames(kwargs[FRAMES])
        embeds = self.projector(self.tower(kwargs["pixel_values"]))
        return append_newline(embeds, self.newline).flatten(0, 1)

    def _encode_frames(self, frames: Tensor) -> Tensor:
        squares = group_into_squares(self.tower(frames), self.pool_stride)
        pooled = squares.amax(1) if self.pool_mode == "max" else squares.mean(1)
        return self.projector(pooled)
