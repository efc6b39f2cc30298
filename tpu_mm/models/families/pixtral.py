"""Pixtral in transformers' format: a token for each patch, a break token after each row of them, and Mistral."""

from typing import Any

import torch
from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import llava_projector
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PatchRows
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.native import NativeTower

TOWER = {"patch_conv.": "tower.patch_embedding.", "ln_pre.": "tower.patch_norm.", "transformer.": "tower.encoder."}


class Pixtral(MultiModalModel):
    architectures = ("LlavaForConditionalGeneration",)
    tower_type = "pixtral"
    names = Names(
        llava_prefixes({"linear_": "projector.fc"}) | under(("vision_tower.", "model.vision_tower."), TOWER),
        {
            ".attention_norm.": (".layer_norm1.",),
            ".ffn_norm.": (".layer_norm2.",),
            ".attention.": (".self_attn.",),
            ".feed_forward.": (".mlp.",),
        },
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, chosen = config.vision_config, config.vision_feature_layer
        if config.vision_feature_select_strategy != "full":
            raise CheckpointError("Pixtral has no class token, so vision_feature_select_strategy must be full")
        self.feature_layers = [chosen] if isinstance(chosen, int) else chosen
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)

        image = PatchRows(config.image_token_id, (vision.num_channels, vision.patch_size, vision.patch_size))
        self.encoders = {"image": image}
        sizes = vision.hidden_size, vision.num_attention_heads, vision.intermediate_size
        shape = LayerConfig.of_tower(
            *sizes, vision.hidden_act, eps=1e-5, biased="", mlp_bias=False, norm_type=RMSNorm, gated=True
        )
        self.tower = NativeTower(image, shape, vision, patch_norm=True, alternate_rates=True)
        self.projector = llava_projector(config, shape.width * len(self.feature_layers))

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.tower(kwargs)
        return self.projector(torch.cat([states[layer] for layer in self.feature_layers], dim=-1))
