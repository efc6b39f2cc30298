"""A chat template, and what trial conversations show of it: the form of content that it takes, and its turn tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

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
