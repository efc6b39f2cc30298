"""OpenAI-style messages -> a prompt's text and its media."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from tpu_mm.config.file import read_text
from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError
from tpu_mm.inputs.media import refusal
from tpu_mm.inputs.parts import Part, read_part
from tpu_mm.inputs.placeholders import Text
from tpu_mm.inputs.urls import read_url
from tpu_mm.models.checkpoint import Checkpoint

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    """A prompt in the form of a conversation, with `LLM.chat`'s arguments."""

    messages: Sequence[Mapping[str, Any]]
    template: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    content_format: str = "auto"
    downloads: dict[str, bytes] = field(default_factory=dict)  # by URL: a large batch prepares a chat twice


def question(text: str, media: Sequence[tuple[str, Any]]) -> list[dict[str, Any]]:
    """A conversation of one message: each modality and source, then the text."""
    parts = [*({"type": modality, modality: source} for modality, source in media), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def load_template(given: str) -> str:
    """From a file's path, or from the template itself."""
    if not isinstance(given, str):
        raise RequestError(f"chat_template must be a string, not {type(given).__name__}")
    return given if "{" in given else read_text(os.path.expanduser(given), "chat template")


class ChatRenderer:
    def __init__(self, checkpoint: Checkpoint, placeholders: Mapping[str, str], config: Config) -> None:
        self._tokenizer, self._placeholders, self._config = checkpoint.tokenizer, placeholders, config
        own = checkpoint.processor.chat_template or self._tokenizer.chat_template or checkpoint.reader.template
        own = own.get("default") if isinstance(own, dict) else own
        self.template: str | None = load_template(config.chat_template) if config.chat_template else own
        self._may_take_parts = bool(placeholders) and checkpoint.reader.template_takes_parts
        # As in transformers: a processor starts a chat with BOS, if its tokenizer would, and a tokenizer does not.
        bos, special = [self._tokenizer.bos_token_id], placeholders and checkpoint.reader.adds_special_tokens
        self._start = bos if special and self._tokenizer.encode("")[:1] == bos else []
        self._typed_placeholder = re.compile("|".join(map(re.escape, placeholders.values())) or "(?!)")

    def render(self, chat: Chat) -> tuple[str, Text, dict[str, list[Any]]]:
        """The text to show, the text to encode, with one placeholder for each item, and each modality's sources."""
        template = load_template(chat.template) if chat.template else self.template
        if not template:
            raise RequestError("this model has no chat template; give one with --chat-template")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        # A template that never asks for a part's type expects each message as one string.
        asks_types = self._may_take_parts and bool(re.search(r"""['"](type|audio_url)['"]|\.type\b""", template))
        if (takes_parts := {"auto": asks_types, "openai": True, "string": False}.get(chat.content_format)) is None:
            raise RequestError("chat_template_content_format must be auto, openai or string")
        media = self.sources(chat)
        messages = [self._message(x, self._parts(x, n), template, takes_parts) for n, x in enumerate(chat.messages, 1)]
        for kind, sources in media.items():
            sources[:] = [self._download(x, f"{kind} {n}", chat) for n, x in enumerate(sources, 1)]
        try:
            marked = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **self._mark(dict(chat.template_kwargs or {})),
            )
        except Exception as error:  # a template raises errors of every type for messages that it does not expect
            raise RequestError(f"the chat template failed on these messages: {str(error)[:300]}") from error
        marked.encode()  # the tokenizer's own error for a lone surrogate names no cause
        shown = mark_control_tokens(marked, re.compile("(?!)"))  # marking nothing strips the marks
        return shown, Text(marked, self._encode), media

    def sources(self, chat: Chat) -> dict[str, list[Any]]:
        """Each modality's URLs and media, in order. Nothing is fetched."""
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise RequestError("messages must be a list of one or more messages")
        media: dict[str, list[Any]] = {}
        for number, message in enumerate(chat.messages, 1):
            for kind, source in [part for part in self._parts(message, number) if part.kind != "text"]:
                media.setdefault(kind, []).append(source)
        return media

    def _encode(self, marked: str) -> list[int]:
        token_ids = encode_marked_chat(self._tokenizer, marked)
        return token_ids if token_ids[:1] == self._start else self._start + token_ids

    def _download(self, source: Any, name: str, chat: Chat) -> Any:
        if not isinstance(source, str):
            return source
        if source not in chat.downloads:
            chat.downloads[source] = read_url(source, name, self._config)
        return chat.downloads[source]

    def _mark(self, typed: Any) -> Any:
        """So that typed text that spells a placeholder is encoded as text."""
        return mark_control_tokens(typed, self._typed_placeholder)

    def _parts(self, message: Any, number: int) -> list[Part]:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise RequestError(f"message {number} must be a dict whose role is one of {', '.join(ROLES)}")
        content = message.get("content") or ""
        if not isinstance(content, str | list | tuple):
            raise RequestError(f"the content of message {number} must be a string or a list of parts")
        parts = [read_part(part, f"message {number}") for part in ([content] if isinstance(content, str) else content)]
        for part in [part for part in parts if part.kind not in ("text", *self._placeholders)]:
            raise RequestError(f"message {number} has {refusal(part.kind, self._placeholders)}")
        return parts

    def _message(self, message: Any, parts: list[Part], template: str, takes_parts: bool) -> dict[str, Any]:
        joined: list[Part] = []
        for kind, value in parts:
            if kind == "text" and joined and joined[-1].kind == "text":  # two could spell a placeholder between them
                value = joined.pop().value + ("" if takes_parts else "\n") + value
            joined.append(Part(kind, value))
        texts = [self._mark(value) if kind == "text" else self._placeholders[kind] for kind, value in joined]
        # Some templates that take a user's parts want a string from the other roles.
        plain = message["role"] != "user" and len(joined) == 1 and joined[0].kind == "text"
        content: Any = "\n".join(texts)
        if takes_parts and not (plain and re.search(r"\bis (not )?string\b", template)):
            content = [_for_template(part.kind, text, template) for part, text in zip(joined, texts)]
        rest = self._mark({name: value for name, value in message.items() if name != "content"})
        return rest | {"role": "system" if message["role"] == "developer" else message["role"], "content": content}


def _for_template(kind: str, text: str, template: str) -> dict[str, Any]:
    """With the keys that published templates look for. One that knows only images gets other placeholders as text."""
    if kind == "image" or (kind != "text" and kind in template):
        return {"type": kind, kind: ""}
    return {"type": "text", "text": text, "content": text}
