"""Puts each item's tokens where the prompt has its placeholder.

An item's anchor is its first token that takes an embedding.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_template import START_MARK
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import EncoderLayout
from tpu_mm.request import TEXT, MultiModalItem, Placeholder

ItemsByModality = Mapping[str, Sequence[MultiModalItem]]


class PromptText(NamedTuple):
    """A prompt before it was tokenised, and the way to tokenise it."""

    text: str
    encode: Callable[[str], list[int]]


class PlaceholderExpander:
    def __init__(self, checkpoint: Checkpoint, layouts: Mapping[str, EncoderLayout]) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._layouts = layouts
        # Each modality's placeholder, such as <image>.
        self.tokens = {modality: str(getattr(checkpoint.processor, f"{modality}_token")) for modality in layouts}

    def add_prompt_tokens(self, token_ids: list[int], num_images: int = 0) -> list[int]:
        """Adds what the model's processor puts around a prompt as a whole."""
        return self._checkpoint.hf_adapter.frame(self._checkpoint.processor, token_ids, num_images)

    def expand(
        self, token_ids: list[int], text: PromptText | None, items: ItemsByModality
    ) -> tuple[list[int], list[Placeholder]]:
        """The ids with each item's tokens, and where those are. Ids that are expanded already stay as they are."""
        if placeholders := _find_expanded(token_ids, items):
            return token_ids, placeholders

        num_images = len(items.get("image", ()))
        if _any_has_text_around(items):
            token_ids, ordered_items = self._encode_with_text_around(text or self._decode(token_ids), items)
            token_ids = self.add_prompt_tokens(token_ids, num_images)
            stand_in_ids = {_anchor_id(item) for item in ordered_items}
        else:
            token_ids = self.add_prompt_tokens(token_ids, num_images)
            modality_of = {self._tokenizer.convert_tokens_to_ids(self.tokens[modality]): modality for modality in items}
            modalities = [modality_of[token_id] for token_id in token_ids if token_id in modality_of]
            ordered_items = self._in_prompt_order(modalities, items)
            stand_in_ids = set(modality_of)

        # One token now stands in for each item.
        indices = [index for index, token_id in enumerate(token_ids) if token_id in stand_in_ids]
        if len(indices) != len(ordered_items):
            tokens = " or ".join(self._tokenizer.convert_ids_to_tokens(sorted(stand_in_ids)))
            num_extra = len(indices) - len(ordered_items)
            raise RequestError(f"the prompt has {num_extra} {tokens} placeholder(s) with no media")
        expanded_ids: list[int] = []
        num_copied = 0
        for index, item in zip(indices, ordered_items):
            expanded_ids += token_ids[num_copied:index]
            placeholders.append(Placeholder(item, len(expanded_ids)))
            expanded_ids += item.token_ids.tolist()
            num_copied = index + 1
        return expanded_ids + token_ids[num_copied:], placeholders

    def _encode_with_text_around(
        self, prompt: PromptText, items: ItemsByModality
    ) -> tuple[list[int], list[MultiModalItem]]:
        """Replaces each placeholder by its item's anchor with the item's plain text around it, and then tokenises.

        It also returns the items in the prompt's order.
        """
        pattern = re.compile("|".join(self._placeholder_regex(modality) for modality in items))
        modalities = [str(match.lastgroup) for match in pattern.finditer(prompt.text)]
        ordered_items = self._in_prompt_order(modalities, items)
        remaining_items = iter(ordered_items)

        def replacement(_match: re.Match[str]) -> str:
            item = next(remaining_items)
            before, after = item.around
            anchor: str = self._tokenizer.convert_ids_to_tokens(_anchor_id(item))
            return before + anchor + after

        return prompt.encode(pattern.sub(replacement, prompt.text)), ordered_items

    def _placeholder_regex(self, modality: str) -> str:
        """A group, named for the modality, that matches a placeholder unless it is marked as typed text."""
        token = re.escape(self.tokens[modality])
        before, after = map(re.escape, self._layouts[modality].replaced_brackets)
        return f"(?P<{modality}>(?<!{START_MARK})(?:{before}{token}{after}|{token}))"

    def _decode(self, token_ids: list[int]) -> PromptText:
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        text = ""
        if all(0 <= token_id < len(self._tokenizer) for token_id in token_ids):
            text = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        if encode(text) != token_ids:
            raise RequestError(
                "this model puts words around its media, so prompt_token_ids must be the tokenizer's for some text, "
                "or the processor's for the same media and options"
            )
        return PromptText(text, encode)

    def _in_prompt_order(self, modalities: list[str], items: ItemsByModality) -> list[MultiModalItem]:
        """`modalities` has that of each placeholder in the prompt."""
        for modality, modality_items in items.items():
            num_placeholders = modalities.count(modality)
            if num_placeholders != len(modality_items):
                raise RequestError(
                    f"the prompt has {num_placeholders} {self.tokens[modality]} placeholder(s) "
                    f"for {len(modality_items)} {modality}(s); it needs one for each"
                )
        remaining = {modality: iter(modality_items) for modality, modality_items in items.items()}
        return [next(remaining[modality]) for modality in modalities]


def _any_has_text_around(items: ItemsByModality) -> bool:
    return any(item.around != ("", "") for item in chain.from_iterable(items.values()))


def _anchor_index(item: MultiModalItem) -> int:
    return int((item.gather != TEXT).argmax())


def _anchor_id(item: MultiModalItem) -> int:
    return int(item.token_ids[_anchor_index(item)])


def _find_expanded(token_ids: list[int], items: ItemsByModality) -> list[Placeholder]:
    """Where each item is, if the ids have the tokens of every item and no other anchor. Otherwise it is empty."""
    queues = {modality: deque(modality_items) for modality, modality_items in items.items()}
    anchor_ids = {_anchor_id(queue[0]) for queue in queues.values()}
    placeholders: list[Placeholder] = []
    previous_end = 0
    for index, token_id in enumerate(token_ids):
        if token_id not in anchor_ids or index < previous_end:
            continue
        next_items = [queue[0] for queue in queues.values() if queue]
        candidates = [Placeholder(item, index - _anchor_index(item)) for item in next_items]
        matches = [match for match in candidates if match.start >= previous_end and _is_at(match, token_ids)]
        if not matches:
            return []
        placeholder = _longest(matches)
        queues[placeholder.item.modality].popleft()
        placeholders.append(placeholder)
        previous_end = placeholder.end
    if any(queues.values()):
        return []
    return placeholders


def _is_at(placeholder: Placeholder, token_ids: list[int]) -> bool:
    return bool(token_ids[placeholder.start : placeholder.end] == placeholder.item.token_ids.tolist())


def _longest(matches: list[Placeholder]) -> Placeholder:
    """Where a video's frames use the image's token, an image may match the start of a video too."""
    max_embeds = max(match.item.num_embeds for match in matches)
    longest = [match for match in matches if match.item.num_embeds == max_embeds]
    if len(longest) > 1:
        raise RequestError("an image and a video have the same tokens here; leave their placeholders single")
    return longest[0]
