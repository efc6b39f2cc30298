"""transformers in float32 on the CPU: the reference for answers, and the peer for speed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

Question = tuple[str, Sequence[Image.Image]]


class Reference:
    """Imports nothing of the engine, so that its start-up can be timed by itself."""

    def __init__(self, folder: Path | str, processor_options: Mapping[str, Any], template: str | None = None) -> None:
        transformers.logging.disable_progress_bar()
        self.multimodal = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        loader = transformers.AutoModelForImageTextToText if self.multimodal else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=torch.float32)
        self.processor = (
            transformers.AutoProcessor if self.multimodal else transformers.AutoTokenizer
        ).from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self._options, self._template = dict(processor_options), template

    def inputs(self, questions: Sequence[Question]) -> Any:
        """A left-padded batch of one-message chats. A model with no template gets the bare text."""
        padding = {"padding": True, "padding_side": "left"}
        if not self._template:
            return self.tokenizer([text for text, _ in questions], return_tensors="pt", **padding)
        chats = [[{"role": "user", "content": self._content(*question)}] for question in questions]
        extra = (
            {"processor_kwargs": self._options | padding}
            if self.multimodal
            else {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}}
        )
        return self.processor.apply_chat_template(
            chats,
            chat_template=self._template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **extra,
        )

    @torch.inference_mode()
    def logprobs(self, inputs: Any, answer: Sequence[int]) -> torch.Tensor:
        """[answer, vocab]: the model's logprobs before each token of a given answer to one prompt."""
        rows = []

        def follow(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            rows.append(logits[0].log_softmax(-1))
            return torch.full_like(logits, -torch.inf).index_fill(1, torch.tensor([answer[len(rows) - 1]]), 0)

        self.generate(inputs, len(answer), logits_processor=[follow])
        return torch.stack(rows)

    def generate(self, inputs: Any, tokens: int, **hooks: Any) -> torch.Tensor:
        """Greedy, for exactly so many tokens, whatever the checkpoint's generation config asks."""
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=self.tokenizer.pad_token_id)
        output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None, **hooks)
        return output[:, -tokens:]

    def _content(self, text: str, images: Sequence[Image.Image]) -> Any:
        parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        return parts if self.multimodal else text
