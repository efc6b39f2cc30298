"""PaddleOCR-VL: SigLIP at native resolution, with rotary positions and a bilinear table, and ERNIE with M-RoPE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tpu_mm.layers.attention import mrope_axes
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import PositionTable, RasterGrid
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.native import NativeTower, PatchMerger

TOWER_PREFIXES = {
    "embeddings.": "tower.",
    "encoder.": "tower.encoder.",
    "post_layernorm.": "post_layernorm.",
    "head.": "head.",
}
PREFIXES = {
    "model.": "decoder.",
    "model.language_model.": "decoder.",
    "lm_head.": "decoder.lm_head.",
    **under(["visual.vision_model.", "model.visual.vision_model."], TOWER_PREFIXES),
    **under(["mlp_AR.", "model.projector."], {"pre_norm.": "merger.norm.", "linear_": "merger.fc"}),
}


class PaddleOCRAdapter(HFAdapter):
    def config(self, companions: Mapping[str, Path]) -> Any:
        """The hub's config is flat and has a head of its own, but transformers' default for the decoder ties it."""
        config = super().config(companions)
        if not self.fields.get("text_config") and self.fields.get("tie_word_embeddings") is False:
            config.tie_word_embeddings = False
            config.text_config.tie_word_embeddings = False
        return config


class PaddleOCRVL(MultiModalModel):
    architectures = ("PaddleOCRVLForConditionalGeneration",)
    hf_adapter = PaddleOCRAdapter
    names = Names(PREFIXES, {".out_proj.": (".o_proj.",)})
    skipped = (*MultiModalModel.skipped, r"tower\.packing_position_embedding\..*", r"head\..*")

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        rope_axes = mrope_axes(text.rope_parameters.get("mrope_section", [16, 24, 24]))
        self.decoder = Decoder(text, config.tie_word_embeddings, rope_axes)

        image = RasterGrid(
            token_id=config.image_token_id,
            patch_shape=(vision.num_channels, vision.patch_size, vision.patch_size),
            merge_size=vision.spatial_merge_size,
            table=PositionTable(vision.image_size // vision.patch_size, "bilinear", align_corners=False),
        )
        self.encoders = {"image": image}

        layer_config = LayerConfig.from_config(vision)
        width = layer_config.width
        self.tower = NativeTower(image, layer_config, vision, patch_bias=True)
        self.post_layernorm = layer_config.make_norm()
        self.merger = PatchMerger(LayerNorm(width, eps=1e-5), width * image.merge_size**2, self.decoder.width)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.post_layernorm(self.tower(kwargs)[-1]))
