"""PaliGemma and PaliGemma 2: SigLIP, one product, and a Gemma that reads its whole prompt in both directions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.errors import CheckpointError, RequestError
from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel, plain_template
from tpu_mm.models.towers.tiled import clip_or_siglip, llava_names
from tpu_mm.request import Placeholder


class PaliGemmaAdapter(HFAdapter):
    template = plain_template()
    takes_text_alone = False

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        processed = super().process(processor, text, **arguments)
        return processed | {"input_ids": processed["input_ids"][processed["input_ids"] == processor.image_token_id]}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        """The images, BOS, the text and a newline."""
        tokenizer, image = processor.tokenizer, processor.image_token_id
        ids = token_ids[token_ids[:1] == [tokenizer.bos_token_id] :]
        ids = ids if image in ids else [image] * images + ids
        start = len(ids) - ids[::-1].index(image) if image in ids else 0
        last = tokenizer.decode(ids[-1:]) if ids and 0 <= ids[-1] < len(tokenizer) else ""
        run = last if set(last) == {"\n"} else ""  # newlines merge into one token
        if start and run and ids[start] == tokenizer.bos_token_id:  # the caller has laid it out
            return ids
        end = tokenizer.encode(run + "\n", add_special_tokens=False)
        return [*ids[:start], tokenizer.bos_token_id, *ids[start : len(ids) - bool(run)], *end]


class PaliGemma(MultiModalModel):
    architectures = ("PaliGemmaForConditionalGeneration",)
    hf_adapter = PaliGemmaAdapter
    names = llava_names({"linear.": "projector."})

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.longest_span = min(filter(None, [self.decoder.max_length, *self.decoder.config.windows]))
        self.tower = clip_or_siglip(config.vision_config)
        if self.tower.rows >= self.longest_span:
            raise CheckpointError(
                f"an image has {self.tower.rows} tokens, and a prompt must fit the window of {self.longest_span}; "
                "use the checkpoint for 448 or 224 pixels"
            )
        self.projector = Linear(self.tower.width, self.decoder.width)
        self.encoders = {"image": self.tower.tiles(config.image_token_id, self.tower.rows)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.tower(kwargs["pixel_values"]).flatten(0, 1))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.capped(super().compute_logits(hidden_states))

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        return super().positions(length, placeholders) + 1

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        if len(token_ids) > self.longest_span:  # transformers lifts the window there, and our kernels do not
            raise RequestError(f"the prompt has {len(token_ids)} tokens, more than the window of {self.longest_span}")
        return np.ones_like(token_ids)
