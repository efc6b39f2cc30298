"""A chat's answer, taken apart into reasoning, text and tool calls. Every route that answers a chat reads these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpu_mm.outputs import Logprob


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call of one of the request's tools."""

    id: str
    name: str
    arguments: str  # a JSON object


ReplyPart = Reasoning | Text | ToolCall


@dataclass(slots=True)
class ChatDelta:
    """What one step, or several, added to an answer."""

    index: int
    parts: list[ReplyPart]  # in the order written. Reasoning comes before all else, and no text is empty
    token_ids: list[int]  # the text of the latest may be held back, while it could be the start of a call
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    stop_reason: int | str | None

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


class Usage(NamedTuple):
    """Numbers of tokens, over all of a request's prompts and answers."""

    prompt_tokens: int
    cached_tokens: int  # among the prompts'
    completion_tokens: int
    reasoning_tokens: int  # among the answers'


def join_chat_deltas(deltas: Sequence[ChatDelta]) -> ChatDelta:
    """One answer's deltas, as a single delta."""
    last = deltas[-1]
    logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return replace(
        last,
        parts=[part for delta in deltas for part in delta.parts],
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=None if last.logprobs is None else logprobs,
    )
