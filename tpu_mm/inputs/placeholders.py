"""Puts each item's tokens where the prompt has its placeholder."""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_template import START
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import EncoderLayout
from tpu_mm.request import TEXT, MultiModalItem, Placeholder

Items = Mapping[str, Sequence[MultiModalItem]]  # by modality


class Text(NamedTuple):
    """A prompt before it was tokenised."""

    text: str
    encode: Callable[[str], list[int]]


class Placeholders:
    def __init__(self, checkpoint: Checkpoint, encoders: Mapping[str, EncoderLayout]) -> None:
        self._tokenizer, self._encoders, processor = checkpoint.tokenizer, encoders, checkpoint.processor
        self.frame = partial(checkpoint.hf_adapter.frame, processor)
        self.spellings = {modality: str(getattr(processor, f"{modality}_token")) for modality in encoders}

    def expand(self, token_ids: list[int], text: Text | None, items: Items) -> tuple[list[int], list[Placeholder]]:
        """Ids that a processor has expanded already stay as they are."""
        if found := _find_expanded(token_ids, items):
            return token_ids, found
        images = len(items.get("image", ()))
        if any(any(item.around) for each in items.values() for item in each):
            token_ids, ordered = self._reworded(text or self._as_text(token_ids), items)
            token_ids, anchors = self.frame(token_ids, images), set(map(_anchor, ordered))
        else:
            token_ids = self.frame(token_ids, images)
            modality_of = {self._tokenizer.convert_tokens_to_ids(self.spellings[each]): each for each in items}
            ordered = self._in_order([modality_of[token] for token in token_ids if token in modality_of], items)
            anchors = set(modality_of)

        places = [place for place, token in enumerate(token_ids) if token in anchors]
        if len(places) != len(ordered):
            tokens = " or ".join(self._tokenizer.convert_ids_to_tokens(sorted(anchors)))
            raise RequestError(f"the prompt has {len(places) - len(ordered)} {tokens} placeholder(s) with no media")
        expanded: list[int] = []
        placeholders, done = [], 0
        for place, item in zip(places, ordered):
            expanded += token_ids[done:place]
            placeholders.append(Placeholder(item, len(expanded)))
            expanded += item.token_ids.tolist()
            done = place + 1
        return expanded + token_ids[done:], placeholders

    def _reworded(self, text: Text, items: Items) -> tuple[list[int], list[MultiModalItem]]:
        """The prompt's ids with each item's words around one token, which stands for all of its own."""
        patterns = []
        for modality in items:
            token = re.escape(self.spellings[modality])
            before, after = map(re.escape, self._encoders[modality].swallows)
            patterns.append(f"(?P<{modality}>(?<!{START})(?:{before}{token}{after}|{token}))")
        pattern = re.compile("|".join(patterns))
        ordered = self._in_order([str(match.lastgroup) for match in pattern.finditer(text.text)], items)
        words = (self._tokenizer.convert_ids_to_tokens(_anchor(item)).join(item.around) for item in ordered)
        return text.encode(pattern.sub(lambda _: next(words), text.text)), ordered

    def _as_text(self, token_ids: list[int]) -> Text:
        encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        known = all(0 <= token < len(self._tokenizer) for token in token_ids)
        text = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False) if known else ""
        if encode(text) != token_ids:
            raise RequestError(
                "this model puts words around its media, so prompt_token_ids must be the tokenizer's for some text, "
                "or the processor's for the same media and options"
            )
        return Text(text, encode)

    def _in_order(self, modalities: list[str], items: Items) -> list[MultiModalItem]:
        for modality, each in items.items():
            if (count := modalities.count(modality)) != len(each):
                raise RequestError(
                    f"the prompt has {count} {self.spellings[modality]} placeholder(s) "
                    f"for {len(each)} {modality}(s); it needs one for each"
                )
        queues = {modality: iter(each) for modality, each in items.items()}
        return [next(queues[modality]) for modality in modalities]


def _lead(item: MultiModalItem) -> int:
    """Tokens before the first that takes a row."""
    return int((item.gather != TEXT).argmax())


def _anchor(item: MultiModalItem) -> int:
    return int(item.token_ids[_lead(item)])


def _find_expanded(token_ids: list[int], items: Items) -> list[Placeholder]:
    """Every item, if the ids have just their tokens. Where frames use the image's token, the longer match counts."""
    queues = [deque(each) for each in items.values()]
    anchors, found, done = {_anchor(queue[0]) for queue in queues}, list[Placeholder](), 0
    for place, token in enumerate(token_ids):
        if token in anchors and place >= done:
            fitting = []
            for queue in filter(None, queues):
                start = place - _lead(item := queue[0])
                if start >= done and token_ids[start : start + len(item.token_ids)] == item.token_ids.tolist():
                    fitting.append((Placeholder(item, start), queue))
            if not fitting:
                return []
            placeholder, queue = max(fitting, key=lambda each: each[0].item.num_embeds)
            if sum(each.item.num_embeds == placeholder.item.num_embeds for each, _ in fitting) > 1:
                raise RequestError("an image and a video have the same tokens here; leave their placeholders single")
            queue.popleft()
            found.append(placeholder)
            done = placeholder.end
    return [] if any(queues) else found
