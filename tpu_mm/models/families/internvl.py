"""InternVL in transformers' format: InternViT over tiles, a pixel shuffle, and an MLP. A frame of video is one tile."""

from functools import partial
from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.norms import AllHeadsRMSNorm, LayerNorm, RMSNorm
from tpu_mm.layers.transformer import LayerConfig, llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.tiled import Tile, TileTower, group_into_squares

TOWER_PREFIXES = {
    "embeddings.cls_token": "tower.class_embedding",
    "embeddings.patch_embeddings.projection.": "tower.patch_embedding.",
    "embeddings.position_embeddings": "tower.position_embedding.weight",
    "encoder.layer.": "tower.encoder.layers.",
    "layernorm.": "tower.post_norm.",
    "": "tower.",
}
SUBSTRINGS = {
    ".attention.": (".self_attn.",),
    ".projection_layer.": (".o_proj.",),
    ".layernorm_before.": (".layer_norm1.",),
    ".layernorm_after.": (".layer_norm2.",),
    ".lambda_1": (".last1.weight",),
    ".lambda_2": (".last2.weight",),
}
TOWER_SETTINGS = ("size", "image_mean", "image_std")


class InternVLAdapter(HFAdapter):
    """Frames go through the same tower as images, but InternVL3.5's video config has settings that it cannot take."""

    def processor(self, config: Any) -> Any:
        processor = super().processor(config)
        if hasattr(processor, "video_processor"):  # the caller reports a checkpoint that has only a tokenizer
            _copy_tower_settings(processor.image_processor, processor.video_processor)
        return processor

    def preprocessor(self, config: Any, modality: str) -> Any:
        preprocessor = super().preprocessor(config, modality)
        if modality == "video":
            _copy_tower_settings(super().preprocessor(config, "image"), preprocessor)
        return preprocessor


def _copy_tower_settings(image_processor: Any, video_processor: Any) -> None:
    for name in TOWER_SETTINGS:
        setattr(video_processor, name, getattr(image_processor, name))


class InternVL(MultiModalModel):
    architectures = ("InternVLForConditionalGeneration",)
    hf_adapter = InternVLAdapter
    names = Names(
        llava_prefixes({"linear_": "projector.fc", "layer_norm.": "norm."})
        | under(["vision_tower.", "model.vision_tower."], TOWER_PREFIXES),
        SUBSTRINGS,
    )
    skipped = (*MultiModalModel.skipped, r"tower\.embeddings\.mask_token")

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        if not vision.use_absolute_position_embeddings or config.vision_feature_select_strategy != "default":
            raise CheckpointError("InternVL needs use_absolute_position_embeddings, and must drop its class token")
        # The published checkpoints have a head of their own, and only the text config says so.
        self.decoder = Decoder(text, config.tie_word_embeddings and text.tie_word_embeddings)
        self.tower = _intern_vit(vision, config.vision_feature_layer)

        self.scale_factor = int(1 / config.downsample_ratio)
        shuffled_width = vision.hidden_size * self.scale_factor**2
        self.norm = LayerNorm(shuffled_width, eps=1e-5)
        self.projector = llava_projector(config, shuffled_width)
        embeds_per_tile = (self.tower.tile.side // self.scale_factor) ** 2
        tiles = self.tower.tiles(config.image_token_id, embeds_per_tile, one_tile_options={"crop_to_patches": False})
        self.encoders = {"image": tiles, "video": tiles}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.tower(kwargs["pixel_values"])
        shuffled = group_into_squares(features, self.scale_factor).flatten(1)
        return self.projector(self.norm(shuffled))


def _intern_vit(vision: Any, feature_layer: int) -> TileTower:
    layer_config = LayerConfig.from_config(
        vision,
        norm_type=RMSNorm if vision.norm_type == "rms_norm" else LayerNorm,
        biased="qkvo" if vision.attention_bias else "o",
        layer_scale=True,
        head_norm=partial(AllHeadsRMSNorm, eps=1e-6) if vision.use_qk_norm else None,
    )
    has_final_norm = feature_layer == -1 and not vision.use_mean_pooling
    return TileTower(
        layer_config,
        Tile(vision.num_channels, vision.image_size[0], vision.patch_size[0]),
        vision.num_hidden_layers,
        states=None if has_final_norm else feature_layer,
        class_token=True,
        drop_first=True,
    )
