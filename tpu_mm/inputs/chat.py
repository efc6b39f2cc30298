"""OpenAI-style messages -> a prompt's text and its media."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import encode_marked_chat

from tpu_mm.config.options import Config
from tpu_mm.config.sources import read_text
from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_messages import Message, Part, read_message
from tpu_mm.inputs.chat_template import (
    ChatTemplate,
    CheckpointTemplate,
    UserTemplate,
    mark,
    mark_parts,
    media_part,
    refuse_omissions,
    remove_marks,
    text_part,
    token_pattern,
)
from tpu_mm.inputs.chat_tools import calls_as_text, describe_tools, read_tools, with_short_call_ids
from tpu_mm.inputs.documents import PageSplitter
from tpu_mm.inputs.encoder_decoder import TRANSCRIPTION
from tpu_mm.inputs.fetch import read_url
from tpu_mm.inputs.multimodal import describe_unsupported
from tpu_mm.inputs.placeholders import PromptText
from tpu_mm.loader.checkpoint import Checkpoint

# These hold other people's words, which must not open or close a turn.
UNTRUSTED_ROLES = ("user", "tool")
UNTRUSTED_VARIABLES = ("tools", "documents")
MAX_CACHED_TEMPLATES = 16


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
    tools: Sequence[Any] = ()  # if the template knows none, they go into the messages
    may_call_tools: bool = True  # if not, a template that knows no tools leaves them out
    # Each URL's bytes. The server fills this in beforehand, and a large batch prepares a chat twice.
    downloads: dict[str, bytes] = field(default_factory=dict)


class RenderedChat(NamedTuple):
    display_text: str  # what an output shows as its prompt
    text: PromptText  # the same with its marks. It has one placeholder for each item
    sources: dict[str, list[Any]]  # by modality, with each URL replaced by its bytes


class ChatRenderer:
    """Applies the chat template. `placeholders` has the token of each modality that the model takes."""

    def __init__(self, checkpoint: Checkpoint, placeholders: Mapping[str, str], config: Config) -> None:
        self._tokenizer = checkpoint.tokenizer
        self._placeholders = placeholders
        self._config = config
        self._only_transcribes = checkpoint.family.is_encoder_decoder
        adapter = checkpoint.hf_adapter

        # `template` is the source of the one that a chat gets unless it brings its own.
        self.template = _checkpoint_template_source(checkpoint)
        self._checkpoint_template: CheckpointTemplate | None = None
        if self.template:
            self._checkpoint_template = CheckpointTemplate(self.template, self._tokenizer, adapter.template_takes_parts)
        if config.chat_template:
            self.template = load_template(config.chat_template)
        self._user_template = lru_cache(MAX_CACHED_TEMPLATES)(partial(UserTemplate, tokenizer=self._tokenizer))
        # Such a model, as Ultravox, was trained with its placeholders in the string, and so takes any template's there.
        self._has_media_in_strings = bool(placeholders) and not adapter.template_takes_parts

        # As in transformers, a processor starts a chat with BOS if its tokenizer would, and a bare tokenizer does not.
        bos_token_id = self._tokenizer.bos_token_id
        self._start_ids: list[int] = []
        if placeholders and adapter.adds_special_tokens and self._tokenizer.encode("")[:1] == [bos_token_id]:
            self._start_ids = [bos_token_id]

        added_tokens = self._tokenizer.added_tokens_decoder
        boundary_ids = {bos_token_id, *checkpoint.eos_token_ids} & added_tokens.keys()
        self._bos_and_eos_tokens = {added_tokens[token_id].content for token_id in boundary_ids}

        # The model was trained on its own template, so a placeholder keeps that one's wrapping under any other.
        self._wrapped_placeholders = dict(placeholders)
        if self._checkpoint_template:
            for modality, token in placeholders.items():
                self._wrapped_placeholders[modality] = self._checkpoint_template.wrapped_placeholder(modality, token)

    def render(self, chat: Chat) -> RenderedChat:
        template_source = self._template_source(chat)
        messages = self._with_media_read(self._read_messages(chat), chat)
        marked_text = self._apply_template(chat, messages, template_source)
        marked_text.encode()  # raises for a lone surrogate, for which the tokenizer's own error names no cause
        return RenderedChat(remove_marks(marked_text), PromptText(marked_text, self._encode), _media_sources(messages))

    def preview(self, chat: Chat) -> str:
        """The prompt's text, but with one placeholder for a whole document. No media is read."""
        template_source = self._template_source(chat)
        return remove_marks(self._apply_template(chat, self._read_messages(chat), template_source))

    def sources(self, chat: Chat) -> dict[str, list[Any]]:
        """Each modality's URLs and media, in order. Nothing is fetched, so a document counts as one image."""
        self._check_model()
        return _media_sources(self._read_messages(chat))

    def template_shows_tools(self) -> bool:
        """Whether the template that a chat gets by default tells the model of its tools."""
        return bool(self.template) and self._template_of(str(self.template), self._checkpoint_template).shows_tools

    def _template_source(self, chat: Chat) -> str:
        """It also checks the options that say how to apply the template."""
        self._check_model()
        template_source = load_template(chat.template) if chat.template else self.template
        if not template_source:
            raise RequestError("this model has no chat template; give one with --chat-template")
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        if chat.content_format not in ("auto", "openai", "string"):
            raise RequestError("chat_template_content_format must be auto, openai or string")
        return template_source

    def _template_of(self, source: str, checkpoint_template: CheckpointTemplate | None) -> ChatTemplate:
        if checkpoint_template and source == checkpoint_template.source:
            return checkpoint_template
        return self._user_template(source)

    def _with_media_read(self, messages: list[Message], chat: Chat) -> list[Message]:
        """Each URL becomes its bytes, and each document an image for each of its pages."""
        splitter = PageSplitter(self._config)
        counts: Counter[str] = Counter()

        def read(part: Part) -> list[Part]:
            if part.kind == "text":
                return [part]
            counts[part.kind] += 1
            name = f"{part.kind} {counts[part.kind]}"
            url = part.value if isinstance(part.value, str) else None
            source = part.value if url is None else self._download(url, name, chat)
            sources = splitter.split(source, name, address=url or "") if part.kind == "image" else [source]
            return [Part(part.kind, source) for source in sources]

        return [message._replace(parts=[new for part in message.parts for new in read(part)]) for message in messages]

    def _check_model(self) -> None:
        if self._only_transcribes:
            raise RequestError(f"this model transcribes speech, and takes no chat; {TRANSCRIPTION}")

    def _read_messages(self, chat: Chat) -> list[Message]:
        if not isinstance(chat.messages, list | tuple) or not chat.messages:
            raise RequestError("messages must be a list of one or more messages")
        messages = [read_message(message, f"message {number}") for number, message in enumerate(chat.messages, 1)]
        for number, message in enumerate(messages, 1):
            for part in message.parts:
                if part.kind != "text" and part.kind not in self._placeholders:
                    raise RequestError(f"message {number} has {describe_unsupported(part.kind, self._placeholders)}")
        return messages

    def _apply_template(self, chat: Chat, messages: list[Message], template_source: str) -> str:
        """The template's output, with marks on the typed tokens that must stay text."""
        variables = {**(self._config.default_chat_template_kwargs or {}), **(chat.template_kwargs or {})}
        if chat.tools:
            variables["tools"] = read_tools(chat.tools)
        checkpoint_template = self._checkpoint_template.for_request(variables) if self._checkpoint_template else None
        template = self._template_of(template_source, checkpoint_template)
        writes_tools_as_text = bool(chat.tools) and not template.shows_tools
        if writes_tools_as_text:
            tools = variables.pop("tools")
            messages = describe_tools(messages, tools) if chat.may_call_tools else messages
        elif "[TOOL_CALLS]" in template_source:
            messages = [with_short_call_ids(message) for message in messages]
        format_message = partial(self._format_message, template=template, as_parts=self._gives_parts(chat, template))

        turn_tokens = self._bos_and_eos_tokens | template.turn_tokens
        if checkpoint_template:  # the model obeys the tokens that it was trained on under any template
            turn_tokens |= checkpoint_template.turn_tokens
        placeholders = token_pattern(self._placeholders.values())
        control_tokens = token_pattern({*self._placeholders.values(), *turn_tokens})

        try:
            marked_variables = {
                name: mark(value, control_tokens if name in UNTRUSTED_VARIABLES else placeholders)
                for name, value in variables.items()
            }
            options = dict(
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **marked_variables,
            )
            marked_messages = [_mark_message(message, placeholders, control_tokens) for message in messages]
            if writes_tools_as_text:  # after the marks, because a call's arguments are trusted less than its message
                marked_messages = calls_as_text(marked_messages)
                messages = calls_as_text(messages)
            conversation = [format_message(message) for message in marked_messages]
            output = template.render(conversation, options)
        except Exception as error:  # a template raises errors of every type for messages that it does not expect
            cause = remove_marks(str(error)[:300])
            raise RequestError(f"the chat template failed on these messages: {cause}") from error
        refuse_omissions(messages, template, format_message=format_message, options=options)
        required = ["documents", "tools"] if chat.may_call_tools else ["documents"]
        for name in required:
            if options.get(name) and template.try_render(conversation, options | {name: None}) == output:
                raise RequestError(f"the chat template leaves out {name}; remove them, or give another --chat-template")
        return output

    def _gives_parts(self, chat: Chat, template: ChatTemplate) -> bool:
        """Whether a message's content goes to the template as a list of parts, and not as one string."""
        for content_format in (chat.content_format, self._config.chat_template_content_format):
            if content_format != "auto":
                return content_format == "openai"
        if self._has_media_in_strings and isinstance(template, UserTemplate):
            return False
        return template.takes_parts

    def _format_message(self, message: Message, template: ChatTemplate, as_parts: bool) -> dict[str, Any]:
        """The message as vLLM hands it to a template."""
        is_only_text = all(part.kind == "text" for part in message.parts)
        content: str | list[dict[str, Any]]
        if not as_parts or (is_only_text and message.role in template.string_roles):
            content = self._format_as_string(message.parts)
        elif message.parts or template.takes_empty_list:
            content = [self._format_part(part, template) for part in message.parts]
        else:
            content = [text_part("")]
        formatted: dict[str, Any] = {"role": message.role, "content": content}
        if message.tool_calls:
            formatted["tool_calls"] = message.tool_calls
        return formatted | message.fields

    def _format_as_string(self, parts: list[Part]) -> str:
        """A line for each item, modality by modality, and then one for each text."""
        item_counts = Counter(part.kind for part in parts if part.kind != "text")
        placeholders = [self._wrapped_placeholders[modality] for modality in item_counts.elements()]
        texts = [part.value for part in parts if part.kind == "text" and part.value]
        return "\n".join(placeholders + texts)

    def _format_part(self, part: Part, template: ChatTemplate) -> dict[str, Any]:
        """A template that knows only images gets other modalities' placeholders as text."""
        if part.kind == "text":
            return text_part(part.value)
        if part.kind == "image" or template.writes_placeholder(part.kind, self._placeholders[part.kind]):
            return media_part(part.kind)
        return text_part(self._wrapped_placeholders[part.kind])

    def _encode(self, marked_text: str) -> list[int]:
        try:
            token_ids = encode_marked_chat(self._tokenizer, marked_text)
        except ValueError as error:
            raise RequestError(f"a message spells a control token that cannot stay text: {error}") from error
        if token_ids[:1] == self._start_ids:  # the template has written BOS
            return token_ids
        return self._start_ids + token_ids

    def _download(self, url: str, name: str, chat: Chat) -> bytes:
        if url not in chat.downloads:
            chat.downloads[url] = read_url(url, name, self._config)
        return chat.downloads[url]


def question(text: str, media: Sequence[tuple[str, Any]], system: str | None = None) -> list[dict[str, Any]]:
    """A conversation with one message of a user's: each modality and source, then the text."""
    parts = [{"type": modality, modality: source} for modality, source in media]
    parts.append({"type": "text", "text": text})
    instructions = [] if system is None else [{"role": "system", "content": system}]
    return [*instructions, {"role": "user", "content": parts}]


def load_template(template_or_path: str) -> str:
    if not isinstance(template_or_path, str):
        raise RequestError(f"chat_template must be a string, not {type(template_or_path).__name__}")
    if "{" in template_or_path:
        return template_or_path
    return read_text(os.path.expanduser(template_or_path), "chat template")


def _checkpoint_template_source(checkpoint: Checkpoint) -> str | None:
    source = checkpoint.processor.chat_template or checkpoint.tokenizer.chat_template or checkpoint.hf_adapter.template
    if isinstance(source, dict):  # the checkpoint has several, by name
        return source.get("default")
    return source


def _media_sources(messages: list[Message]) -> dict[str, list[Any]]:
    sources: dict[str, list[Any]] = {}
    for message in messages:
        for part in message.parts:
            if part.kind != "text":
                sources.setdefault(part.kind, []).append(part.value)
    return sources


def _mark_message(message: Message, placeholders: re.Pattern[str], control_tokens: re.Pattern[str]) -> Message:
    """A typed placeholder always stays text. So does a turn token, unless the system or the assistant says it."""
    tokens = control_tokens if message.role in UNTRUSTED_ROLES else placeholders
    texts = [part.value for part in message.parts if part.kind == "text"]
    marked_texts = iter(mark_parts(texts, tokens))
    return Message(
        role=message.role,
        parts=[Part("text", next(marked_texts)) if part.kind == "text" else part for part in message.parts],
        tool_calls=mark(message.tool_calls, control_tokens),
        fields=mark(message.fields, tokens),
    )
