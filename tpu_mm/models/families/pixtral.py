"""Pixtral in transformers' format: a token for each patch, a break token after each row of them, and Mistral."""

from typing import Any

import torch
from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig, llava_projector
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchRows
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.native import NativeTower

TOWER_PREFIXES = {
    "patch_conv.": "tower.patch_embedding.",
    "ln_pre.": "tower.patch_norm.",
    "transformer.": "tower.encoder.",
}
SUBSTRINGS = {
    ".attention_norm.": (".layer_norm1.",),
    ".ffn_norm.": (".layer_norm2.",),
    ".attention.": (".self_attn.",),
    ".feed_forward.": (".mlp.",),
}


class Pixtral(MultiModalModel):
    architectures = ("LlavaForConditionalGeneration",)
    tower_type = "pixtral"
    names = Names(
        llava_prefixes({"linear_": "projector.fc"}) | under(["vision_tower.", "model.vision_tower."], TOWER_PREFIXES),
        SUBSTRINGS,
    )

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
        self.tower = NativeTower(image, layer_config, vision, patch_norm=True, interleaved_rope=True)
        self.projector = llava_projector(config, layer_config.width * len(self.feature_layers))

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.tower(kwargs)
        features = torch.cat([states[layer] for layer in self.feature_layers], dim=-1)
        return self.projector(features)
