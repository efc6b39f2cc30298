"""Molmo 2: crops pooled by attention, and added to their tokens' embeddings. All that a prompt has of images sees
itself in both directions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.attention import Attention, plainly
from tpu_mm.layers.linear import GatedMLP, Heads
from tpu_mm.layers.transformer import LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import SHARES, TAPS, PooledCrops
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.tiled import Tile, TileTower, tapped
from tpu_mm.request import Placeholder

TOWER = {"patch_embedding.": "tower.patch_embedding.", "positional_embedding": "tower.position_embedding.weight"}
ADAPTER = {"image_pooling_2d.": "pooling.", "image_projector.": "projector."}
PREFIXES = {
    "model.transformer.": "decoder.",
    **under(("model.vision_backbone.image_vit.",), TOWER | {"transformer.resblocks.": "tower.encoder.layers."}),
    **under(("model.vision_backbone.",), ADAPTER),
    "lm_head.": "decoder.lm_head.",
    **under(("model.vision_tower.",), TOWER | {"layers.": "tower.encoder.layers."}),
}
SPELLINGS = {
    ".attention_norm.": (".layer_norm1.",),
    ".ffn_norm.": (".layer_norm2.",),
    ".attention.": (".self_attn.",),
    **{f".w{product}.": (f".{product}_proj.",) for product in "qkvo"},
    **{f".feed_forward.w{number}.": (f".mlp.fc{number}.",) for number in (1, 2)},
    **{f"projector.w{number}.": (f"projector.{name}_proj.",) for number, name in enumerate(("gate", "down", "up"), 1)},
}


class Molmo2Adapter(HFAdapter):
    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, text, **arguments)
        return processed | {"input_ids": processed["input_ids"][1:]}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        first = processor.tokenizer.convert_tokens_to_ids(
            processor.tokenizer.bos_token or processor.tokenizer.eos_token
        )
        return token_ids if token_ids[:1] == [first] else [first, *token_ids]


class Molmo2(MultiModalModel):
    architectures = ("Molmo2ForConditionalGeneration",)
    hf_adapter = Molmo2Adapter
    names = Names(PREFIXES | llava_prefixes(ADAPTER), SPELLINGS, continued={".wte.embedding": ".wte.new_embedding"})

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, adapter = config.vision_config, config.adapter_config
        self.decoder = Decoder(config.text_config, tied=False)
        self.longest_span = self.decoder.max_length
        shape = LayerConfig.from_config(vision, biased="qkvo" if vision.attention_bias else "")
        states = [layer + (layer >= 0) for layer in adapter.vision_feature_layer]
        tile = Tile(vision.num_channels, vision.image_size[0], vision.patch_size)
        self.tower = tower = TileTower(shape, tile, vision.num_hidden_layers, states, flat_patches=True)
        heads = Heads(adapter.num_attention_heads, adapter.num_key_value_heads, adapter.head_dim)
        biased = "qkvo" if adapter.attention_bias else ""
        self.pooling = Attention(adapter.hidden_size, heads, biased, inputs=(tower.width, tower.width))
        self.projector = GatedMLP(
            adapter.hidden_size, adapter.intermediate_size, self.decoder.width, adapter.hidden_act
        )
        self.encoders = {
            modality: tower.tiles(config.image_token_id, (-(-tile.side // n)) ** 2, PooledCrops, square=n, of=modality)
            for modality, n in (("image", 2), ("video", 3))
        }

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        patches, shares = tapped(self.tower(kwargs["pixel_values"]), kwargs[TAPS]), kwargs[SHARES].flatten(0, 1)
        mean = (patches.float() * shares[:, :, None]).sum(1, keepdim=True).to(patches.dtype)
        return self.projector(self.pooling(mean, None, plainly(shares), patches)[:, 0])

    def merge_rows(self, text: Tensor, rows: Tensor, is_multimodal: Tensor) -> Tensor:
        return torch.where(is_multimodal[:, None], text + rows, text)

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """An item's own tokens lie past the head's vocabulary. A video's timestamps do not, and stay causal."""
        spans = np.zeros_like(token_ids)
        for each in placeholders:
            spans[each.start : each.end] = each.item.token_ids >= self.decoder.vocab_size
        return spans
