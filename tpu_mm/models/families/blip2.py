"""BLIP-2: a Q-Former's learned queries read a vision transformer, and stand before OPT's prompt."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import Attention, plainly
from tpu_mm.layers.linear import Linear, parameter
from tpu_mm.layers.transformer import Layer, LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names, under
from tpu_mm.models.towers.tiled import CLIP_PARTS, Tile, TileTower

PREFIXES = {
    "language_model.model.decoder.": "decoder.",
    "language_model.lm_head.": "decoder.lm_head.",
    **under(("vision_model.",), CLIP_PARTS | {"embeddings.position_embedding": "tower.position_embedding.weight"}),
    "query_tokens": "queries",
    "qformer.layernorm.": "query_norm.",
    "language_projection.": "projector.",
}
ATTENTION = {"attention.query.": "q", "attention.key.": "k", "attention.value.": "v", "output.dense.": "o"}
QFORMER = {
    **{f"crossattention.{theirs}": f"cross_attn.{ours}_proj." for theirs, ours in ATTENTION.items()},
    **{f"attention.{theirs}": f"self_attn.{ours}_proj." for theirs, ours in ATTENTION.items()},
    "crossattention.output.LayerNorm.": "cross_norm.",
    "attention.output.LayerNorm.": "layer_norm1.",
    "intermediate_query.dense.": "mlp.fc1.",
    "output_query.dense.": "mlp.fc2.",
    "output_query.LayerNorm.": "layer_norm2.",
}
SPELLINGS = {".qkv.": (".q_proj.", ".k_proj.", ".v_proj."), ".self_attn.projection.": (".self_attn.o_proj.",)}


class Blip2Adapter(HFAdapter):
    template = plain_template(user="Question: {} ", assistant="Answer: {} ", answer="Answer:")
    takes_text_alone = False

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        pixels = processor.image_processor(arguments["images"], return_tensors="np", **arguments["images_kwargs"])
        return {"input_ids": np.full(self.fields.get("num_query_tokens", 32), self._image(processor)), **pixels}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        """The image goes in front, wherever a user has typed its placeholder."""
        image = self._image(processor)
        if not images or token_ids.count(image) > images:
            return token_ids
        return [image, *(token for token in token_ids if token != image)]

    def _image(self, processor: Any) -> int:
        return processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))


class QueryLayer(Layer):
    def __init__(self, shape: LayerConfig, image_width: int | None) -> None:
        super().__init__(shape)
        if image_width:
            self.cross_attn = Attention(shape.width, shape.heads, shape.biased, inputs=(shape.width, image_width))
            self.cross_norm = shape.norm()

    def read(self, queries: Tensor, image: Tensor) -> Tensor:
        x = self.attention(queries, None, plainly())
        if hasattr(self, "cross_attn"):
            x = self.cross_norm(x + self.cross_attn(x, None, plainly(), image))
        return self.feed_forward(x)


class Blip2(MultiModalModel):
    architectures = ("Blip2ForConditionalGeneration",)
    hf_adapter = Blip2Adapter

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, vision, former = config.text_config, config.vision_config, config.qformer_config
        if text.model_type != "opt":
            raise CheckpointError(f"BLIP-2 with {text.model_type} is not supported; Salesforce/blip2-opt-2.7b is")
        self.decoder = Decoder(text, text.tie_word_embeddings)
        shape = LayerConfig.from_config(vision, biased="qkvo" if vision.qkv_bias else "o")
        tile = Tile(3, vision.image_size, vision.patch_size)
        self.tower = TileTower(shape, tile, vision.num_hidden_layers, class_token=True)
        shape = LayerConfig.from_config(former, norm_on="sum")
        self.queries, self.query_norm = parameter(config.num_query_tokens, shape.width), shape.norm()
        self.qformer = nn.ModuleList(
            QueryLayer(shape, None if layer % former.cross_attention_frequency else self.tower.width)
            for layer in range(former.num_hidden_layers)
        )
        layers = {
            f"qformer.encoder.layer.{layer}.{theirs}": f"qformer.{layer}.{ours}"
            for layer in range(len(self.qformer))
            for theirs, ours in QFORMER.items()
        }
        self.names = Names(PREFIXES | layers, SPELLINGS)
        self.projector = Linear(shape.width, self.decoder.width)
        if config.image_token_id is None:
            raise CheckpointError("config.json has no image_token_index; use the checkpoint's current revision")
        self.encoders = {"image": self.tower.tiles(config.image_token_id, config.num_query_tokens, most_items=1)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        image = self.tower(kwargs["pixel_values"])
        x = self.query_norm(self.queries).expand(len(image), -1, -1)
        for layer in self.qformer:
            assert isinstance(layer, QueryLayer)
            x = layer.read(x, image)
        return self.projector(x.flatten(0, 1))
