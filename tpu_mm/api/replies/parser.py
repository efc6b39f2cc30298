"""Takes an answer's text apart as it comes. The parts are the same wherever the text was cut into pieces."""

import re
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from tpu_mm.api.chat_deltas import Reasoning, ReplyPart, Text, ToolCall
from tpu_mm.api.replies.call_readers import Call
from tpu_mm.api.replies.formats import CallFormat, ReasoningFormat
from tpu_mm.api.tools import NO_TOOLS, ToolChoice
from tpu_mm.inputs.chat_template import token_pattern

# These two keep the work linear in the answer's length, even if a model repeats a broken call until its limit.
MAX_ENDS = 16  # the places at which one call is tried. A string in it may hold its closer
MAX_MALFORMED_CALLS = 16  # the rest of the answer is then text
START_CHARS = 256  # after an opener, that decide whether a call follows
PIECE_CHARS = 4096  # each step copies the held text, so a whole answer is taken in pieces

CALL_GAP = re.compile(r"^[\s;]+")  # Llama puts a semicolon between two calls
ESCAPE_QUOTE_OR_BRACKET = re.compile(r"""\\.?|["'{}\[\]]""", re.DOTALL)


@dataclass(frozen=True)
class ReplySyntax:
    """What to look for in a request's answers."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    choice: ToolChoice = NO_TOOLS
    calls_replace_text: bool = False  # whether an answer that has begun as text can have no call

    @cached_property
    def call_starts(self) -> list[str]:
        return self.calls.starts_for(self.choice.tools) if self.calls else []


class Region(Enum):
    START = auto()  # where reasoning may open
    REASONING = auto()
    DRAFT = auto()  # reasoning, from a call's opener on
    TEXT = auto()


class ReplyParser:
    """For one answer. It holds back what may be a marker or a call, until that is known."""

    def __init__(self, syntax: ReplySyntax, is_reasoning_open: bool = False) -> None:
        self.writer = PartWriter(syntax.choice.allows_several_calls)
        self._syntax = syntax
        self._region = Region.TEXT
        if syntax.reasoning:
            self._region = Region.REASONING if is_reasoning_open else Region.START
        self._held = ""
        self._call: OpenCall | None = None  # its opener has been taken from the held text
        self._num_malformed_calls = 0
        self._num_searched_chars = 0  # of a draft
        self._drafts_are_calls = False
        self._is_finished = False
        self._has_ended_itself = False

    def feed(self, text: str) -> list[ReplyPart]:
        for start in range(0, len(text), PIECE_CHARS):
            self._held += text[start : start + PIECE_CHARS]
            self._take_held()
        return self.writer.take_parts()

    def finish(self, text: str, has_ended_itself: bool) -> list[ReplyPart]:
        """If the model has ended the answer itself, its last call may lack the closer."""
        parts = self.feed(text)
        self._is_finished = True
        self._has_ended_itself = has_ended_itself
        self._take_held()
        self.writer.finish()
        return parts + self.writer.take_parts()

    def _take_held(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        """Returns whether another step can go on without more text."""
        if self._call:
            return self._close_call(self._call)
        if self._region is Region.START:
            return self._open_reasoning()
        if self._region is Region.DRAFT:
            return self._settle_draft()
        calls = self._syntax.calls if self._may_call() else None
        if calls and not calls.opener and self._region is Region.TEXT:
            return self._open_bare_call(calls)

        markers = [calls.opener] if calls and calls.opener else []
        if self._syntax.reasoning and self._region is Region.REASONING:
            markers.append(self._syntax.reasoning.closer)
        # Where only an answer's start can be a call, text before a marker decides.
        match = token_pattern(markers).search(self._held)
        if not match:
            self._write(len(self._held) - (0 if self._is_finished else num_unsettled_chars(self._held, markers)))
            return False
        if match.start():
            self._write(match.start())
            return True
        is_call = calls is not None and match[0] == calls.opener
        if is_call and self._region is Region.REASONING and not self._drafts_are_calls:
            self._region = Region.DRAFT
            return True
        self._held = self._held[match.end() :]
        if calls and is_call:
            self._call = OpenCall(calls, self._syntax)
        else:
            self._end_reasoning()
        return True

    def _may_call(self) -> bool:
        is_too_late = self._syntax.calls_replace_text and self.writer.has_text
        return not is_too_late and self._num_malformed_calls < MAX_MALFORMED_CALLS

    def _open_reasoning(self) -> bool:
        assert self._syntax.reasoning
        opener = self._syntax.reasoning.opener
        start = self._held.lstrip()
        if start.startswith(opener):
            self._held = start.removeprefix(opener)
            self._region = Region.REASONING
        elif self._is_finished or not opener.startswith(start):
            self._region = Region.TEXT
        return self._region is not Region.START

    def _settle_draft(self) -> bool:
        """A model may draft a call and think better of it. Qwen's also often call without closing their reasoning.

        So a call within reasoning counts only if the model ends its answer with that reasoning still open.
        """
        assert self._syntax.reasoning
        closer = self._syntax.reasoning.closer
        end = self._held.find(closer, self._num_searched_chars)
        if end < 0 and not self._is_finished:
            self._num_searched_chars = max(len(self._held) - len(closer), 0)
            return False
        self._region = Region.REASONING
        if end < 0 and self._has_ended_itself:
            self._drafts_are_calls = True
        else:
            self._write(len(self._held) if end < 0 else end)
        return True

    def _end_reasoning(self) -> None:
        if self._region is Region.REASONING:
            self._region = Region.TEXT
            self.writer.end_reasoning()

    def _open_bare_call(self, calls: CallFormat) -> bool:
        if self.writer.num_calls:
            self._held = CALL_GAP.sub("", self._held)
        self._write(len(self._held) - len(self._held.lstrip()))
        if self._held:
            self._call = OpenCall(calls, self._syntax)
        return bool(self._held)

    def _close_call(self, call: "OpenCall") -> bool:
        read = call.read(self._held, self._is_finished, self._has_ended_itself)
        if read is None:
            return False
        self._call = None
        if read.calls:
            self._end_reasoning()
            self.writer.add_calls(read.calls)
            self._held = self._held[read.end :]
            return True
        # The opener is text after all. What follows it is searched again, since a good call may come there.
        self._num_malformed_calls += call.has_started
        self._held = call.format.opener + self._held
        self._write(len(call.format.opener) or 1)
        return True

    def _write(self, num_chars: int) -> None:
        text = self._held[:num_chars]
        self._held = self._held[num_chars:]
        if self._region is Region.REASONING:
            self.writer.add_reasoning(text)
        else:
            self.writer.add_text(text)


@dataclass
class ReadCalls:
    calls: list[Call]  # none if the text is no call
    end: int = 0


class OpenCall:
    """The search for a call's end, in the text that follows its opener. It goes on where it last stopped."""

    def __init__(self, call_format: CallFormat, syntax: ReplySyntax) -> None:
        self.format = call_format
        self.has_started = False  # whether it begins as a call does, and is no mere mention of the opener
        self._syntax = syntax
        self._position = 0
        self._quote = ""  # that of the string which is open
        self._depth = 0
        self._num_ends = 0

    def read(self, text: str, is_finished: bool, has_ended_itself: bool) -> ReadCalls | None:
        """None while more text could make it a call."""
        if not self.has_started:
            start = "".join(text[:START_CHARS].split())
            self.has_started = any(map(start.startswith, self._syntax.call_starts))
            if not self.has_started:
                may_start = len(text) < START_CHARS and any(each.startswith(start) for each in self._syntax.call_starts)
                return None if may_start and not is_finished else ReadCalls([])

        tools = self._syntax.choice.tools
        for end in self._closers(text) if self.format.closer else self._last_brackets(text):
            self._num_ends += 1
            calls = self.format.read(text[:end], tools)
            if calls or self._num_ends == MAX_ENDS:
                return ReadCalls(calls, end + len(self.format.closer))
        if not is_finished:
            return None
        return ReadCalls(self.format.read(text, tools) if has_ended_itself else [], len(text))

    def _closers(self, text: str) -> Iterator[int]:
        closer = self.format.closer
        while (start := text.find(closer, self._position)) >= 0:
            self._position = start + len(closer)
            yield start
        self._position = max(self._position, len(text) - len(closer))

    def _last_brackets(self, text: str) -> Iterator[int]:
        """The places after which no bracket is open."""
        for match in ESCAPE_QUOTE_OR_BRACKET.finditer(text, self._position):
            if match[0] == "\\":  # what it escapes has not come yet
                self._position = match.start()
                return
            if self._quote:
                self._quote = "" if match[0] == self._quote else self._quote
            elif match[0] in ('"', "'"):
                self._quote = match[0]
            elif match[0] in ("{", "["):
                self._depth += 1
            elif match[0] in ("}", "]"):
                self._depth -= 1
                if self._depth == 0:
                    yield match.end()
        self._position = len(text)


class PartWriter:
    """Drops the white space that only sets the parts off. An answer that is all text stays exactly as it is."""

    def __init__(self, allows_several_calls: bool) -> None:
        self.has_reasoning = False
        self.has_text = False  # other than white space
        self.num_calls = 0
        self._allows_several_calls = allows_several_calls
        self._follows_reasoning = False
        self._space = ""  # the white space at the end, which waits for what comes after it
        self._parts: list[ReplyPart] = []

    def take_parts(self) -> list[ReplyPart]:
        parts = self._parts
        self._parts = []
        return parts

    def add_reasoning(self, text: str) -> None:
        if words := self._without_last_space(text):
            self._parts.append(Reasoning(words if self.has_reasoning else words.lstrip()))
            self.has_reasoning = True

    def end_reasoning(self) -> None:
        self._follows_reasoning = True
        self._space = ""

    def add_text(self, text: str) -> None:
        if words := self._without_last_space(text):
            self._parts.append(Text(self._without_first_line_breaks(words)))
            self.has_text = True

    def add_calls(self, calls: list[Call]) -> None:
        for call in calls:
            if self._allows_several_calls or not self.num_calls:
                self._parts.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", call.name, call.arguments))
                self.num_calls += 1

    def finish(self) -> None:
        is_in_reasoning = self.has_reasoning and not self._follows_reasoning
        if not (self.num_calls or is_in_reasoning) and (space := self._without_first_line_breaks(self._space)):
            self._parts.append(Text(space))

    def _without_last_space(self, text: str) -> str:
        text = self._space + text
        words = text.rstrip()
        self._space = text[len(words) :]
        return words

    def _without_first_line_breaks(self, text: str) -> str:
        follows_a_part = self._follows_reasoning or self.num_calls
        return text.lstrip("\n") if follows_a_part and not self.has_text else text


def num_unsettled_chars(text: str, markers: Collection[str]) -> int:
    """The length of the longest ending that could grow into one of the markers."""
    lengths = (length for marker in markers for length in range(1, len(marker)) if text.endswith(marker[:length]))
    return max(lengths, default=0)
