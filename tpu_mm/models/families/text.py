"""Each decoder as a model of its own: to write text, or to classify it."""

from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import Model
from tpu_mm.models.names import DECODER, Names

STEMS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "OPT", "Persimmon")


class TextOnly(Model):
    def __init__(self, config: Any, tied: bool, head: dict[str, str]) -> None:
        super().__init__()
        if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
            raise CheckpointError("a text model that attends in both directions is not supported")
        self.decoder = Decoder(config, tied)
        self.names = Names(dict.fromkeys(self.decoder.config.roots, DECODER) | head)


class LanguageModel(TextOnly):
    architectures = (*(f"{stem}ForCausalLM" for stem in (*STEMS, "Gemma3")), "GPT2LMHeadModel")

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.tie_word_embeddings, {"lm_head.": "decoder.lm_head."})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.capped(super().compute_logits(hidden_states))


class Classifier(TextOnly):
    architectures = tuple(f"{stem}ForSequenceClassification" for stem in (*STEMS, "Gemma3Text", "GPT2"))
    skipped = (*Model.skipped, r"decoder\.lm_head\..*")

    def __init__(self, config: Any) -> None:
        super().__init__(config, True, {"score.": "score.", "lm_head.": "decoder.lm_head."})
        self.num_labels = config.num_labels
        self.score = Linear(self.decoder.width, self.num_labels, bias=False)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.score.matmul(hidden_states, self.num_labels, float32=True)
