"""InternVL in transformers' format: InternViT over tiles, a pixel shuffle, and an MLP. Frames stand as images do."""

from functools import partial
from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import llava_projector
from tpu_mm.layers.norms import LayerNorm, NormOverHeads, RMSNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.tiled import Tile, TileTower, squares

TOWER = {
    "embeddings.cls_token": "tower.class_embedding",
    "embeddings.patch_embeddings.projection.": "tower.patch_embedding.",
    "embeddings.position_embeddings": "tower.position_embedding.weight",
    "encoder.layer.": "tower.encoder.layers.",
    "layernorm.": "tower.post_norm.",
    "": "tower.",
}


class InternVL(MultiModalModel):
    architectures = ("InternVLForConditionalGeneration",)
    names = Names(
        llava_prefixes({"linear_": "projector.fc", "layer_norm.": "norm."})
        | under(("vision_tower.", "model.vision_tower."), TOWER),
        {
            ".attention.": (".self_attn.",),
            ".projection_layer.": (".o_proj.",),
            ".layernorm_before.": (".layer_norm1.",),
            ".layernorm_after.": (".layer_norm2.",),
            ".lambda_1": (".last1.weight",),
            ".lambda_2": (".last2.weight",),
        },
    )
    skipped = (*MultiModalModel.skipped, r"tower\.embeddings\.mask_token")

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision, layer = config.text_config, config.vision_config, config.vision_feature_layer
        if not vision.use_absolute_position_embeddings or config.vision_feature_select_strategy != "default":
            raise CheckpointError("InternVL needs use_absolute_position_embeddings, and must drop its class token")
        # The published checkpoints have a head of their own, and only the text config says so.
        self.decoder = Decoder(text, config.tie_word_embeddings and text.tie_word_embeddings)
        shape = LayerConfig.from_config(
            vision,
            norm_type=RMSNorm if vision.norm_type == "rms_norm" else LayerNorm,
            biased="qkvo" if vision.attention_bias else "o",
            gains=True,
            head_norm=partial(NormOverHeads, eps=1e-6) if vision.use_qk_norm else None,
        )
        tile = Tile(vision.num_channels, vision.image_size[0], vision.patch_size[0])
        state = None if layer == -1 and not vision.use_mean_pooling else layer
        self.tower = TileTower(shape, tile, vision.num_hidden_layers, state, class_token=True, drop_first=True)
        self.shuffle = int(1 / config.downsample_ratio)
        self.norm = LayerNorm(shape.width * self.shuffle**2, 1e-5)
        self.projector = llava_projector(config, shape.width * self.shuffle**2)
        rows = (tile.side // self.shuffle) ** 2
        tiles = self.tower.tiles(config.image_token_id, rows, one_tile={"crop_to_patches": False})
        self.encoders = {"image": tiles, "video": tiles}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.norm(squares(self.tower(kwargs["pixel_values"]), self.shuffle).flatten(1)))
