"""Tokens -> text that only ever grows, and never by part of a character."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from tpu_mm.sampling_params import SamplingParams

CONTEXT = 16  # the most prompt tokens to decode along
INCOMPLETE = "\ufffd"


def token_decoder(tokenizer: Any) -> Callable[[int], str]:
    """Gives a token's text as it reads inside a text. SentencePiece drops the space of a token that comes first."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    before = tokenizer.encode("a", add_special_tokens=False)
    start = len(decode(before))
    return cache(lambda token: decode([*before, token])[start:])


class Detokenizer:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer, self._params = tokenizer, params
        self._stops = list(params.stop or ())
        self._text = ""
        self._window = self._context(prompt)
        self._settled = len(self._window)  # tokens of the window whose text is all out
        self._taken = len(self._decode(self._window))  # characters of the window's text that are out
        self._finished = False

    @property
    def text(self) -> str:
        """While the answer runs, without an ending that could grow into a stop string."""
        if self._finished or self._params.include_stop_str_in_output:
            return self._text
        starts = (size for stop in self._stops for size in range(1, len(stop)) if self._text.endswith(stop[:size]))
        return self._text[: len(self._text) - max(starts, default=0)]

    def add(self, token: int, may_stop: bool) -> str | None:
        """The stop string that this token completes, if any. The text is then cut there."""
        self._window.append(token)
        decoded = self._decode(self._window)
        new = decoded.rstrip(INCOMPLETE)[self._taken :]
        self._text += new
        self._taken += len(new)
        if new and self._taken == len(decoded):
            self._window = self._window[self._settled :]
            self._settled, self._taken = len(self._window), len(self._decode(self._window))
        return self._cut(len(new)) if may_stop and new else None

    def add_at_once(self, tokens: list[int]) -> bool:
        """A few decodes for them all. False, and no change, where adding them in turn could give another text."""
        ends = [self._decode([token]) for token in tokens[-2:]]  # if both are whole, the window ends as the last alone
        if len(ends) < 2 or not all(ends) or INCOMPLETE in "".join(ends):
            return False
        decoded = self._decode(self._window + tokens)
        new = decoded[self._taken :]
        if INCOMPLETE in decoded or any(stop in self._text[-len(stop) :] + new for stop in self._stops):
            return False
        self._text += new
        self._window, self._settled, self._taken = tokens[-1:], 1, len(ends[-1])
        return True

    def finish(self) -> None:
        """Bytes that never became a character come out as U+FFFD, as they do when the whole answer is decoded."""
        if not self._finished:
            self._text += self._decode(self._window)[self._taken :]
            self._finished = True

    def _context(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last whole characters: a tokenizer drops the space that starts a text."""
        endings = (list(prompt[-size:]) for size in range(1, CONTEXT + 1))
        return next((ending for ending in endings if (text := self._decode(ending)) and INCOMPLETE not in text), [])

    def _cut(self, new: int) -> str | None:
        places = ((self._text.find(stop, max(len(self._text) - new - len(stop) + 1, 0)), stop) for stop in self._stops)
        if not (found := [(place + len(stop), place, stop) for place, stop in places if place >= 0]):
            return None
        end, start, stop = min(found)
        self._text = self._text[: end if self._params.include_stop_str_in_output else start]
        self._finished = True
        return stop

    def _decode(self, tokens: list[int]) -> str:
        skip = bool(self._params.skip_special_tokens)
        return self._tokenizer.decode(tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
