"""The checkpoint's settings that rule tokens out by their place in an answer, or by the tokens before them."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from tpu_mm.engine.structured_output import Grammar
from tpu_mm.loader.generation_config import GenerationConfig, Tokens
from tpu_mm.sampling_params import SamplingParams


class Followers:
    """For each run of tokens, those that may not come next."""

    def __init__(self, words: Iterable[Sequence[int]] = ()) -> None:
        self._after: dict[Tokens, set[int]] = {}
        self._lengths: set[int] = set()
        for word in words:
            self.ban(word)

    def ban(self, word: Sequence[int]) -> None:
        self._after.setdefault(tuple(word[:-1]), set()).add(word[-1])
        self._lengths.add(len(word) - 1)

    def banned_after(self, tokens: Sequence[int]) -> list[int]:
        endings = [tuple(tokens[len(tokens) - length :]) for length in self._lengths if length <= len(tokens)]
        return [token for ending in endings for token in self._after.get(ending, ())]


class Bans(Grammar):
    """Gives an answer's masks as a grammar does, within those of the request's own, if it has one.

    Where the bans would leave no token that the request allows, the request wins.
    """

    def __init__(
        self,
        settings: GenerationConfig,
        params: SamplingParams,
        prompt: Sequence[int],
        max_tokens: int,
        ends: frozenset[int],
        vocab: int,
        grammar: Grammar | None,
    ) -> None:
        self._settings, self._params, self._grammar = settings, params, grammar
        self._max_tokens, self._ends, self._vocab = max_tokens, ends, vocab
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._requested = self._mask(params.allowed_token_ids) if params.allowed_token_ids else self._mask_of_all()
        self._drawable = ~self._mask(token for token, bias in (params.logit_bias or {}).items() if bias == -np.inf)
        repeats = _runs(prompt, settings.no_repeat_ngram_size)
        quotes = _runs(prompt, settings.encoder_no_repeat_ngram_size)
        self._from_start = Followers([*settings.bad_words, *repeats, *quotes])  # the copies share it
        self._from_answer = Followers()
        self.broken = False
        self.allowed = self._next_mask()

    @staticmethod
    def are_in(settings: GenerationConfig, prompt_length: int) -> bool:
        by_place = settings.begin_suppress_tokens or settings.forced_bos_token_ids or settings.forced_eos_token_ids
        by_run = settings.bad_words or settings.no_repeat_ngram_size or settings.encoder_no_repeat_ngram_size
        return bool(by_place or by_run or settings.min_new_tokens or settings.min_length > prompt_length)

    def copy(self) -> "Bans":
        twin = copy.copy(self)
        twin._tokens = list(self._tokens)
        twin._from_answer = copy.deepcopy(self._from_answer)
        twin._grammar = self._grammar.copy() if self._grammar else None
        return twin

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        size = self._settings.no_repeat_ngram_size
        if 0 < size <= len(self._tokens):
            self._from_answer.ban(self._tokens[-size:])
        if self._grammar:
            self._grammar.accept(token)
            self.broken = self._grammar.broken
        self.allowed = self._next_mask()

    def _next_mask(self) -> np.ndarray:
        drawn = len(self._tokens) - self._prompt_length
        requested = self._requested_mask(drawn)
        if forced := self._forced(drawn):
            kept = requested & self._mask(forced)
        else:
            kept = requested & ~self._mask(self._banned(drawn))
        return kept if (kept & self._drawable).any() else requested

    def _requested_mask(self, drawn: int) -> np.ndarray:
        """A mask replaces the runner's own, so it has the request's options too."""
        if self._grammar:
            assert self._grammar.allowed is not None
            return self._grammar.allowed[: len(self._requested)]
        if drawn < self._params.min_tokens:
            return self._requested & ~self._mask(self._ends.union(self._params.stop_token_ids or ()))
        return self._requested

    def _forced(self, drawn: int) -> Tokens:
        settings = self._settings
        if settings.forced_eos_token_ids and drawn == self._max_tokens - 1 and not self._params.ignore_eos:
            return settings.forced_eos_token_ids
        return settings.forced_bos_token_ids if len(self._tokens) == 1 else ()

    def _banned(self, drawn: int) -> list[int]:
        settings = self._settings
        banned = self._from_start.banned_after(self._tokens) + self._from_answer.banned_after(self._tokens)
        beginning = 1 if settings.forced_bos_token_ids and self._prompt_length == 1 else 0
        if drawn == beginning:
            banned += settings.begin_suppress_tokens
        short = drawn < settings.min_new_tokens or len(self._tokens) < settings.min_length
        if short and not (self._params.min_tokens or self._params.ignore_eos):
            banned += self._ends
        return banned

    def _mask(self, tokens: Iterable[int]) -> np.ndarray:
        """A bit for each token, as the sampler takes them."""
        ids = np.array([token for token in tokens if token < self._vocab], np.uint32)
        words = np.zeros(-(-self._vocab // 32), np.uint32)
        np.bitwise_or.at(words, ids // 32, np.uint32(1) << ids % 32)
        return words

    def _mask_of_all(self) -> np.ndarray:
        words = ~self._mask(())
        words[-1] >>= -self._vocab % 32
        return words


def _runs(tokens: Sequence[int], size: int) -> list[Sequence[int]]:
    return [tokens[start : start + size] for start in range(len(tokens) - size + 1)] if size else []
