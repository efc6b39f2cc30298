"""Pixtral in transformers' format: a token for each patch, a break token after each row of them, and Mistral.

Mistral 3 and Ministral 3 have the same tower, and a token for each square of patches.
"""

from typing import Any

import torch
from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig, llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchRows
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.native import NativeTower, squares_by_channel

TOWER_PREFIXES = under(
    ["vision_tower.", "model.vision_tower."],
    {"patch_conv.": "tower.patch_embedding.", "ln_pre.": "tower.patch_norm.", "transformer.": "tower.encoder."},
)
MERGING_PROJECTOR = {"norm.": "norm.", "patch_merger.merging_layer.": "merger.", "linear_": "projector.fc"}
SUBSTRINGS = {
    ".attention_norm.": (".layer_norm1.",),
    ".ffn_norm.": (".layer_norm2.",),
    ".attention.": (".self_attn.",),
    ".feed_forward.": (".mlp.",),
}


class Pixtral(MultiModalModel):
    architectures = ("LlavaForConditionalGeneration",)
    tower_type = "pixtral"
    names = Names(llava_prefixes({"linear_": "projector.fc"}) | TOWER_PREFIXES, SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        if config.vision_feature_select_strategy != "full":
            raise CheckpointError("Pixtral has no class token, so vision_feature_select_strategy must be full")
        feature_layer = config.vision_feature_layer
        self.feature_layers = [feature_layer] if isinstance(feature_layer, int) else feature_layer
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)

        patch_shape = (vision.num_channels, vision.patch_size, vision.patch_size)
        image = PatchRows(token_id=config.image_token_id, patch_shape=patch_shape)
        self.encoders = {"image": image}

        self.tower = _pixtral_tower(image, vision)
        self.projector = llava_projector(config, vision.hidden_size * len(self.feature_layers))

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.tower(kwargs)
        features = torch.cat([states[layer] for layer in self.feature_layers], dim=-1)
        return self.projector(features)


class Mistral3(MultiModalModel):
    architectures = ("Mistral3ForConditionalGeneration",)
    names = Names(llava_prefixes(MERGING_PROJECTOR) | TOWER_PREFIXES, SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        if vision.model_type != "pixtral":
            raise CheckpointError(f"Mistral 3 with the tower {vision.model_type} is not supported; pixtral is")
        if not isinstance(config.vision_feature_layer, int):
            raise CheckpointError("Mistral 3 merges the patches of one layer, so vision_feature_layer must be a number")
        self.feature_layer = config.vision_feature_layer
        self.decoder = Decoder(text, config.tie_word_embeddings)

        self.merge_size = config.spatial_merge_size
        patch_shape = (vision.num_channels, vision.patch_size, vision.patch_size)
        image = PatchRows(token_id=config.image_token_id, patch_shape=patch_shape, merge_size=self.merge_size)
        self.encoders = {"image": image}

        width = vision.hidden_size
        self.tower = _pixtral_tower(image, vision)
        self.norm = RMSNorm(width, text.rms_norm_eps)
        self.merger = Linear(width * self.merge_size**2, width, bias=False)
        self.projector = llava_projector(config, width)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        features = self.norm(self.tower(kwargs)[self.feature_layer])
        return self.projector(self.merger(squares_by_channel(features, self.merge_size)))


def _pixtral_tower(image: PatchRows, vision: Any) -> NativeTower:
    layer_config = LayerConfig.of_tower(
        width=vision.hidden_size,
        num_heads=vision.num_attention_heads,
        intermediate_size=vision.intermediate_size,
        act=vision.hidden_act,
        eps=1e-5,
        biased="",
        mlp_bias=False,
        norm_type=RMSNorm,
        gated=True,
    )
    return NativeTower(image, layer_config, vision, patch_norm=True, interleaved_rope=True)
