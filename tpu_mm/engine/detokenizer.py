"""Turns tokens into text that only ever grows, and never by part of a character."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from tpu_mm.sampling_params import SamplingParams

MAX_CONTEXT_TOKENS = 16  # of the prompt, which are decoded along with the answer's first tokens
INCOMPLETE = "\ufffd"  # what a tokenizer gives for bytes that are not a whole character


class StopMatch(NamedTuple):
    """Where a stop string stands in a text. The match that ends first sorts first."""

    end: int
    start: int
    string: str


class Detokenizer:
    """One answer's text.

    A token's text depends on its neighbours, so each new token is decoded in a short window of the tokens before it.
    """

    def __init__(self, tokenizer: Any, prompt_token_ids: Sequence[int], params: SamplingParams) -> None:
        self._tokenizer = tokenizer
        self._params = params
        self._stop_strings = list(params.stop or ())
        self._text = ""
        self._finished = False
        self._window = self._prompt_context(prompt_token_ids)
        self._num_read_tokens = len(self._window)  # the window's tokens whose text has all been read
        self._num_read_chars = len(self._decode(self._window))  # the characters of its text that have been read

    @property
    def text(self) -> str:
        """While the answer runs, this leaves out an ending that could grow into a stop string."""
        if self._finished or self._params.include_stop_str_in_output:
            return self._text
        num_held_chars = 0
        for stop in self._stop_strings:
            for length in range(num_held_chars + 1, len(stop)):
                if self._text.endswith(stop[:length]):
                    num_held_chars = length
        return self._text[: len(self._text) - num_held_chars]

    def add(self, token_id: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any. The text is then cut there."""
        self._window.append(token_id)
        window_text = self._decode(self._window)
        new_text = window_text.rstrip(INCOMPLETE)[self._num_read_chars :]
        if not new_text:
            return None
        self._text += new_text
        self._num_read_chars += len(new_text)
        if self._num_read_chars == len(window_text):  # no character is half done, so the window can move on
            self._window = self._window[self._num_read_tokens :]
            self._num_read_tokens = len(self._window)
            self._num_read_chars = len(self._decode(self._window))
        return self._cut_at_stop_string(len(new_text)) if may_stop else None

    def add_at_once(self, token_ids: list[int]) -> bool:
        """Adds any number of tokens with three decodes.

        Returns False, and changes nothing, where adding them one by one could give another text.
        """
        # If the last two tokens are whole characters, adding one by one would leave the last alone in the window.
        last_texts = [self._decode([token_id]) for token_id in token_ids[-2:]]
        if len(last_texts) < 2 or not all(last_texts) or INCOMPLETE in "".join(last_texts):
            return False
        window_text = self._decode(self._window + token_ids)
        if INCOMPLETE in window_text:
            return False
        new_text = window_text[self._num_read_chars :]
        if any(stop in self._text[-len(stop) :] + new_text for stop in self._stop_strings):
            return False
        self._text += new_text
        self._window = token_ids[-1:]
        self._num_read_tokens = 1
        self._num_read_chars = len(last_texts[-1])
        return True

    def finish(self) -> None:
        """Bytes that never became a character come out as U+FFFD, as they do when the whole answer is decoded."""
        if not self._finished:
            self._text += self._decode(self._window)[self._num_read_chars :]
            self._finished = True

    def _prompt_context(self, prompt_token_ids: Sequence[int]) -> list[int]:
        """The tokens of the prompt's last whole characters, or a tokenizer would drop the answer's first space."""
        for length in range(1, MAX_CONTEXT_TOKENS + 1):
            ending = list(prompt_token_ids[-length:])
            text = self._decode(ending)
            if text and INCOMPLETE not in text:
                return ending
        return []

    def _cut_at_stop_string(self, num_new_chars: int) -> str | None:
        """Only a match that ends among the new characters counts."""
        matches = []
        for stop in self._stop_strings:
            earliest = max(len(self._text) - num_new_chars - len(stop) + 1, 0)
            start = self._text.find(stop, earliest)
            if start >= 0:
                matches.append(StopMatch(end=start + len(stop), start=start, string=stop))
        if not matches:
            return None
        first = min(matches)
        length = first.end if self._params.include_stop_str_in_output else first.start
        self._text = self._text[:length]
        self._finished = True
        return first.string

    def _decode(self, token_ids: list[int]) -> str:
        skip = bool(self._params.skip_special_tokens)
        return self._tokenizer.decode(token_ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def token_decoder(tokenizer: Any) -> Callable[[int], str]:
    """Returns a function that gives one token's text, as it reads in the middle of a text.

    SentencePiece drops the space of a token that comes first, so the token is decoded behind a letter.
    """
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    prefix_ids = tokenizer.encode("a", add_special_tokens=False)
    prefix_length = len(decode(prefix_ids))

    @cache
    def decode_token(token_id: int) -> str:
        return decode([*prefix_ids, token_id])[prefix_length:]

    return decode_token
