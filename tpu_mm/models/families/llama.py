"""Llama and its twins, such as SmolLM2: text only."""

from typing import Any

from tpu_mm.models.contract import Model
from tpu_mm.models.decoders.llama import Decoder
from tpu_mm.models.names import Names


class Llama(Model):
    architectures = ("LlamaForCausalLM",)
    names = Names({"model.": "decoder.", "lm_head.": "decoder.lm_head."})

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config, config.tie_word_embeddings)
