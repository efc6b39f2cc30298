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

# These go around the text that follows an image.
START_OF_TEXT = "<s>"
START_OF_ANSWER = "<0x04>"


class FuyuAdapter(HFAdapter):
    template = plain_template(user="{}\n", assistant="{}\n")

    def config(self, companions: Mapping[str, Path]) -> Any:
        """The hub's has the decoder's fields at the top, where transformers looks only if there is no text_config."""
        fields = dict(self.fields)
        text_fields = fields.get("text_config") or {}
        if text_fields.keys() <= {"model_type"}:
            fields["text_config"] = None
        return transformers.FuyuConfig.from_dict(fields)

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, "", return_legacy_image_output=False, **arguments)
        token_ids = processed["input_ids"]
        processed["input_ids"] = token_ids[np.isin(token_ids, processor.image_token_ids)]
        return processed

    def frame(self, processor: Any, token_ids: list[int], num_images: int) -> list[int]:
        if not num_images:
            return token_ids
        if processor.image_token_id in token_ids:
            raise RequestError(f"the text beside an image may not have {processor.image_token}: Fuyu adds it itself")
        start_of_text, start_of_answer = processor.tokenizer.convert_tokens_to_ids([START_OF_TEXT, START_OF_ANSWER])
        text_only_start = processor.tokenizer.encode("")  # how a prompt with no image starts
        if token_ids[: len(text_only_start)] == text_only_start:
            token_ids = token_ids[len(text_only_start) :]
        return [processor.image_token_id, start_of_text, *token_ids, start_of_answer]


class Fuyu(MultiModalModel):
    architectures = ("FuyuForCausalLM",)
    hf_adapter = FuyuAdapter
    names = Names(llava_prefixes({}) | under(["", "model."], {"vision_embed_tokens.": "projector."}))

    def __init__(self, config: Any) -> None:
        super().__init__()
        patch_width = config.num_channels * config.patch_size**2
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.projector = Linear(patch_width, self.decoder.width)
        self.encoders = {"image": LonePatches(token_id=config.image_token_id, patch_width=patch_width, max_items=1)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(kwargs["pixel_values"].to(self.projector.weight.dtype))
