"""Logprobs in the three shapes that responses have: a chat's, a text completion's, and vLLM's for a prompt."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from tpu_mm.engine.detokenizer import INCOMPLETE, token_decoder
from tpu_mm.engine.input_config import InputConfig
from tpu_mm.errors import RequestError
from tpu_mm.outputs import Logprob, PromptLogprobs

MIN_LOGPROB = -9999.0  # JSON has no infinity

Candidates = Mapping[int, Logprob]  # for one position: its own token and the likeliest ones


class TokenReader:
    """What single tokens spell."""

    def __init__(self, input_config: InputConfig) -> None:
        self.text = token_decoder(input_config.checkpoint.tokenizer)
        self._grammar_tokenizer = None
        with suppress(RequestError):  # llguidance cannot read it. A request for structured output is told why
            self._grammar_tokenizer = input_config.grammars.tokenizer

    def to_bytes(self, token_id: int) -> bytes:
        """Only llguidance's tokenizer knows the bytes of a token that holds part of a character."""
        text = self.text(token_id)
        if INCOMPLETE in text and self._grammar_tokenizer:
            return self._grammar_tokenizer.decode_bytes([token_id])
        return text.encode()

    def num_chars(self, token_id: int) -> int:
        """The characters that start in it."""
        text = self.text(token_id)
        if INCOMPLETE not in text:
            return len(text)
        return sum(not 0x80 <= byte < 0xC0 for byte in self.to_bytes(token_id))


class Run(NamedTuple):
    """Tokens in a row, of a text completion."""

    token_ids: Sequence[int]
    logprobs: Sequence[Candidates | None]
    end: int  # the offset in the choice's text after the last of them


def chat_logprobs(
    token_ids: Sequence[int], logprobs: Sequence[Candidates], *, num_top: int, tokens: TokenReader
) -> dict[str, Any]:
    def describe(token_id: int, logprob: Logprob) -> dict[str, Any]:
        return {"token": tokens.text(token_id), "logprob": _finite(logprob), "bytes": list(tokens.to_bytes(token_id))}

    content = []
    for token_id, candidates in zip(token_ids, logprobs):
        entry = describe(token_id, candidates[token_id])
        entry["top_logprobs"] = [describe(top_id, candidates[top_id]) for top_id in _likeliest(candidates, num_top)]
        content.append(entry)
    return {"content": content, "refusal": None}


def completion_logprobs(runs: Sequence[Run], *, num_top: int, tokens: TokenReader) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for run in runs:
        columns["text_offset"] += _text_offsets(run, tokens)
        for token_id, candidates in zip(run.token_ids, run.logprobs):
            columns["tokens"].append(tokens.text(token_id))
            columns["token_logprobs"].append(_finite(candidates[token_id]) if candidates else None)
            columns["top_logprobs"].append(_by_text(token_id, candidates, num_top, tokens) if candidates else None)
    return columns


def prompt_logprobs(token_ids: Sequence[int], logprobs: PromptLogprobs, *, num_top: int) -> list[dict[str, Any] | None]:
    def by_id(token_id: int, candidates: Candidates) -> dict[str, Any]:
        shown = {shown_id: candidates[shown_id] for shown_id in [token_id, *_likeliest(candidates, num_top)]}
        return {str(shown_id): vars(logprob) | {"logprob": _finite(logprob)} for shown_id, logprob in shown.items()}

    return [by_id(token_id, candidates) if candidates else None for token_id, candidates in zip(token_ids, logprobs)]


def _by_text(token_id: int, candidates: Candidates, num_top: int, tokens: TokenReader) -> dict[str, float]:
    """Of several tokens with the same text the likeliest stays, since lm-eval looks for the largest value here."""
    by_text: dict[str, float] = {}
    for shown_id in [*_likeliest(candidates, num_top), token_id]:
        by_text.setdefault(tokens.text(shown_id), _finite(candidates[shown_id]))
    return by_text


def _text_offsets(run: Run, tokens: TokenReader) -> list[int]:
    """They are counted from the end, because a prompt may start with tokens that its text lacks, such as BOS."""
    lengths_to_end = list(accumulate(map(tokens.num_chars, reversed(run.token_ids))))
    return [max(run.end - length, 0) for length in reversed(lengths_to_end)]


def _likeliest(candidates: Candidates, num_top: int) -> list[int]:
    return sorted(candidates, key=lambda token_id: candidates[token_id].rank)[:num_top]


def _finite(logprob: Logprob) -> float:
    return max(MIN_LOGPROB, logprob.logprob)
