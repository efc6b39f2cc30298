"""A chat template: its turn tokens, the typed tokens that stay text, and what it would leave out.

A template skips what it does not know, such as a role or tool calls, and says nothing. So the conversation is rendered
once more with a tracer in place of each text and each call's name, and every tracer must come out.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_messages import MESSAGE_KEYS, Message, Part, refuse_unknown_keys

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


ASKER = "user"
OTHER_ROLES = ("system", "assistant", "tool")
REASONING_TAGS = {"<think>", "</think>"}  # templates write these inside a turn
TAG = re.compile(r"[<\[].+[>\]]")  # the form of a turn token that its tokenizer does not call special
CALL_ID = "call12345"  # Mistral's templates want nine characters
TRACER = re.compile(r"73049\d{8}")


def tracer(number: int) -> str:
    """A text to look for in a template's output. Digits come through every filter as they are."""
    return f"73049{number:08}"


FIRST, SECOND, HIDDEN = map(tracer, range(3))


def text_part(text: str) -> dict[str, Any]:
    """Pixtral's first template reads `content`."""
    return {"type": "text", "text": text, "content": text}


def media_part(modality: str) -> dict[str, Any]:
    """Qwen2-Audio's template tells a part by its keys."""
    return {"type": modality, modality: ""}


class Template:
    def __init__(self, source: str, tokenizer: Any) -> None:
        self.source, self._tokenizer = source, tokenizer

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)

    def attempt(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str | None:
        """None if the template refuses them, which it does with errors of every type."""
        try:
            return self.render(messages, **options)
        except Exception:
            return None

    @cached_property
    def takes_parts(self) -> bool:
        """Whether a user's content is a list of parts, and not one string."""
        if self._shows_parts(ASKER):
            return True
        if self._shows_string(ASKER):
            return False
        # No trial tells, as when the template needs a variable of the request's.
        return bool(re.search(r"""\bfor \w+ in [^%]*\bcontent\b|['"]type['"]""", self.source))

    @cached_property
    def string_roles(self) -> frozenset[str]:
        """Where a template takes parts, the roles whose text is one string all the same. In vLLM, a tool's is."""
        roles = [role for role in OTHER_ROLES if role == "tool" or not self._shows_parts(role)]
        return frozenset(filter(self._shows_string, roles))

    @cached_property
    def takes_no_parts(self) -> bool:
        """Whether content may be an empty list. Some templates look at the first part."""
        return self._trial("assistant", []) is not None

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The added tokens that it writes around text. The output tells, since a template may build them of pieces."""
        trials = [self._trial(role, self._content(role, FIRST)) for role in (ASKER, *OTHER_ROLES)]
        written = "\n".join(filter(None, trials)) or self.source
        added = self._tokenizer.added_tokens_decoder.values()
        tags = {token.content for token in added if token.special or TAG.fullmatch(token.content)}
        return frozenset(tag for tag in tags - REASONING_TAGS if tag.strip() and tag in written)

    def framed(self, modality: str, placeholder: str) -> str:
        """The placeholder with the tokens that the template puts right around it, such as <|vision_start|>."""
        written = self._trial(ASKER, [text_part(FIRST), media_part(modality), text_part(SECOND)]) or ""
        between = written.partition(FIRST)[2].rpartition(SECOND)[0]
        return next((word for word in between.split() if placeholder in word), placeholder)

    def _content(self, role: str, text: str) -> Any:
        return [text_part(text)] if self.takes_parts and role not in self.string_roles else text

    def _shows_string(self, role: str) -> bool:
        return FIRST in (self._trial(role, FIRST) or "")

    def _shows_parts(self, role: str) -> bool:
        """A template that expects a string may print the whole list, and then shows a key that it cannot know."""
        written = self._trial(role, [text_part(FIRST) | {"trial": HIDDEN}, text_part(SECOND)]) or ""
        return FIRST in written and SECOND in written and HIDDEN not in written

    def _trial(self, role: str, content: Any) -> str | None:
        """The output for the shortest conversation that has this message, and that the template accepts."""
        for conversation in self._conversations({"role": role, "content": content}):
            written = self.attempt(conversation, add_generation_prompt=True)
            if written is not None:
                return written
        return None

    def _conversations(self, message: dict[str, Any]) -> list[list[dict[str, Any]]]:
        if message["role"] == ASKER:
            return [[message]]
        question = {"role": ASKER, "content": [text_part("Hi")] if self.takes_parts else "Hi"}
        if message["role"] == "system":
            return [[message, question]]
        if message["role"] == "assistant":
            return [[question, message, question]]
        call = {"id": CALL_ID, "type": "function", "function": {"name": "look", "arguments": {}}}
        result = message | {"tool_call_id": CALL_ID}
        answers = [{"role": "assistant", "content": content} for content in ("Hi", [text_part("Hi")])]
        answers += [answer | {"tool_calls": [call]} for answer in answers]
        return [[question, answer, result] for answer in answers]


def refuse_omissions(
    messages: list[Message],
    template: Template,
    for_template: Callable[[Message], dict[str, Any]],
    options: Mapping[str, Any],
) -> None:
    traced: dict[str, str] = {}  # what each tracer stands for
    conversation = []
    for number, message in enumerate(messages, 1):
        named = [key for key in message.fields if str(key) in template.source]
        refuse_unknown_keys(message.fields, [*MESSAGE_KEYS, *named], f"message {number}")
        conversation.append(for_template(_traced(message, f"message {number} ({message.role})", traced)))
    written = template.attempt(conversation, **options)
    if written is None:  # it insists on certain words
        return
    shown = set(TRACER.findall(written))
    for text, what in traced.items():
        if text not in shown:
            raise RequestError(f"the chat template leaves out {what}; remove that, or give another --chat-template")


def _traced(message: Message, where: str, traced: dict[str, str]) -> Message:
    def trace(what: str) -> str:
        text = tracer(len(traced))
        traced[text] = f"{what} of {where}"
        return text

    parts = []
    for number, part in enumerate(message.parts, 1):
        if part.kind == "text" and part.value.strip():
            part = Part("text", trace(f"part {number}" if len(message.parts) > 1 else "the text"))
        parts.append(part)
    calls = []
    for call in message.tool_calls:
        name, arguments = trace("the tool_calls"), call["function"]["arguments"]
        if isinstance(arguments, Mapping):  # some templates show only these
            arguments = {**arguments, name: name}
        calls.append({**call, "function": {"name": name, "arguments": arguments}})
    return message._replace(parts=parts, tool_calls=calls)
