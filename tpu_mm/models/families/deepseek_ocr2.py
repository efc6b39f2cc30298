"""DeepSeek-OCR 2 in transformers' format: SAM, a Qwen2 stack in which learned queries read its output, and experts."""

from typing import Any

import torch
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Rotary, causal_after
from tpu_mm.layers.linear import Embedding, Linear, parameter
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import LayerConfig, LayerStack
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.base import LLAMA, heads_of, require
from tpu_mm.models.encoder_inputs.views import Square, ViewAndTiles
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.sam import SamTower

# No config states these. A tile's side is to the view's as 12 is to 16.
TILE_QUERIES = 12**2
VIEW_QUERIES = 16**2

HUB_SAM = {
    "": "sam.",
    "patch_embed.proj.": "sam.patch_embedding.",
    "blocks.": "sam.layers.",
    **{f"neck.{index}.": f"sam.neck.{index}." for index in range(4)},
    "net_2.": "sam.downsample.0.",
    "net_3.": "sam.downsample.1.",
}
HUB_READER = {
    "model.model.layers.": "reader.encoder.layers.",
    "model.model.norm.": "reader.norm.",
    "query_768.": "reader.tile_queries.",
    "query_1024.": "reader.view_queries.",
}
NESTED_TOWER = {  # as transformers has it in memory
    "sam_encoder.": "sam.",
    "sam_encoder.patch_embed.projection.": "sam.patch_embedding.",
    "sam_encoder.neck.conv1.": "sam.neck.0.",
    "sam_encoder.neck.layer_norm1.": "sam.neck.1.",
    "sam_encoder.neck.conv2.": "sam.neck.2.",
    "sam_encoder.neck.layer_norm2.": "sam.neck.3.",
    "sam_encoder.proj.conv1.": "sam.downsample.0.",
    "sam_encoder.proj.conv2.": "sam.downsample.1.",
    "vision_encoder.layers.": "reader.encoder.layers.",
    "vision_encoder.norm.": "reader.norm.",
    "query_768_resolution.": "reader.tile_queries.",
    "query_1024_resolution.": "reader.view_queries.",
}
PREFIXES = {
    "model.": "decoder.",
    "lm_head.": "decoder.lm_head.",
    "model.projector.layers.": "projector.",
    "model.view_seperator": "separator",
    **under(["model.sam_model."], HUB_SAM),
    **under(["model.qwen2_model."], HUB_READER),
    "model.language_model.": "decoder.",
    "model.multi_modal_projector.": "projector.",
    "model.view_separator": "separator",
    **under(["model.vision_tower."], NESTED_TOWER),
}
SUBSTRINGS = {
    ".norm1.": (".attention_norm.",),
    ".norm2.": (".mlp_norm.",),
    ".layer_norm1.": (".attention_norm.",),
    ".layer_norm2.": (".mlp_norm.",),
    ".attn.qkv.": (".attn.q_proj.", ".attn.k_proj.", ".attn.v_proj."),
    ".attn.proj.": (".attn.o_proj.",),
    ".mlp.lin": (".mlp.fc",),
    **LLAMA,
}


class DeepseekOcr2Adapter(HFAdapter):
    template = plain_template(image="<image>\n")


class DeepseekOcr2(MultiModalModel):
    architectures = ("DeepseekOcr2ForConditionalGeneration",)
    hf_adapter = DeepseekOcr2Adapter
    names = Names(PREFIXES, SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        sam = config.vision_config.sam_config
        reader = config.vision_config.encoder_config
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.sam = SamTower(sam)
        self.reader = QueryReader(reader)
        self.projector = Linear(reader.hidden_size, self.decoder.width)
        self.separator = parameter(self.decoder.width)

        tile = Square(sam.image_size * 3 // 4, TILE_QUERIES + 1)
        view = Square(sam.image_size, VIEW_QUERIES + 1)
        is_whole_patches = not (tile.side % sam.patch_size or view.side % sam.patch_size)
        if not (is_whole_patches and self.sam.num_outputs(tile.side) <= TILE_QUERIES < self.sam.num_outputs(view.side)):
            raise CheckpointError(f"image_size {view.side} and patch_size {sam.patch_size} do not suit the queries")
        image = ViewAndTiles(token_id=config.image_token_id, patch_size=sam.patch_size, tile=tile, view=view)
        self.encoders = {"image": image}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        (queries,) = self.reader(self.sam(kwargs["pixel_values"]))
        return torch.cat([self.projector(queries), self.separator[None]])


class QueryReader(nn.Module):
    """Qwen2's layers. The patches see each other, and each query sees them and the queries up to itself."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        require(config, use_sliding_window=False)
        if config.rope_parameters["rope_type"] == "dynamic":
            raise CheckpointError(f"{config.model_type} with the rope type dynamic is not supported")
        layer_config = LayerConfig(
            width=config.hidden_size,
            heads=heads_of(config)._replace(paged=False),
            intermediate_size=config.intermediate_size,
            act=config.hidden_act,
            eps=config.rms_norm_eps,
            norm_type=RMSNorm,
            gated=True,
            biased="qkv",
            mlp_bias=False,
        )
        self.rotary = Rotary.from_config(config, layer_config.heads.dim)
        self.tile_queries = Embedding(TILE_QUERIES, layer_config.width)
        self.view_queries = Embedding(VIEW_QUERIES, layer_config.width)
        self.encoder = LayerStack(layer_config, config.num_hidden_layers)
        self.norm = layer_config.make_norm()

    def forward(self, patches: Tensor) -> Tensor:
        """[images, patches, width] -> [images, queries, width]"""
        num_images, num_patches, _ = patches.shape
        queries = self.tile_queries if num_patches <= TILE_QUERIES else self.view_queries
        hidden = torch.cat([patches, queries.weight.expand(num_images, -1, -1)], dim=1)
        positions = torch.arange(hidden.shape[1], dtype=torch.int32).to(hidden.device)
        states = self.encoder(hidden, causal_after(num_patches), self.rotary.angles(positions[None]))
        return self.norm(states[-1][:, num_patches:])
