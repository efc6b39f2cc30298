"""Keeps the tokens that a message spells out as text, with the marks that transformers' encode_marked_chat reads."""

import bisect
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

NOTHING = re.compile("(?!)")
# The marks around a token that must stay text. One of them alone keeps the text on its two sides apart.
START, END = mark_control_tokens("x", re.compile("x")).split("x")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else NOTHING


def mark(value: Any, tokens: re.Pattern[str]) -> Any:
    """In every string, and in keys too, since a template prints a tool call's arguments whole."""
    if isinstance(value, Mapping):
        return {mark(key, tokens): mark(each, tokens) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [mark(each, tokens) for each in value]
    return mark_control_tokens(value, tokens)


def mark_parts(texts: Sequence[str], tokens: re.Pattern[str]) -> list[str]:
    """Also where several texts spell a token between them, once a template has trimmed and joined them."""
    marked = [mark(text, tokens) for text in texts]
    trimmed = [text.strip() for text in marked]
    ends = list(itertools.accumulate(map(len, trimmed)))
    for match in tokens.finditer("".join(trimmed)):
        first = bisect.bisect_right(ends, match.start())
        if ends[first] < match.end():
            words = marked[first].rstrip()
            marked[first] = words + END + marked[first][len(words) :]
    return marked


def unmarked(text: str) -> str:
    return mark_control_tokens(text, NOTHING)
