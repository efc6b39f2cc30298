"""LLaVA-1.5: one tile through CLIP, an MLP, and Llama."""

from typing import Any

import torch
from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.models.attention import within_tiles
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.decoders.llama import Decoder
from tpu_mm.models.encoders.tiles import Tiles
from tpu_mm.models.layers import MLP, LayerNorm
from tpu_mm.models.names import Names, llava_prefixes
from tpu_mm.models.towers.vit import TileEmbeddings, Vit, VitShape


class Llava(MultiModalModel):
    architectures = ("LlavaForConditionalGeneration",)
    names = Names(
        llava_prefixes({"linear_": "projector.fc"})
        | {"vision_tower.vision_model.": ""}
        # As releases of save_pretrained write it:
        | dict.fromkeys(["vision_tower.", "model.vision_tower.", "model.vision_tower.vision_model."], ""),
        {".out_proj.": (".o_proj.",)},
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, chosen = config.vision_config, config.vision_feature_layer
        if vision.model_type != "clip_vision_model":
            raise CheckpointError(f"LLaVA with the tower {vision.model_type} is not supported; CLIP and Pixtral are")
        states = range(vision.num_hidden_layers + 1)
        self.feature_layers = [states[layer] for layer in ([chosen] if isinstance(chosen, int) else chosen)]
        self.first_patch = int(config.vision_feature_select_strategy == "default")  # past the class token
        depth = max(self.feature_layers)
        unread_layers = (rf"encoder\.layers\.{layer}\..*" for layer in range(depth, vision.num_hidden_layers))
        self.skipped += (r"post_layernorm\.(weight|bias)", r"embeddings\.position_ids", *unread_layers)

        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.embeddings = TileEmbeddings(vision, class_token=True, bias=False)
        self.pre_layrnorm = LayerNorm(vision.hidden_size, vision.layer_norm_eps)  # as CLIP spells it
        self.encoder = Vit(VitShape.from_config(vision), depth)
        features, width = vision.hidden_size * len(self.feature_layers), self.decoder.width
        self.projector = MLP(features, width, width, config.projector_hidden_act, config.multimodal_projector_bias)
        tile = (vision.num_channels, vision.image_size, vision.image_size)
        patches = self.embeddings.side**2 + 1
        self.encoders = {"image": Tiles(config.image_token_id, tile, patches, patches - self.first_patch)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        states = self.encoder(self.pre_layrnorm(self.embeddings(kwargs["pixel_values"])), within_tiles)
        features = torch.cat([states[layer][:, self.first_patch :] for layer in self.feature_layers], dim=-1)
        return self.projector(features.flatten(0, 1))
