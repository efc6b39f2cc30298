"""What a caller passes as a prompt -> token ids, items and placeholder ranges."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.chat import Chat, ChatRenderer
from tpu_mm.inputs.images import load_image
from tpu_mm.inputs.items import ImageItems
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.contract import Model
from tpu_mm.records.request import Item, Placeholder, Prompt

FIELDS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")


class Prompts:
    def __init__(
        self, checkpoint: Checkpoint, model: Model, config: Config, items: ImageItems | None, max_length: int
    ) -> None:
        self._tokenizer, self._model, self._items, self._max_length = checkpoint.tokenizer, model, items, max_length
        self._most_images = (config.limit_mm_per_prompt or {}).get("image")
        self.chats = ChatRenderer(checkpoint.processor, config)

    def prepare(self, given: Any) -> Prompt:
        """`given` is text, one of vLLM's prompt dicts, or a `Chat`."""
        try:
            if isinstance(given, Chat):
                return self._assemble(*self.chats.render(given), given.mm_processor_kwargs)
            return self._from_fields({"prompt": given} if isinstance(given, str) else given)
        except UnicodeError as error:
            raise RequestError(f"the prompt is not valid Unicode: {error}") from error

    def _from_fields(self, given: Any) -> Prompt:
        if not isinstance(given, Mapping):
            raise RequestError(f"a prompt must be a string or a dict, not {type(given).__name__}")
        for field in [field for field, value in given.items() if field not in FIELDS and value is not None]:
            raise RequestError(f"the prompt field {field} is unknown or not supported{suggest(str(field), FIELDS)}")
        text, token_ids = given.get("prompt"), given.get("prompt_token_ids")
        if token_ids is None:
            if not isinstance(text, str):
                raise RequestError("a prompt dict needs prompt, a string, or prompt_token_ids")
            text.encode()  # the tokenizer's own error for a lone surrogate names no cause
            token_ids = self._tokenizer.encode(text, verbose=False)
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(token_ids, list | tuple) or not all(isinstance(i, numbers.Integral) for i in token_ids):
            raise RequestError("prompt_token_ids must be a list of whole numbers")
        images = _images(given.get("multi_modal_data"))
        return self._assemble(text, list(map(int, token_ids)), images, given.get("mm_processor_kwargs"))

    def _assemble(self, text: str | None, token_ids: list[int], images: Sequence[Any], options: Any) -> Prompt:
        if not token_ids:
            raise RequestError("the prompt is empty")
        self._check_length(len(token_ids), 0)
        placeholders: list[Placeholder] = []
        if images:  # without media, a placeholder is an ordinary token
            items = self._make_items(images, options, len(token_ids))
            token_ids, placeholders = _expand(token_ids, items, self._model.encoders["image"].token_id, self._tokenizer)
        self._check_length(length := len(token_ids), sum(len(each.item.token_ids) for each in placeholders))
        vocab = self._model.decoder.vocab
        for place, token in enumerate(token_ids):
            if not 0 <= token < vocab and not any(each.start <= place < each.end for each in placeholders):
                raise RequestError(f"the prompt's token id {token} is outside the vocabulary of {vocab}")
        spans = tuple(self._model.unsplittable(length, placeholders))
        return Prompt(token_ids, self._model.positions(length, placeholders), tuple(placeholders), spans, text)

    def _make_items(self, images: Sequence[Any], options: Any, text_length: int) -> list[Item]:
        if "image" not in self._model.encoders:
            raise RequestError("the prompt has an image, but this model takes only text")
        if not self._items or (self._most_images is not None and len(images) > self._most_images):
            raise RequestError(
                f"the prompt has {len(images)} image(s); --limit-mm-per-prompt allows {self._most_images}"
            )
        if not isinstance(options, Mapping | None):
            raise RequestError("mm_processor_kwargs must be a dict")
        items, media = [], 0
        for number, source in enumerate(images, 1):
            if media >= self._max_length:  # do not process the rest only to refuse them
                self._check_length(max(text_length - len(images), 0) + media, media, "at least ")
            items.append(self._items.make(load_image(source, f"image {number}"), f"image {number}", options or {}))
            media += len(items[-1].token_ids)
        return items

    def _check_length(self, length: int, media: int, bound: str = "") -> None:
        if length >= self._max_length:
            share = f" ({media} of them for images)" if media else ""
            raise RequestError(
                f"the prompt is too long: it has {bound}{length} tokens{share}, and --max-model-len is "
                f"{self._max_length} for prompt and answer together"
            )


def _images(media: Any) -> Sequence[Any]:
    if not isinstance(media, Mapping | None):
        raise RequestError('multi_modal_data must be a dict, such as {"image": image}')
    present = {modality: value for modality, value in (media or {}).items() if value is not None}
    for modality in present.keys() - {"image"}:
        raise RequestError(f"multi_modal_data has {modality}, which is not supported; image is")
    images = present.get("image", [])
    return list(images) if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]


def _expand(
    token_ids: list[int], items: Sequence[Item], placeholder: int, tokenizer: Any
) -> tuple[list[int], list[Placeholder]]:
    """Replace each placeholder by its item's tokens. Ids that a processor has expanded already stay as they are."""
    places = [place for place, token in enumerate(token_ids) if token == placeholder]
    if len(places) != len(items):
        if found := _find_expanded(token_ids, items, places, placeholder):
            return token_ids, found
        raise RequestError(
            f"the prompt has {len(places)} {tokenizer.convert_ids_to_tokens(placeholder)} placeholder(s) "
            f"for {len(items)} image(s); it needs one for each"
        )
    expanded: list[int] = []
    placeholders, done = [], 0
    for place, item in zip(places, items):
        expanded += token_ids[done:place]
        placeholders.append(Placeholder(item, len(expanded)))
        expanded += item.token_ids.tolist()
        done = place + 1
    return expanded + token_ids[done:], placeholders


def _find_expanded(
    token_ids: list[int], items: Sequence[Item], places: list[int], placeholder: int
) -> list[Placeholder]:
    expansions = [item.token_ids.tolist() for item in items]
    if len(places) != sum(expansion.count(placeholder) for expansion in expansions):
        return []
    found, used = [], 0
    for item, expansion in zip(items, expansions):
        start = places[used] - expansion.index(placeholder)
        if start < 0 or token_ids[start : start + len(expansion)] != expansion:
            return []
        found.append(Placeholder(item, start))
        used += expansion.count(placeholder)
    return found
