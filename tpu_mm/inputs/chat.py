"""OpenAI-style messages -> token ids and images."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from tpu_mm.config.file import read_text
from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError
from tpu_mm.inputs.urls import read_url

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGE_PARTS = ("image_url", "image_pil", "image", "input_image")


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


def question(text: str, images: Sequence[Any]) -> list[dict[str, Any]]:
    """A conversation of one message: the images, then the text."""
    parts = [*({"type": "image_pil", "image_pil": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def load_template(given: str) -> str:
    """From a file's path, or from the template itself."""
    if not isinstance(given, str):
        raise RequestError(f"chat_template must be a string, not {type(given).__name__}")
    return given if "{" in given else read_text(os.path.expanduser(given), "chat template")


class ChatRenderer:
    def __init__(self, processor: Any, config: Config) -> None:
        self._processor, self._config = processor, config
        self._tokenizer = getattr(processor, "tokenizer", processor)
        own = processor.chat_template or self._tokenizer.chat_template
        own = own.get("default") if isinstance(own, dict) else own
        self.template: str | None = load_template(config.chat_template) if config.chat_template else own
        self._image_token = getattr(processor, "image_token", None) if processor is not self._tokenizer else None
        names = ("image_token", "video_token", "audio_token")
        placeholders = [re.escape(token) for name in names if (token := getattr(processor, name, None))]
        self._typed_placeholder = re.compile("|".join(placeholders) or "(?!)")

    def render(self, chat: Chat) -> tuple[str, list[int], list[Any]]:
        """The text, its token ids with one placeholder for each image, and the images."""
        template = load_template(chat.template) if chat.template else self.template
        if not template:
            raise RequestError("this model has no chat template; give one with --chat-template")
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise RequestError("messages must be a list of one or more messages")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        # A template that never asks for a part's type expects each message as one string.
        asks_types = bool(self._image_token and re.search(r"""['"]type['"]|\.type\b""", template))
        if (takes_parts := {"auto": asks_types, "openai": True, "string": False}.get(chat.content_format)) is None:
            raise RequestError("chat_template_content_format must be auto, openai or string")
        images: list[Any] = []
        messages = [self._message(each, n, images, takes_parts) for n, each in enumerate(chat.messages, 1)]
        images = [self._download(x, n, chat) if isinstance(x, str) else x for n, x in enumerate(images, 1)]
        try:
            marked = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **self._mark(dict(chat.template_kwargs or {})),
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the chat template failed on these messages: {error}") from error
        marked.encode()  # the tokenizer's own error for a lone surrogate names no cause
        token_ids = encode_marked_chat(self._tokenizer, marked)
        # As in transformers: a processor starts a chat with BOS, if its tokenizer would, and a tokenizer does not.
        bos = [self._tokenizer.bos_token_id]
        if self._image_token and token_ids[:1] != bos and self._tokenizer.encode("")[:1] == bos:
            token_ids = bos + token_ids
        return mark_control_tokens(marked, re.compile("(?!)")), token_ids, images  # marking nothing strips the marks

    def _download(self, url: str, number: int, chat: Chat) -> bytes:
        if url not in chat.downloads:
            chat.downloads[url] = read_url(url, f"image {number}", self._config)
        return chat.downloads[url]

    def _mark(self, typed: Any) -> Any:
        """So that typed text that spells a placeholder is encoded as text."""
        return mark_control_tokens(typed, self._typed_placeholder)

    def _message(self, message: Any, number: int, images: list[Any], takes_parts: bool) -> dict[str, Any]:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise RequestError(f"message {number} must be a dict whose role is one of {', '.join(ROLES)}")
        content = message.get("content") or ""
        if not isinstance(content, str | list | tuple):
            raise RequestError(f"the content of message {number} must be a string or a list of parts")
        parts: list[dict[str, Any]] = []
        for part in [content] if isinstance(content, str) else content:
            if (text := self._text(part, number, images)) is None:
                parts.append({"type": "image"})
            elif parts and "text" in parts[-1]:  # joined first: two parts could spell a placeholder between them
                parts[-1]["text"] += text if takes_parts else "\n" + text
            else:
                parts.append({"type": "text", "text": text})
        parts = self._mark(parts)
        joined = parts if takes_parts else "\n".join(part.get("text", self._image_token) for part in parts)
        rest = self._mark({name: value for name, value in message.items() if name != "content"})
        return rest | {"role": "system" if message["role"] == "developer" else message["role"], "content": joined}

    def _text(self, part: Any, number: int, images: list[Any]) -> str | None:
        """A part's text, or None once its image is added to `images`."""
        if isinstance(part, str):
            return part
        if not isinstance(part, Mapping):
            raise RequestError(f"each part of message {number} must be a dict with a type")
        kind = part.get("type") or next(iter(part), None)
        if kind in ("text", "input_text"):
            if not isinstance(part.get("text"), str):
                raise RequestError(f"a text part of message {number} has no text")
            return part["text"]
        if kind not in IMAGE_PARTS:
            raise RequestError(
                f"message {number} has a part of type {kind}; text, image_url and image_pil are supported"
            )
        if not self._image_token:
            raise RequestError(f"message {number} has an image, but this model takes only text")
        source = next((part[name] for name in (*IMAGE_PARTS, "url") if name in part), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        if source is None:
            raise RequestError(f"an image part of message {number} has no image or url")
        images.append(source)
        return None
