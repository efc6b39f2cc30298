"""Chameleon: an image becomes a VQGAN's codes, which are tokens in the decoder's own vocabulary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.tiles import Tiles
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names
from tpu_mm.models.towers import vqgan

# A code's token has its digits as letters. The token of code 12 is IMGIMGBCZ.
CODE_PREFIX = "IMGIMG"
LETTERS_TO_DIGITS = str.maketrans("ABCDEFGHIJ", "0123456789")


class ChameleonAdapter(HFAdapter):
    template = plain_template(image="<image>")

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        return super().process(processor, text, return_for_text_completion=True, **arguments)

    def frame(self, processor: Any, token_ids: list[int], num_images: int) -> list[int]:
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
        vqgan.SUBSTRINGS,
    )
    skipped = (*MultiModalModel.skipped, r"tower\.post_quant_conv\..*")

    def __init__(self, config: Any) -> None:
        super().__init__()
        vq = config.vq_config
        self.decoder = Decoder(config, config.tie_word_embeddings)
        self.tower = vqgan.Vqgan(vq)

        token_of_code = _token_of_code(config.vocabulary_map)
        token_ids = list(token_of_code.values())
        self.code_token_ids = torch.zeros(vq.num_embeddings, dtype=torch.int32)
        self.code_token_ids[list(token_of_code)] = torch.tensor(token_ids, dtype=torch.int32)
        self.is_code_token = torch.zeros(self.decoder.vocab_size, dtype=torch.bool)
        self.is_code_token[token_ids] = True

        codes_per_image = self.tower.side**2
        image = Tiles(
            token_id=config.image_token_id,
            tile_shape=(vq.in_channels, vq.resolution, vq.resolution),
            patches_per_tile=codes_per_image,
            embeds_per_tile=codes_per_image,
        )
        self.encoders = {"image": image}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        codes = self.tower(kwargs["pixel_values"])
        token_ids = self.code_token_ids.to(codes.device).index_select(0, codes)
        return self.decoder.embed(token_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """As in transformers, the model never generates an image's tokens."""
        logits = super().compute_logits(hidden_states)
        return logits.masked_fill(self.is_code_token.to(logits.device), torch.finfo(torch.float32).min)


def _token_of_code(vocabulary: Mapping[str, int]) -> dict[int, int]:
    token_of_code = {}
    for token, token_id in vocabulary.items():
        if token.startswith(CODE_PREFIX):
            letters = token[len(CODE_PREFIX) : -1]
            token_of_code[int(letters.translate(LETTERS_TO_DIGITS))] = token_id
    return token_of_code
