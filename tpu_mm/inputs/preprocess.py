"""What a caller passes as a prompt -> token ids, items and placeholder ranges."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tpu_mm.config.options import Config
from tpu_mm.config.values import MODALITIES
from tpu_mm.errors import ContextLengthError, RequestError, suggest
from tpu_mm.inputs.audio import is_array_and_rate
from tpu_mm.inputs.chat import Chat, ChatRenderer
from tpu_mm.inputs.chat_messages import NO_UUIDS
from tpu_mm.inputs.documents import PageSplitter
from tpu_mm.inputs.encoder_decoder import CONTROL_TOKEN, TRANSCRIPTION, as_one_prompt
from tpu_mm.inputs.image import are_embeddings
from tpu_mm.inputs.multimodal import MultiModalProcessor
from tpu_mm.inputs.placeholders import PlaceholderExpander, PromptText
from tpu_mm.inputs.video import has_metadata, is_frame
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.interfaces import Model
from tpu_mm.request import MultiModalItem, Placeholder, Prompt

PROMPT_FIELDS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")
BATCH_NDIM = {"image": 4, "video": 5}  # an array with so many dimensions holds several items

SourcesByModality = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class _ParsedPrompt:
    """A prompt of any form, tokenised, before its media is processed."""

    token_ids: list[int]
    text: PromptText | None  # None if the caller gave token ids
    display_text: str | None  # what an output shows as its prompt
    sources: SourcesByModality
    mm_processor_kwargs: Any


class InputPreprocessor:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Model,
        config: Config,
        mm_processor: MultiModalProcessor,
        max_model_len: int,
    ) -> None:
        self._model = model
        self._config = config
        self._mm_processor = mm_processor
        self._max_model_len = max_model_len
        add_special_tokens = checkpoint.hf_adapter.adds_special_tokens
        self._encode = partial(checkpoint.tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        self._frame_text = partial(checkpoint.hf_adapter.frame_text, checkpoint.processor)
        self._expander = PlaceholderExpander(checkpoint, {} if model.is_encoder_decoder else model.encoders)
        self._transcript_rules = checkpoint.generation_config.transcript_rules
        self.chats = ChatRenderer(checkpoint, self._expander.tokens, config)

    def prepare(self, prompt: Any, cache_salt: str = "", check_only: bool = False) -> Prompt:
        """`prompt` is text, one of vLLM's prompt dicts, or a `Chat`. With `check_only`, the result must not run."""
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        try:
            parsed = self._parse_chat(prompt) if isinstance(prompt, Chat) else self._parse_dict(prompt)
            return self._build_prompt(parsed, cache_salt, check_only)
        except UnicodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error}") from error

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """The ids that `prepare` gives a prompt with no media, which here may have any length."""
        if isinstance(prompt, str):
            _check_unicode(prompt)
            if not add_special_tokens:
                return list(self._encode(prompt, add_special_tokens=False))
            token_ids = self._encode(self._frame_text(prompt))
        else:
            token_ids = self._parse_chat(prompt).token_ids
        return self._expander.add_prompt_tokens(token_ids) if add_special_tokens else token_ids

    def _parse_chat(self, chat: Chat) -> _ParsedPrompt:
        rendered = self.chats.render(chat)
        return _ParsedPrompt(
            token_ids=rendered.text.encode(rendered.text.text),
            text=rendered.text,
            display_text=rendered.display_text,
            sources=rendered.sources,
            mm_processor_kwargs=chat.mm_processor_kwargs,
        )

    def _parse_dict(self, prompt: Any) -> _ParsedPrompt:
        if not isinstance(prompt, Mapping):
            raise RequestError(f"a prompt must be a string or a dict, not {type(prompt).__name__}")
        if not self._model.is_encoder_decoder:
            return self._parse_fields(prompt)
        parsed = self._parse_fields(as_one_prompt(prompt))
        if not parsed.sources:
            raise RequestError(
                f"this model transcribes speech, and the prompt has no audio; put a clip in multi_modal_data, "
                f"or {TRANSCRIPTION}"
            )
        for token in CONTROL_TOKEN.findall(parsed.text.text if parsed.text else ""):
            if len(self._encode(token)) > 1:  # as text, it would spoil the answer
                hint = "; earlier text follows <|startofprev|>" if token == "<|prev|>" else ""
                raise RequestError(f"the prompt has {token}, which is not one of this model's tokens{hint}")
        assert self._transcript_rules
        start_token_id = self._transcript_rules.start_token_id
        if start_token_id in parsed.token_ids:
            return parsed
        return replace(parsed, token_ids=[start_token_id, *parsed.token_ids])

    def _parse_fields(self, prompt: Mapping[str, Any]) -> _ParsedPrompt:
        for field, value in prompt.items():
            if field not in PROMPT_FIELDS and value is not None:
                hint = suggest(str(field), PROMPT_FIELDS)
                raise RequestError(f"the prompt field {field} is unknown or not supported{hint}")
        display_text = prompt.get("prompt")
        if prompt.get("prompt_token_ids") is not None:
            token_ids = _read_token_ids(prompt["prompt_token_ids"])
            text = None
        elif isinstance(display_text, str):
            _check_unicode(display_text)
            text = PromptText(self._frame_text(display_text), self._encode)
            token_ids = self._encode(text.text)
        else:
            raise RequestError("a prompt dict needs prompt, a string, or prompt_token_ids")
        sources = _read_multi_modal_data(prompt.get("multi_modal_data"))
        _check_uuids(prompt.get("multi_modal_uuids"), sources)
        for modality in prompt.get("multi_modal_data") or {}:
            layout = self._model.encoders.get(modality)
            if layout and modality not in sources and layout.token_id in token_ids:
                raise RequestError(f"the prompt has a placeholder, but {modality} in multi_modal_data is None or empty")
        return _ParsedPrompt(
            token_ids=token_ids,
            text=text,
            display_text=display_text,
            sources=self._with_pages(sources),
            mm_processor_kwargs=prompt.get("mm_processor_kwargs"),
        )

    def _with_pages(self, sources: SourcesByModality) -> SourcesByModality:
        """Each page of a document becomes an image, which needs a placeholder of its own."""
        if "image" not in sources or "image" not in self._mm_processor.processors:
            return sources
        splitter = PageSplitter(self._config)
        images = []
        for number, source in enumerate(sources["image"], 1):
            images += splitter.split(source, f"image {number}")
        return {**sources, "image": images}

    def _build_prompt(self, parsed: _ParsedPrompt, cache_salt: str, check_only: bool) -> Prompt:
        token_ids = parsed.token_ids
        if not token_ids and not parsed.sources:  # media alone will do, since some processors add the placeholders
            raise RequestError("the prompt is empty")
        self._check_length(len(token_ids), items=[])

        placeholders: list[Placeholder] = []
        items = self._make_items(parsed, cache_salt, check_only)
        if self._model.is_encoder_decoder:
            placeholders = [Placeholder(item, start=0) for item in items["audio"]]
        elif items:
            token_ids, placeholders = self._expander.expand(token_ids, parsed.text, items)
        elif parsed.text:  # without media, a placeholder is an ordinary token
            token_ids = self._expander.add_prompt_tokens(token_ids)
        self._check_length(len(token_ids), items=[placeholder.item for placeholder in placeholders])
        self._check_vocabulary(token_ids, placeholders)

        positions = self._model.prompt_positions(token_ids, placeholders)
        spans = self._model.spans(np.array(token_ids, np.int32), placeholders)
        seen_items = None
        if placeholders and self._model.cross_attends:
            seen_items = self._model.seen_items(len(token_ids), placeholders)
        return Prompt(
            token_ids=token_ids,
            positions=positions,
            placeholders=tuple(placeholders),
            bidirectional_ends=_bidirectional_ends(spans),
            seen_items=seen_items,
            text=parsed.display_text,
            cache_salt=cache_salt,
        )

    def _make_items(self, parsed: _ParsedPrompt, cache_salt: str, check_only: bool) -> dict[str, list[MultiModalItem]]:
        """By modality, in the order of the prompt's sources."""
        if not parsed.sources:
            return {}
        items: list[MultiModalItem] = []
        num_item_tokens = 0
        by_modality: dict[str, list[MultiModalItem]] = {modality: [] for modality in parsed.sources}
        for item in self._mm_processor.items(
            parsed.sources,
            parsed.mm_processor_kwargs,
            token_ids=parsed.token_ids,
            cache_salt=cache_salt,
            check_only=check_only,
        ):
            # If the earlier items are too long already, the rest are not processed only to be refused.
            self._check_length(num_item_tokens, items, is_lower_bound=True)
            items.append(item)
            num_item_tokens += len(item.token_ids)
            by_modality[item.modality].append(item)
        return {modality: modality_items for modality, modality_items in by_modality.items() if modality_items}

    def _check_length(self, num_tokens: int, items: Sequence[MultiModalItem], is_lower_bound: bool = False) -> None:
        generates = self._model.generates
        max_prompt_len = self._max_model_len - 1 if generates else self._max_model_len
        if num_tokens <= max_prompt_len:
            return
        at_least = "at least " if is_lower_bound else ""
        message = f"the prompt is too long: it has {at_least}{num_tokens} tokens"
        modalities = dict.fromkeys(item.modality for item in items)
        if num_item_tokens := sum(len(item.token_ids) for item in items):
            nouns = ["images" if modality == "image" else modality for modality in modalities]
            message += f" ({num_item_tokens} of them for {' and '.join(nouns)})"
        message += f", and --max-model-len is {self._max_model_len}"
        if generates:
            message += " for prompt and answer together"
        if "video" in modalities:
            message += "; take fewer frames, as with num_frames in mm_processor_kwargs"
        raise ContextLengthError(message)

    def _check_vocabulary(self, token_ids: list[int], placeholders: list[Placeholder]) -> None:
        """An item's own tokens may lie outside the vocabulary."""
        vocab_size = self._model.decoder.input_vocab_size
        for index, token_id in enumerate(token_ids):
            if 0 <= token_id < vocab_size:
                continue
            if not any(placeholder.start <= index < placeholder.end for placeholder in placeholders):
                raise RequestError(f"the prompt's token id {token_id} is outside the vocabulary of {vocab_size}")


def _check_unicode(text: str) -> None:
    """Raises UnicodeError for a lone surrogate, for which the tokenizer's own error names no cause."""
    text.encode()


def _read_token_ids(token_ids: Any) -> list[int]:
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    is_list = isinstance(token_ids, list | tuple)
    if not is_list or not all(isinstance(token_id, numbers.Integral) for token_id in token_ids):
        raise RequestError("prompt_token_ids must be a list of whole numbers")
    return [int(token_id) for token_id in token_ids]


def _read_multi_modal_data(data: Any) -> SourcesByModality:
    """A modality that has no items is left out."""
    if not isinstance(data, Mapping | None):
        raise RequestError('multi_modal_data must be a dict, such as {"image": image}')
    sources = {}
    for modality, value in (data or {}).items():
        if value is None:
            continue
        if modality not in MODALITIES:
            raise RequestError(f"multi_modal_data has {modality}, which is not supported; {', '.join(MODALITIES)} are")
        if modality_sources := _as_list(modality, value):
            sources[modality] = modality_sources
    return sources


def _as_list(modality: str, value: Any) -> list[Any]:
    """vLLM takes one item or several, and one item may itself be a list."""
    if not isinstance(value, list | tuple):
        is_batch = getattr(value, "ndim", 0) == BATCH_NDIM.get(modality)
        return list(value) if is_batch else [value]
    if not value:
        return []
    if modality == "audio" and (is_array_and_rate(value) or isinstance(value[0], numbers.Real)):
        return [value]
    if modality == "video" and (has_metadata(value) or is_frame(value[0])):
        return [value]
    return list(value)


def _check_uuids(uuids: Any, sources: SourcesByModality) -> None:
    """In vLLM, a uuid without its item names one that was sent before. Here every item must be sent."""
    if not isinstance(uuids, Mapping | None):
        raise RequestError('multi_modal_uuids must be a dict, such as {"image": ["a name"]}')
    for modality, names in (uuids or {}).items():
        modality_sources = sources.get(modality, ())
        if modality == "image" and any(map(are_embeddings, modality_sources)):  # one tensor may hold several images
            continue
        if not isinstance(names, list | tuple):
            names = [names]
        for index, name in enumerate(names):
            is_missing = index >= len(modality_sources) or modality_sources[index] is None
            if name is not None and is_missing:
                raise RequestError(
                    f"multi_modal_uuids names {modality} {index + 1}, which multi_modal_data lacks; {NO_UUIDS}"
                )


def _bidirectional_ends(spans: np.ndarray) -> np.ndarray | None:
    """Each token's span number -> where that span ends. For example, [0, 1, 1, 0, 2] -> [0, 3, 3, 0, 5]."""
    if not spans.any():
        return None
    span_ends = np.zeros(spans.max() + 1, np.int32)
    np.maximum.at(span_ends, spans, np.arange(1, len(spans) + 1))
    return np.where(spans > 0, span_ends[spans], 0)
