"""Turns the engine's deltas of one answer into a chat's."""

from collections.abc import Sequence

from tpu_mm.api.chat_deltas import ChatDelta, Reasoning, ReplyPart, Text
from tpu_mm.api.replies.parser import ReplyParser, num_unsettled_chars
from tpu_mm.api.replies.plan import ReplyPlan
from tpu_mm.inputs.chat_template import token_pattern
from tpu_mm.outputs import CompletionDelta

MAX_MARKER_CHARS = 32


class ReplyReader:
    def __init__(self, plan: ReplyPlan, prompt_token_ids: Sequence[int], include_reasoning: bool) -> None:
        self._plan = plan
        self._include_reasoning = include_reasoning
        self._parser: ReplyParser | None = None
        if plan.syntax.reasoning or plan.syntax.calls:
            prompt_ending = "".join(map(plan.decode_token, prompt_token_ids[-MAX_MARKER_CHARS:]))
            self._parser = ReplyParser(plan.syntax, plan.is_reasoning_open(prompt_ending))
        self._hidden_tokens: set[str] = set()  # those of the plan's that this answer has
        self._held = ""  # the start of one. The engine cuts a token's text while it could begin a stop string
        self._num_tokens = 0
        self._last_text = ""  # of the latest tokens
        self._num_tokens_to_closer = 0
        self._num_tokens_before_call = 0

    @property
    def num_reasoning_tokens(self) -> int:
        """Its markers count."""
        if not (self._parser and self._parser.writer.has_reasoning):
            return 0
        has_calls = self._parser.writer.num_calls
        return self._num_tokens_to_closer or (self._num_tokens_before_call if has_calls else self._num_tokens)

    def read(self, delta: CompletionDelta) -> ChatDelta:
        self._count_tokens(delta.token_ids)
        parts = self._parse(delta)
        if not self._include_reasoning:
            parts = [part for part in parts if not isinstance(part, Reasoning)]
        finish_reason = delta.finish_reason
        if finish_reason == "stop" and self._parser and self._parser.writer.num_calls:
            finish_reason = "tool_calls"
        return ChatDelta(
            index=delta.index,
            parts=parts,
            token_ids=delta.token_ids,
            logprobs=delta.logprobs,
            finish_reason=finish_reason,
            stop_reason=delta.stop_reason,
        )

    def _parse(self, delta: CompletionDelta) -> list[ReplyPart]:
        if not self._parser:
            return [Text(delta.text)] if delta.text else []
        text = self._without_hidden_tokens(delta)
        if not delta.finish_reason:
            return self._parser.feed(text)
        calls = self._plan.syntax.calls
        is_own_end = delta.stop_reason is None or bool(calls and delta.stop_reason == calls.closer)
        return self._parser.finish(text, has_ended_itself=delta.finish_reason == "stop" and is_own_end)

    def _without_hidden_tokens(self, delta: CompletionDelta) -> str:
        by_id = self._plan.hidden_tokens
        self._hidden_tokens.update(by_id[token_id] for token_id in delta.token_ids if token_id in by_id)
        if not self._hidden_tokens:
            return delta.text
        text = token_pattern(self._hidden_tokens).sub("", self._held + delta.text)
        end = len(text) - (0 if delta.finish_reason else num_unsettled_chars(text, self._hidden_tokens))
        self._held = text[end:]
        return text[:end]

    def _count_tokens(self, token_ids: list[int]) -> None:
        """The parser sees only text, and a delta may have any number of tokens."""
        syntax = self._plan.syntax
        call_opener = syntax.calls.opener if syntax.calls else ""
        for token_id in token_ids:
            if not syntax.reasoning or self._num_tokens_to_closer:
                return
            self._last_text = self._last_text[-MAX_MARKER_CHARS:] + self._plan.decode_token(token_id)
            if call_opener and not self._num_tokens_before_call and call_opener in self._last_text:
                self._num_tokens_before_call = self._num_tokens
            self._num_tokens += 1
            if syntax.reasoning.closer in self._last_text:
                self._num_tokens_to_closer = self._num_tokens
