"""Fuyu: no tower. Patches project straight into Persimmon, with a newline token after each row of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from tpu_mm.errors import RequestError
from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.patches import LonePatches
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.names import Names, llava_prefixes, under

START, ANSWER = "<s>", "<0x04>"  # around the text that follows an image


class FuyuAdapter(HFAdapter):
    template = plain_template(user="{}\n", assistant="{}\n")

    def config(self, companions: Mapping[str, Path]) -> Any:
        """The hub's has the decoder's fields at the top, where transformers looks only if there is no text_config."""
        bare = (self.fields.get("text_config") or {}).keys() <= {"model_type"}
        return transformers.FuyuConfig.from_dict({**self.fields, "text_config": None} if bare else dict(self.fields))

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, "", return_legacy_image_output=False, **arguments)
        ids = processed["input_ids"]
        return processed | {"input_ids": ids[np.isin(ids, processor.image_token_ids)]}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        if not images:
            return token_ids
        if processor.image_token_id in token_ids:
            raise RequestError(f"the text beside an image may not have {processor.image_token}: Fuyu adds it itself")
        start, answer = processor.tokenizer.convert_tokens_to_ids([START, ANSWER])
        usual = processor.tokenizer.encode("")  # the start of a text with no image
        text = token_ids[len(usual) :] if token_ids[: len(usual)] == usual else token_ids
        return [processor.image_token_id, start, *text, answer]


class Fuyu(MultiModalModel):
    architectures = ("FuyuForCausalLM",)
    hf_adapter = FuyuAdapter
    names = Names(llava_prefixes({}) | under(("", "model."), {"vision_embed_tokens.": "projector."}))

    def __init__(self, config: Any) -> None:
        super().__init__()
        size = config.num_channels * config.patch_size**2
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.projector = Linear(size, self.decoder.width)
        self.encoders = {"image": LonePatches(config.image_token_id, size, most_items=1)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(kwargs["pixel_values"].to(self.projector.weight.dtype))
