"""Each decoder as a model of its own, which generates text, embeds it or classifies it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, Model
from tpu_mm.models.names import DECODER, Names
from tpu_mm.models.pooler import Pooler

ARCHITECTURE_STEMS = ("Llama", "Mistral", "Ministral3", "Qwen2", "Qwen3", "Gemma", "Gemma2", "OPT", "Persimmon")
# Their chat templates take parts. Mistral-7B-Instruct's is older and takes only a string, which the chat renderer
# then falls back on.
MODEL_TYPES_WITH_PARTS = ("gemma3_text", "gemma4_text", "mistral", "ministral3")


class TextAdapter(HFAdapter):
    def __init__(self, folder: Path, fields: Mapping[str, Any]) -> None:
        super().__init__(folder, fields)
        self.template_takes_parts = fields.get("model_type") in MODEL_TYPES_WITH_PARTS


class TextOnly(Model):
    hf_adapter = TextAdapter

    def __init__(self, config: Any, tied: bool, head_prefixes: dict[str, str]) -> None:
        super().__init__()
        bidirectional = getattr(config, "use_bidirectional_attention", False)
        if bidirectional not in (None, False, "vision") or not getattr(config, "is_causal", True):
            raise CheckpointError("a text model that attends in both directions is not supported")
        self.decoder = Decoder(config, tied)
        self.drop_cross_attention()
        self.names = Names(dict.fromkeys(self.decoder.config.prefixes, DECODER) | head_prefixes)


class LanguageModel(TextOnly):
    architectures = (
        *(f"{stem}ForCausalLM" for stem in ARCHITECTURE_STEMS),
        "Gemma3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5MoeForCausalLM",
        "Gemma4ForCausalLM",
        "MllamaForCausalLM",
        "GPT2LMHeadModel",
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config, tied=config.tie_word_embeddings, head_prefixes={"lm_head.": "decoder.lm_head."})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.soft_capped(super().compute_logits(hidden_states))


class Embedder(TextOnly):
    """A decoder that is published with no head."""

    architectures = (*(f"{stem}Model" for stem in ARCHITECTURE_STEMS), "Gemma3TextModel", "GPT2Model")
    skipped = (*Model.skipped, r"decoder\.lm_head\..*")

    def __init__(self, config: Any) -> None:
        super().__init__(config, tied=True, head_prefixes={"lm_head.": "decoder.lm_head."})
        self.convert_to_embedder(Pooler())


class Classifier(TextOnly):
    architectures = (
        *(f"{stem}ForSequenceClassification" for stem in ARCHITECTURE_STEMS),
        "Gemma3TextForSequenceClassification",
        "GPT2ForSequenceClassification",
    )
    skipped = (*Model.skipped, r"decoder\.lm_head\..*")

    def __init__(self, config: Any) -> None:
        # A tied decoder builds no head of its own, and a classifier needs none.
        super().__init__(config, tied=True, head_prefixes={"score.": "score.", "lm_head.": "decoder.lm_head."})
        self.num_labels = config.num_labels
        self.score = Linear(self.decoder.width, self.num_labels, bias=False)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.score.matmul(hidden_states, self.num_labels, float32=True)
