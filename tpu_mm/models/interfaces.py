"""What the engine asks of a model, and how a family reads its checkpoint through transformers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from tpu_mm.layers.attention import KVCache
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import PRECOMPUTED, EncoderBuckets, EncoderLayout, PrecomputedEmbeddings
from tpu_mm.models.names import DECODER, Names
from tpu_mm.request import Placeholder

PREPROCESSORS = {"image": "AutoImageProcessor", "video": "AutoVideoProcessor", "audio": "AutoFeatureExtractor"}


class HFAdapter:
    in_transformers = True
    adds_special_tokens = True  # whether a text prompt gets the tokenizer's own, such as BOS
    template_takes_parts = True  # false if the chat template is a text model's
    cuts_audio = True  # whether the processor takes only one window of a clip
    takes_text_alone = True  # whether transformers runs a prompt with no media
    template: str | None = None  # for chats, if the checkpoint has none

    def __init__(self, folder: Path, fields: Mapping[str, Any]) -> None:
        self.folder, self.fields = folder, fields  # of config.json

    def companions(self) -> dict[str, str]:
        """Other checkpoints that hold parts of this one, by the prefix that their tensors would have here."""
        return {}

    def config(self, companions: Mapping[str, Path]) -> Any:
        return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def processor(self, config: Any) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def preprocessor(self, config: Any, modality: str) -> Any:
        """The processor's part for one modality, which needs no tokenizer."""
        return getattr(transformers, PREPROCESSORS[modality]).from_pretrained(self.folder, trust_remote_code=False)

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        """The arrays of one item, whose placeholder is `text`. `input_ids` has the item's own tokens, and no others."""
        output = processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments)
        processed = {field: np.asarray(value) for field, value in output.items()}
        return processed | {"input_ids": processed["input_ids"][0]}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        """With what the processor adds to a prompt as a whole. Each placeholder is still one token."""
        return token_ids


def plain_template(image: str = "", user: str = "{}", assistant: str = "{}", answer: str = "") -> str:
    """A chat template from each turn's form, the text that stands for an image, and what asks for the answer."""

    def turn(form: str) -> str:
        before, after = map(json.dumps, form.split("{}"))
        parts = "message['content'] if part['text']" + (" or part['type'] != 'text'" if image else "")
        # A line break keeps two texts apart, and two turns that have no words of their own.
        gap = "{{ '\\n' if not loop.first and loop.previtem['type'] == part['type'] == 'text' else '' }}"
        part = f"{{{{ part['text'] if part['type'] == 'text' else {json.dumps(image)} }}}}"
        end = after if form != "{}" else "'' if loop.last else '\\n'"
        return f"{{{{ {before} }}}}{{% for part in {parts} %}}{gap}{part}{{% endfor %}}{{{{ {end} }}}}"

    either = f"{{% if message['role'] == 'assistant' %}}{turn(assistant)}{{% else %}}{turn(user)}{{% endif %}}"
    ending = f"{{{{ {json.dumps(answer)} if add_generation_prompt else '' }}}}"
    return f"{{% for message in messages %}}{either}{{% endfor %}}{ending}"


class Model(nn.Module):
    """A family's constructor takes transformers' config."""

    architectures: ClassVar[tuple[str, ...]]
    tower_type: ClassVar[str | None] = None  # tells it from a family with the same architecture
    hf_adapter: ClassVar[type[HFAdapter]] = HFAdapter
    names: Names
    # Regexes, over our names for them, of published tensors that the model does not need. A part may list more.
    skipped: tuple[str, ...] = (r".*\.rotary_emb\.inv_freq", r"decoder\..*\.attn\.(masked_)?bias")

    decoder: Decoder
    encoders: Mapping[str, EncoderLayout] = {}
    longest_span = 0  # the most tokens that `spans` may put together; 0 for a model that is causal throughout
    num_labels = 0  # a classifier's; `compute_logits` then scores them

    def get_input_embeddings(self, input_ids: Tensor) -> Tensor:
        return self.decoder.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,  # [tokens]
        positions: Tensor,  # [axes, tokens]
        kv: KVCache,
        inputs_embeds: Tensor | None = None,
        *,
        multimodal_embeddings: Tensor | None = None,  # these two are for families that add features inside the layers
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        x = self.get_input_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        return self.decoder(x, positions, kv)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    @property
    def position_axes(self) -> int:
        return max((len(rotary.rates) for rotary in self.decoder.config.rotaries), default=1)

    @property
    def all_names(self) -> Names:
        """The family's, and its decoder's."""
        names, variant = self.names, self.decoder.config
        transposed, by_head = names.transposed + variant.transposed, names.by_head + variant.by_head
        return replace(names, transposed=transposed, by_head=by_head, decoder_spellings=variant.spellings)

    @property
    def row_width(self) -> int:
        """Of the embedding pool."""
        return self.decoder.width

    def positions(self, length: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """A prompt's [axes, tokens]. Text resumes after the largest position of an item that has its own."""
        positions = np.tile(np.arange(length, dtype=np.int32), (self.position_axes, 1))
        for each in placeholders:
            if (own := each.item.positions) is not None:
                positions[:, each.start : each.end] = positions[0, each.start] + own
                positions[:, each.end :] += own.max() + 1 - own.shape[1]
        return positions

    def spans(self, token_ids: np.ndarray, placeholders: Sequence[Placeholder]) -> np.ndarray:
        """A number for each token of a prompt. Tokens that share one above 0 see each other in both directions."""
        return np.zeros_like(token_ids)

    def graph_inputs(self, name: str) -> EncoderBuckets:
        """Of the encode graphs that are named for a modality, or for ready embeddings."""
        return PrecomputedEmbeddings(self.row_width) if name == PRECOMPUTED else self.encoders[name]

    def drop_towers(self) -> None:
        """For an engine that takes no media: only the decoder is read and held."""
        for name in {name.partition(".")[0] for name, _ in self.named_parameters() if not name.startswith(DECODER)}:
            delattr(self, name)
        self.skipped += (rf"(?!{DECODER}).*",)


class MultiModalModel(Model):
    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        """[rows, row_width], from kwargs in one encoder's shapes."""
        raise NotImplementedError

    def get_input_embeddings(
        self,
        input_ids: Tensor,  # [tokens]
        multimodal_embeddings: Tensor | None = None,  # [tokens, row_width], gathered from the pool
        *,
        is_multimodal: Tensor | None = None,  # [tokens]
        do_language_embed_multimodal: bool = True,
    ) -> Tensor:
        """Merges by the mask, never by token id: a model may generate its own placeholder, and a user may type one."""
        if multimodal_embeddings is None:
            return super().get_input_embeddings(input_ids)
        if is_multimodal is None:
            raise ValueError("multimodal_embeddings needs is_multimodal, the mask of the positions that take them")
        if not do_language_embed_multimodal:
            input_ids = torch.where(is_multimodal, torch.zeros_like(input_ids), input_ids)
        rows = multimodal_embeddings[:, : self.decoder.width]  # any more is for `forward`
        return self.merge_rows(super().get_input_embeddings(input_ids), rows, is_multimodal)

    def merge_rows(self, text: Tensor, rows: Tensor, is_multimodal: Tensor) -> Tensor:
        return torch.where(is_multimodal[:, None], rows, text)
