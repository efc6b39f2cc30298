"""Chameleon: an image becomes a VQGAN's codes, which are tokens of the decoder's own table. It never writes one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import Tiles
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names
from tpu_mm.models.towers import vqgan

CODE, DIGITS = "IMGIMG", str.maketrans("ABCDEFGHIJ", "0123456789")  # the token of code 12 is IMGIMGBCZ


class ChameleonAdapter(HFAdapter):
    template = plain_template(image="<image>")

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        return super().process(processor, text, return_for_text_completion=True, **arguments)

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        """A separator ends the user's turn."""
        return [*token_ids, processor.tokenizer.sep_token_id]


class Chameleon(MultiModalModel):
    architectures = ("ChameleonForConditionalGeneration",)
    hf_adapter = ChameleonAdapter
    names = Names(
        {
            "model.": "decoder.",
            "lm_head.": "decoder.lm_head.",
            "model.vqmodel.encoder.": "tower.",
            "model.vqmodel.quant_conv.": "tower.quant_conv.",
            "model.vqmodel.quantize.embedding.": "tower.codebook.",
            "model.vqmodel.post_quant_conv.": "tower.post_quant_conv.",
        },
        vqgan.SPELLINGS,
    )
    skipped = (*MultiModalModel.skipped, r"tower\.post_quant_conv\..*")

    def __init__(self, config: Any) -> None:
        super().__init__()
        vq = config.vq_config
        self.decoder, self.tower = Decoder(config, config.tie_word_embeddings), vqgan.Vqgan(vq)
        self.code_tokens = torch.zeros(vq.num_embeddings, dtype=torch.int32)
        self.unwritten = torch.zeros(self.decoder.vocab_size, dtype=torch.bool)
        codes = {name: token for name, token in config.vocabulary_map.items() if name.startswith(CODE)}
        numbers = [int(name[len(CODE) : -1].translate(DIGITS)) for name in codes]
        self.code_tokens[numbers] = torch.tensor(list(codes.values()), dtype=torch.int32)
        self.unwritten[list(codes.values())] = True
        tile, rows = (vq.in_channels, vq.resolution, vq.resolution), self.tower.side**2
        self.encoders = {"image": Tiles(config.image_token_id, tile, rows, rows)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        codes = self.tower(kwargs["pixel_values"])
        return self.decoder.embed(self.code_tokens.to(codes.device).index_select(0, codes))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().compute_logits(hidden_states)
        return logits.masked_fill(self.unwritten.to(logits.device), torch.finfo(torch.float32).min)
