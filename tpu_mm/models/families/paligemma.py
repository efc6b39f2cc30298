"""PaliGemma and PaliGemma 2: SigLIP, one linear layer, and a Gemma that reads its whole prompt in both directions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tpu_mm.errors import CheckpointError, RequestError
from tpu_mm.layers.kv_cache import AttentionSpec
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
        token_ids = processed["input_ids"]
        processed["input_ids"] = token_ids[token_ids == processor.image_token_id]
        return processed

    def frame(self, processor: Any, token_ids: list[int], num_images: int) -> list[int]:
        """The prompt is the images, BOS, the text and a newline."""
        tokenizer = processor.tokenizer
        image_token_id = processor.image_token_id
        bos = [tokenizer.bos_token_id]
        if token_ids[:1] == bos:
            token_ids = token_ids[1:]
        if image_token_id not in token_ids:
            token_ids = [image_token_id] * num_images + token_ids

        image_ends = [index + 1 for index, token_id in enumerate(token_ids) if token_id == image_token_id]
        text_start = max(image_ends, default=0)
        image_ids = token_ids[:text_start]
        text_ids = token_ids[text_start:]
        newlines = _trailing_newlines(tokenizer, text_ids)
        if image_ids and newlines and text_ids[:1] == bos:  # the caller has laid the prompt out already
            return token_ids
        if newlines:  # ours merges with them into one token
            text_ids = text_ids[:-1]
        return image_ids + bos + text_ids + tokenizer.encode(newlines + "\n", add_special_tokens=False)


def _trailing_newlines(tokenizer: Any, token_ids: list[int]) -> str:
    """The last token's text if it is only newlines, or else an empty string."""
    if not token_ids or not 0 <= token_ids[-1] < len(tokenizer):
        return ""
    text = tokenizer.decode(token_ids[-1:])
    return text if set(text) == {"\n"} else ""


class PaliGemma(MultiModalModel):
    architectures = ("PaliGemmaForConditionalGeneration",)
    hf_adapter = PaliGemmaAdapter
    names = llava_names({"linear.": "projector."})

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        windows = [spec.window for spec in self.decoder.cache_specs if isinstance(spec, AttentionSpec) and spec.window]
        self.max_span_tokens = min([self.decoder.max_length, *windows])
        self.tower = clip_or_siglip(config.vision_config)
        if self.tower.rows >= self.max_span_tokens:
            raise CheckpointError(
                f"an image has {self.tower.rows} tokens, and a prompt must fit the window of {self.max_span_tokens}; "
                "use the checkpoint for 448 or 224 pixels"
            )
        self.projector = Linear(self.tower.width, self.decoder.width)
        self.encoders = {"image": self.tower.tiles(config.image_token_id, self.tower.rows)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.tower(kwargs["pixel_values"]).flatten(0, 1))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.soft_capped(super().compute_logits(hidden_states))

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """PaliGemma counts from 1."""
        return super().positions(length, placeholders) + 1

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        # transformers ignores the sliding window within the prompt, and our kernels do not.
        if len(token_ids) > self.max_span_tokens:
            raise RequestError(
                f"the prompt has {len(token_ids)} tokens, more than the window of {self.max_span_tokens}"
            )
        return np.ones_like(token_ids)
