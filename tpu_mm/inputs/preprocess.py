"""What a caller passes as a prompt -> token ids, items and placeholder ranges."""

import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpu_mm.config.options import Config
from tpu_mm.config.values import MODALITIES
from tpu_mm.errors import ContextLengthError, RequestError, suggest
from tpu_mm.inputs.audio import is_array_and_rate
from tpu_mm.inputs.chat import Chat, ChatRenderer
from tpu_mm.inputs.chat_messages import NO_UUIDS
from tpu_mm.inputs.image import are_embeddings
from tpu_mm.inputs.multimodal import MultiModalProcessor
from tpu_mm.inputs.placeholders import Placeholders, Text
from tpu_mm.inputs.video import has_metadata, is_frame
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.interfaces import Model
from tpu_mm.request import MultiModalItem, Placeholder, Prompt

FIELDS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")

Sources = Mapping[str, Sequence[Any]]  # by modality


class InputPreprocessor:
    def __init__(
        self, checkpoint: Checkpoint, model: Model, config: Config, media: MultiModalProcessor, max_length: int
    ) -> None:
        self._model, self._media, self._max_length = model, media, max_length
        special = checkpoint.hf_adapter.adds_special_tokens
        self._encode = partial(checkpoint.tokenizer.encode, add_special_tokens=special, verbose=False)
        self._placeholders = Placeholders(checkpoint, model.encoders)
        self.chats = ChatRenderer(checkpoint, self._placeholders.spellings, config)

    def prepare(self, given: Any, cache_salt: str = "") -> Prompt:
        """`given` is text, one of vLLM's prompt dicts, or a `Chat`."""
        try:
            if isinstance(given, Chat):
                shown, text, sources = self.chats.render(given)
                return self._assemble(
                    shown, text.encode(text.text), text, sources, given.mm_processor_kwargs, cache_salt
                )
            return self._from_fields({"prompt": given} if isinstance(given, str) else given, cache_salt)
        except UnicodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error}") from error

    def tokenize(self, given: str | Chat, special: bool = True, cache_salt: str = "") -> list[int]:
        """The ids that `prepare` gives. Text alone may have any length."""
        if isinstance(given, str):
            given.encode()  # as below
            token_ids = self._encode(given) if special else self._encode(given, add_special_tokens=False)
        elif self.chats.sources(given):
            return self.prepare(given, cache_salt).token_ids
        else:
            text = self.chats.render(given)[1]
            token_ids = text.encode(text.text)
        return self._placeholders.frame(token_ids, 0) if special else token_ids

    def _from_fields(self, given: Any, cache_salt: str) -> Prompt:
        if not isinstance(given, Mapping):
            raise RequestError(f"a prompt must be a string or a dict, not {type(given).__name__}")
        for field in [field for field, value in given.items() if field not in FIELDS and value is not None]:
            raise RequestError(f"the prompt field {field} is unknown or not supported{suggest(str(field), FIELDS)}")
        shown, token_ids, text = given.get("prompt"), given.get("prompt_token_ids"), None
        if token_ids is None:
            if not isinstance(shown, str):
                raise RequestError("a prompt dict needs prompt, a string, or prompt_token_ids")
            shown.encode()  # the tokenizer's own error for a lone surrogate names no cause
            token_ids, text = self._encode(shown), Text(shown, self._encode)
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(token_ids, list | tuple) or not all(isinstance(i, numbers.Integral) for i in token_ids):
            raise RequestError("prompt_token_ids must be a list of whole numbers")
        sources = _sources(given.get("multi_modal_data"))
        _check_uuids(given.get("multi_modal_uuids"), sources)
        return self._assemble(
            shown, list(map(int, token_ids)), text, sources, given.get("mm_processor_kwargs"), cache_salt
        )

    def _assemble(
        self,
        shown: str | None,
        token_ids: list[int],
        text: Text | None,
        sources: Sources,
        options: Any,
        cache_salt: str,
    ) -> Prompt:
        if not token_ids and not sources:  # some processors add the placeholders
            raise RequestError("the prompt is empty")
        self._check_length(len(token_ids), [])
        placeholders: list[Placeholder] = []
        # Without media, a placeholder is an ordinary token.
        if items := self._make_items(sources, options, token_ids, cache_salt):
            token_ids, placeholders = self._placeholders.expand(token_ids, text, items)
        elif text:
            token_ids = self._placeholders.frame(token_ids, 0)
        self._check_length(length := len(token_ids), [each.item for each in placeholders])
        vocab = self._model.decoder.table_rows
        for place, token in enumerate(token_ids):
            if not 0 <= token < vocab and not any(each.start <= place < each.end for each in placeholders):
                raise RequestError(f"the prompt's token id {token} is outside the vocabulary of {vocab}")
        positions = self._model.positions(length, placeholders)
        spans = self._model.spans(np.array(token_ids, np.int32), placeholders)
        return Prompt(
            token_ids, positions, tuple(placeholders), _bidirectional_ends(spans), text=shown, cache_salt=cache_salt
        )

    def _make_items(
        self, sources: Sources, options: Any, token_ids: list[int], cache_salt: str
    ) -> dict[str, list[MultiModalItem]]:
        made: list[MultiModalItem] = []
        for item in self._media.items(sources, options, token_ids=token_ids, cache_salt=cache_salt) if sources else ():
            # Do not process the rest only to refuse them.
            self._check_length(sum(len(each.token_ids) for each in made), made, "at least ")
            made.append(item)
        return {modality: each for modality in sources if (each := [x for x in made if x.modality == modality])}

    def _check_length(self, length: int, items: Sequence[MultiModalItem], bound: str = "") -> None:
        if length + (answers := not self._model.num_labels) > self._max_length:
            kinds = " and ".join(dict.fromkeys(item.modality.replace("image", "images") for item in items))
            share = f" ({sum(len(item.token_ids) for item in items)} of them for {kinds})" if items else ""
            remedy = "; take fewer frames, as with num_frames in mm_processor_kwargs" * ("video" in kinds)
            raise ContextLengthError(
                f"the prompt is too long: it has {bound}{length} tokens{share}, and --max-model-len is "
                f"{self._max_length}{' for prompt and answer together' * answers}{remedy}"
            )


def _bidirectional_ends(spans: np.ndarray) -> np.ndarray | None:
    if not spans.any():
        return None
    ends = np.zeros(spans.max() + 1, np.int32)
    np.maximum.at(ends, spans, np.arange(1, len(spans) + 1))
    return np.where(spans > 0, ends[spans], 0)


def _sources(media: Any) -> Sources:
    if not isinstance(media, Mapping | None):
        raise RequestError('multi_modal_data must be a dict, such as {"image": image}')
    present = {modality: value for modality, value in (media or {}).items() if value is not None}
    for modality in [modality for modality in present if modality not in MODALITIES]:
        raise RequestError(f"multi_modal_data has {modality}, which is not supported; {', '.join(MODALITIES)} are")
    return {modality: each for modality, value in present.items() if (each := _listed(modality, value))}


def _check_uuids(uuids: Any, sources: Sources) -> None:
    """In vLLM, a uuid without its item names one that was sent before."""
    if not isinstance(uuids, Mapping | None):
        raise RequestError('multi_modal_uuids must be a dict, such as {"image": ["a name"]}')
    for modality, names in (uuids or {}).items():
        items = sources.get(modality, ())
        if modality == "image" and any(map(are_embeddings, items)):  # one tensor may hold several images
            continue
        for index, name in enumerate(names if isinstance(names, list | tuple) else [names]):
            if name is not None and (index >= len(items) or items[index] is None):
                raise RequestError(
                    f"multi_modal_uuids names {modality} {index + 1}, which multi_modal_data lacks; {NO_UUIDS}"
                )


def _listed(modality: str, value: Any) -> list[Any]:
    """vLLM takes one item or several, and one item may itself be a list."""
    if not isinstance(value, list | tuple):
        return list(value) if getattr(value, "ndim", 0) == {"image": 4, "video": 5}.get(modality) else [value]
    if modality == "audio" and (is_array_and_rate(value) or (value and isinstance(value[0], numbers.Real))):
        return [value]
    if modality == "video" and (has_metadata(value) or (value and is_frame(value[0]))):
        return [value]
    return list(value)
