"""Molmo 2: crops are pooled by attention, and added to their tokens' embeddings.

All the image tokens in a prompt see each other in both directions.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.layers.attention import Attention, eager_attention
from tpu_mm.layers.linear import Heads
from tpu_mm.layers.transformer import GatedMLP, LayerConfig
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import SHARES, TAPS, PooledCrops, Tiles
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names, llava_prefixes, under
from tpu_mm.models.towers.tiled import Tile, TileTower, gather_taps
from tpu_mm.request import Placeholder

TOWER_EMBEDDINGS = {
    "patch_embedding.": "tower.patch_embedding.",
    "positional_embedding": "tower.position_embedding.weight",
}
ADAPTER_PREFIXES = {"image_pooling_2d.": "pooling.", "image_projector.": "projector."}
PREFIXES = {
    # As on the hub.
    "model.transformer.": "decoder.",
    **under(["model.vision_backbone.image_vit."], TOWER_EMBEDDINGS),
    "model.vision_backbone.image_vit.transformer.resblocks.": "tower.encoder.layers.",
    **under(["model.vision_backbone."], ADAPTER_PREFIXES),
    "lm_head.": "decoder.lm_head.",
    # As in transformers.
    **under(["model.vision_tower."], TOWER_EMBEDDINGS),
    "model.vision_tower.layers.": "tower.encoder.layers.",
    **llava_prefixes(ADAPTER_PREFIXES),
}
SUBSTRINGS = {
    ".attention_norm.": (".layer_norm1.",),
    ".ffn_norm.": (".layer_norm2.",),
    ".attention.": (".self_attn.",),
    ".wq.": (".q_proj.",),
    ".wk.": (".k_proj.",),
    ".wv.": (".v_proj.",),
    ".wo.": (".o_proj.",),
    ".feed_forward.w1.": (".mlp.fc1.",),
    ".feed_forward.w2.": (".mlp.fc2.",),
    "projector.w1.": ("projector.gate_proj.",),
    "projector.w2.": ("projector.down_proj.",),
    "projector.w3.": ("projector.up_proj.",),
}


class Molmo2Adapter(HFAdapter):
    """The processor starts every prompt with BOS, or with EOS if the tokenizer has no BOS."""

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, text, **arguments)
        processed["input_ids"] = processed["input_ids"][1:]
        return processed

    def frame(self, processor: Any, token_ids: list[int], num_images: int) -> list[int]:
        tokenizer = processor.tokenizer
        start = tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.eos_token)
        return token_ids if token_ids[:1] == [start] else [start, *token_ids]


class Molmo2(MultiModalModel):
    architectures = ("Molmo2ForConditionalGeneration",)
    hf_adapter = Molmo2Adapter
    names = Names(PREFIXES, SUBSTRINGS, continued={".wte.embedding": ".wte.new_embedding"})

    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        adapter = config.adapter_config
        self.decoder = Decoder(config.text_config, tied=False)
        self.max_span_tokens = self.decoder.max_length
        self.tower = TileTower(
            LayerConfig.from_config(vision, biased="qkvo" if vision.attention_bias else ""),
            Tile(vision.num_channels, vision.image_size[0], vision.patch_size),
            vision.num_hidden_layers,
            # The config's 0 is the first layer's output, and the tower's is that layer's input.
            states=[layer + 1 if layer >= 0 else layer for layer in adapter.vision_feature_layer],
            flat_patches=True,
        )
        self.pooling = Attention(
            adapter.hidden_size,
            Heads(query=adapter.num_attention_heads, kv=adapter.num_key_value_heads, dim=adapter.head_dim),
            "qkvo" if adapter.attention_bias else "",
            inputs=(self.tower.width, self.tower.width),
        )
        self.projector = GatedMLP(
            adapter.hidden_size, adapter.intermediate_size, self.decoder.width, act=adapter.hidden_act
        )
        self.encoders = {
            "image": self._crops(config.image_token_id, "image", pooling_size=2),
            "video": self._crops(config.image_token_id, "video", pooling_size=3),
        }

    def _crops(self, token_id: int, modality: str, pooling_size: int) -> Tiles:
        embeds_per_crop = math.ceil(self.tower.tile.side / pooling_size) ** 2
        return self.tower.tiles(
            token_id, embeds_per_crop, layout_type=PooledCrops, pooling_size=pooling_size, modality=modality
        )

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        """The mean of each square of patches is the query that attends over that square."""
        patches = gather_taps(self.tower(kwargs["pixel_values"]), kwargs[TAPS])  # [embeds, taps, width]
        shares = kwargs[SHARES].flatten(0, 1)
        query = (patches.float() * shares[:, :, None]).sum(1, keepdim=True).to(patches.dtype)
        pooled = self.pooling(query, None, eager_attention(shares), source=patches)
        return self.projector(pooled[:, 0])

    def merge_embeddings(self, text_embeds: Tensor, mm_embeds: Tensor, is_multimodal: Tensor) -> Tensor:
        return torch.where(is_multimodal[:, None], text_embeds + mm_embeds, text_embeds)

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """One span has all the items' tokens that lie past the head's vocabulary. A video's timestamps stay causal."""
        spans = np.zeros_like(token_ids)
        for placeholder in placeholders:
            spans[placeholder.start : placeholder.end] = placeholder.item.token_ids >= self.decoder.vocab_size
        return spans
