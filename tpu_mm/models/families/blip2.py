"""BLIP-2: a Q-Former's learned queries attend to a vision transformer's output, and go in front of OPT's prompt."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Attention, eager_attention
from tpu_mm.layers.linear import Linear, parameter
from tpu_mm.layers.transformer import LayerConfig, TransformerLayer
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.tiled import CLIP_PREFIXES, Tile, TileTower

TOWER_PREFIXES = CLIP_PREFIXES | {"embeddings.position_embedding": "tower.position_embedding.weight"}
PREFIXES = {
    "language_model.model.decoder.": "decoder.",
    "language_model.lm_head.": "decoder.lm_head.",
    **under(["vision_model."], TOWER_PREFIXES),
    "query_tokens": "queries",
    "qformer.layernorm.": "query_norm.",
    "language_projection.": "projector.",
}
QFORMER_ATTENTION = {
    "attention.query.": "q_proj.",
    "attention.key.": "k_proj.",
    "attention.value.": "v_proj.",
    "output.dense.": "o_proj.",
}
QFORMER_LAYER = {
    **{f"crossattention.{theirs}": f"cross_attn.{ours}" for theirs, ours in QFORMER_ATTENTION.items()},
    **{f"attention.{theirs}": f"self_attn.{ours}" for theirs, ours in QFORMER_ATTENTION.items()},
    "crossattention.output.LayerNorm.": "cross_norm.",
    "attention.output.LayerNorm.": "layer_norm1.",
    "intermediate_query.dense.": "mlp.fc1.",
    "output_query.dense.": "mlp.fc2.",
    "output_query.LayerNorm.": "layer_norm2.",
}
SUBSTRINGS = {
    ".qkv.": (".q_proj.", ".k_proj.", ".v_proj."),
    ".self_attn.projection.": (".self_attn.o_proj.",),
}


class Blip2Adapter(HFAdapter):
    template = plain_template(user="Question: {} ", assistant="Answer: {} ", generation_prompt="Answer:")
    takes_text_alone = False

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        pixels = processor.image_processor(arguments["images"], return_tensors="np", **arguments["images_kwargs"])
        num_queries = self.fields.get("num_query_tokens", 32)
        return {"input_ids": np.full(num_queries, _image_token_id(processor)), **pixels}

    def frame(self, processor: Any, token_ids: list[int], num_images: int) -> list[int]:
        """The image goes in front, wherever the user has typed its placeholder."""
        image_token_id = _image_token_id(processor)
        if not num_images or token_ids.count(image_token_id) > num_images:
            return token_ids
        text_ids = [token_id for token_id in token_ids if token_id != image_token_id]
        return [image_token_id, *text_ids]


def _image_token_id(processor: Any) -> int:
    return processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))


class QFormerLayer(TransformerLayer):
    """`image_width` is None for a layer with no cross-attention."""

    def __init__(self, config: LayerConfig, image_width: int | None) -> None:
        super().__init__(config)
        if image_width:
            self.cross_attn = Attention(config.width, config.heads, config.biased, inputs=(config.width, image_width))
            self.cross_norm = config.make_norm()

    def read_image(self, queries: Tensor, image_features: Tensor) -> Tensor:
        hidden = self.attention(queries, None, eager_attention())
        if hasattr(self, "cross_attn"):
            hidden = self.cross_norm(hidden + self.cross_attn(hidden, None, eager_attention(), source=image_features))
        return self.feed_forward(hidden)


class Blip2(MultiModalModel):
    architectures = ("Blip2ForConditionalGeneration",)
    hf_adapter = Blip2Adapter

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        vision = config.vision_config
        qformer = config.qformer_config
        if text.model_type != "opt":
            raise CheckpointError(f"BLIP-2 with {text.model_type} is not supported; Salesforce/blip2-opt-2.7b is")
        if config.image_token_id is None:
            raise CheckpointError("config.json has no image_token_index; use the checkpoint's current revision")
        self.names = _names(qformer.num_hidden_layers)
        self.decoder = Decoder(text, text.tie_word_embeddings)
        self.tower = TileTower(
            LayerConfig.from_config(vision, biased="qkvo" if vision.qkv_bias else "o"),
            Tile(channels=3, size=vision.image_size, patch_size=vision.patch_size),
            vision.num_hidden_layers,
            class_token=True,
        )

        layer_config = LayerConfig.from_config(qformer, norm_on="sum")
        self.queries = parameter(config.num_query_tokens, layer_config.width)
        self.query_norm = layer_config.make_norm()
        self.qformer = nn.ModuleList()
        for index in range(qformer.num_hidden_layers):
            has_cross_attention = index % qformer.cross_attention_frequency == 0
            self.qformer.append(QFormerLayer(layer_config, self.tower.width if has_cross_attention else None))
        self.projector = Linear(layer_config.width, self.decoder.width)
        self.encoders = {"image": self.tower.tiles(config.image_token_id, config.num_query_tokens, max_items=1)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        image_features = self.tower(kwargs["pixel_values"])
        queries = self.query_norm(self.queries).expand(len(image_features), -1, -1)
        for layer in self.qformer:
            assert isinstance(layer, QFormerLayer)
            queries = layer.read_image(queries, image_features)
        return self.projector(queries.flatten(0, 1))


def _names(num_qformer_layers: int) -> Names:
    prefixes = dict(PREFIXES)
    for index in range(num_qformer_layers):
        for theirs, ours in QFORMER_LAYER.items():
            prefixes[f"qformer.encoder.layer.{index}.{theirs}"] = f"qformer.{index}.{ours}"
    return Names(prefixes, SUBSTRINGS)
