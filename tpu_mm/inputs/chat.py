"""OpenAI-style messages -> a prompt's text and its media."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat

from tpu_mm.config.file import read_text
from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_messages import Message, Part, read_message
from tpu_mm.inputs.chat_template import (
    Template,
    any_of,
    mark,
    mark_parts,
    media_part,
    refuse_omissions,
    text_part,
    unmarked,
)
from tpu_mm.inputs.fetch import read_url
from tpu_mm.inputs.multimodal import refusal
from tpu_mm.inputs.placeholders import Text
from tpu_mm.loader.checkpoint import Checkpoint

# These hold other people's words, which must not open or close a turn.
UNTRUSTED_ROLES = ("user", "tool")
UNTRUSTED_VARIABLES = ("tools", "documents")
KEPT_TEMPLATES = 16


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
        own = checkpoint.processor.chat_template or self._tokenizer.chat_template or checkpoint.hf_adapter.template
        own = own.get("default") if isinstance(own, dict) else own
        self.template: str | None = load_template(config.chat_template) if config.chat_template else own
        self._template_of = lru_cache(KEPT_TEMPLATES)(partial(Template, tokenizer=self._tokenizer))
        self._may_take_parts = checkpoint.hf_adapter.template_takes_parts
        # As in transformers: a processor starts a chat with BOS, if its tokenizer would, and a tokenizer does not.
        bos, special = [self._tokenizer.bos_token_id], placeholders and checkpoint.hf_adapter.adds_special_tokens
        self._start = bos if special and self._tokenizer.encode("")[:1] == bos else []

        # The model was trained on its own template, so that one's tokens keep their power under any other.
        added = self._tokenizer.added_tokens_decoder
        self._turn_tokens = {added[token].content for token in (*bos, *checkpoint.eos_token_ids) if token in added}
        self._framed = dict(placeholders)
        if own:
            trained = self._template_of(own)
            self._turn_tokens |= trained.turn_tokens
            self._framed = {kind: trained.framed(kind, token) for kind, token in placeholders.items()}

    def render(self, chat: Chat) -> tuple[str, Text, dict[str, list[Any]]]:
        """The text to show, the text to encode, with one placeholder for each item, and each modality's sources."""
        source = load_template(chat.template) if chat.template else self.template
        if not source:
            raise RequestError("this model has no chat template; give one with --chat-template")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        if chat.content_format not in ("auto", "openai", "string"):
            raise RequestError("chat_template_content_format must be auto, openai or string")
        messages = self._read(chat)
        marked = self._write(chat, messages, self._template_of(source))
        marked.encode()  # the tokenizer's own error for a lone surrogate names no cause
        media = _sources(messages)
        for kind, sources in media.items():
            sources[:] = [self._download(x, f"{kind} {n}", chat) for n, x in enumerate(sources, 1)]
        return unmarked(marked), Text(marked, self._encode), media

    def sources(self, chat: Chat) -> dict[str, list[Any]]:
        """Each modality's URLs and media, in order. Nothing is fetched."""
        return _sources(self._read(chat))

    def _read(self, chat: Chat) -> list[Message]:
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise RequestError("messages must be a list of one or more messages")
        messages = [read_message(given, f"message {number}") for number, given in enumerate(chat.messages, 1)]
        for number, message in enumerate(messages, 1):
            for part in message.parts:
                if part.kind != "text" and part.kind not in self._placeholders:
                    raise RequestError(f"message {number} has {refusal(part.kind, self._placeholders)}")
        return messages

    def _write(self, chat: Chat, messages: list[Message], template: Template) -> str:
        """The template's output, with marks on the typed tokens that must stay text."""
        as_parts = chat.content_format == "openai"
        if chat.content_format == "auto":
            as_parts = self._may_take_parts and template.takes_parts
        for_template = partial(self._for_template, template=template, as_parts=as_parts)
        placeholders = any_of(self._placeholders.values())
        controls = any_of({*self._placeholders.values(), *self._turn_tokens, *template.turn_tokens})
        ending = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            variables = {
                name: mark(value, controls if name in UNTRUSTED_VARIABLES else placeholders)
                for name, value in (chat.template_kwargs or {}).items()
            }
            conversation = [for_template(_marked(message, placeholders, controls)) for message in messages]
            written = template.render(conversation, **ending, **variables)
        except Exception as error:  # a template raises errors of every type for messages that it does not expect
            raise RequestError(f"the chat template failed on these messages: {unmarked(str(error)[:300])}") from error
        refuse_omissions(messages, template, for_template, ending | variables)
        return written

    def _for_template(self, message: Message, template: Template, as_parts: bool) -> dict[str, Any]:
        """The message as vLLM hands it to a template."""
        only_text = all(part.kind == "text" for part in message.parts)
        content: str | list[dict[str, Any]]
        if not as_parts or (only_text and message.role in template.string_roles):
            content = self._as_string(message.parts)
        elif message.parts or template.takes_no_parts:
            content = [self._as_part(part, template) for part in message.parts]
        else:
            content = [text_part("")]
        calls = {"tool_calls": message.tool_calls} if message.tool_calls else {}
        return {"role": message.role, "content": content, **calls, **message.fields}

    def _as_string(self, parts: list[Part]) -> str:
        """A line for each item, modality by modality, and then one for each text."""
        counts = Counter(part.kind for part in parts if part.kind != "text")
        media = [self._framed[kind] for kind in counts.elements()]
        texts = [part.value for part in parts if part.kind == "text" and part.value]
        return "\n".join(media + texts)

    def _as_part(self, part: Part, template: Template) -> dict[str, Any]:
        """A template that knows only images gets other placeholders as text."""
        if part.kind == "text":
            return text_part(part.value)
        if part.kind == "image" or part.kind in template.source:
            return media_part(part.kind)
        return text_part(self._framed[part.kind])

    def _encode(self, marked: str) -> list[int]:
        try:
            token_ids = encode_marked_chat(self._tokenizer, marked)
        except ValueError as error:
            raise RequestError(f"a message spells a control token that cannot stay text: {error}") from error
        return token_ids if token_ids[:1] == self._start else self._start + token_ids

    def _download(self, source: Any, name: str, chat: Chat) -> Any:
        if not isinstance(source, str):
            return source
        if source not in chat.downloads:
            chat.downloads[source] = read_url(source, name, self._config)
        return chat.downloads[source]


def _sources(messages: list[Message]) -> dict[str, list[Any]]:
    media: dict[str, list[Any]] = {}
    for message in messages:
        for part in message.parts:
            if part.kind != "text":
                media.setdefault(part.kind, []).append(part.value)
    return media


def _marked(message: Message, placeholders: re.Pattern[str], controls: re.Pattern[str]) -> Message:
    """A typed placeholder always stays text. So does a turn's token, unless the system or the assistant says it."""
    tokens = controls if message.role in UNTRUSTED_ROLES else placeholders
    texts = iter(mark_parts([part.value for part in message.parts if part.kind == "text"], tokens))
    parts = [Part("text", next(texts)) if part.kind == "text" else part for part in message.parts]
    return Message(message.role, parts, mark(message.tool_calls, controls), mark(message.fields, tokens))
