"""Qwen3.5, dense or with experts: Qwen3-VL's tower without DeepStack, and a decoder that is mostly recurrent."""

from typing import Any

from torch import Tensor

from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.qwen3_5 import mrope_axes_of
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.native import visual_prefixes
from tpu_mm.models.towers.qwen3 import VISUAL_PREFIXES, VISUAL_SUBSTRINGS, qwen3_encoders, qwen3_merger, qwen3_tower


class Qwen35(MultiModalModel):
    architectures = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
    names = Names(visual_prefixes(VISUAL_PREFIXES, nested_on_hub=True), VISUAL_SUBSTRINGS)

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        self.decoder = Decoder(text, config.tie_word_embeddings, mrope_axes_of(text))
        self.encoders = qwen3_encoders(config)
        self.tower = qwen3_tower(config)
        self.merger = qwen3_merger(config)

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.merger(self.tower(kwargs)[-1])
