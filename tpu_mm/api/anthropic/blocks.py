"""A request's `system` and `messages`: their blocks, as a chat's messages."""

from typing import Any, Self

from pydantic import model_validator

from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.responses import Json
from tpu_mm.api.translation import Conversation, entries_of, image_part, parse_at, parse_by_type, text_part

FAILED_TOOL = "Error: "  # a chat has no field that marks a tool's failure, so its result starts with this


class Source(RequestModel):
    type: str


class FileSource(Source):
    def to_url(self) -> str:
        raise NotImplementedError


class Base64Source(FileSource):
    data: str
    media_type: Any = None  # a file's own first bytes say what it is

    def to_url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(FileSource):
    url: str

    def to_url(self) -> str:
        return self.url


class TextSource(Source):
    data: str
    media_type: Any = None


class ContentSource(Source):
    content: Any


FILE_SOURCES: dict[str, type[FileSource]] = {"base64": Base64Source, "url": UrlSource}
DOCUMENT_SOURCES: dict[str, type[Source]] = {**FILE_SOURCES, "text": TextSource, "content": ContentSource}


class Block(RequestModel):
    type: str
    cache_control: Any = None  # every prefix is cached

    def add_to(self, conversation: Conversation, role: str, path: str) -> None:
        conversation.add(role, self.to_parts(path))

    def to_parts(self, path: str) -> list[Json]:
        raise NotImplementedError


class TextBlock(Block):
    text: str
    # What clients send back of an earlier reply.
    citations: Any = None
    parsed_output: Any = None

    def to_parts(self, path: str) -> list[Json]:
        return [text_part(self.text)]


class ImageBlock(Block):
    source: Any

    def to_parts(self, path: str) -> list[Json]:
        return [image_part(parse_by_type(f"{path}.source", self.source, FILE_SOURCES).to_url())]


class Citations(RequestModel):
    enabled: bool = False


class DocumentBlock(Block):
    source: Any
    title: str | None = None
    context: str | None = None
    citations: Citations = Citations()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.citations.enabled:
            raise field_error("citations.enabled", "must be false: no answer cites its sources")
        return self

    def to_parts(self, path: str) -> list[Json]:
        parts = [text_part(f"{text}\n") for text in (self.title, self.context) if text]
        source = parse_by_type(f"{path}.source", self.source, DOCUMENT_SOURCES)
        if isinstance(source, TextSource):
            return [*parts, text_part(source.data)]
        if isinstance(source, ContentSource):
            return parts + _to_parts(f"{path}.source.content", source.content, TEXT_AND_IMAGES)
        assert isinstance(source, FileSource)
        return [*parts, image_part(source.to_url())]


class ToolResultBlock(Block):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False
    status: str = "completed"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.status not in ("completed", "failed"):
            raise field_error("status", "must be completed or failed")
        return self

    def add_to(self, conversation: Conversation, role: str, path: str) -> None:
        parts = _to_parts(f"{path}.content", self.content, CONTENT_BLOCKS)
        if self.is_error or self.status == "failed":
            text = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
            parts.insert(0, text_part(FAILED_TOOL + text))
        conversation.add_result(self.tool_use_id, parts)


class ToolUseBlock(Block):
    id: str
    name: str
    input: dict[Any, Any]
    caller: Any = None

    def add_to(self, conversation: Conversation, role: str, path: str) -> None:
        conversation.add_call(self.id, self.name, self.input)


class ThinkingBlock(Block):
    thinking: str
    signature: Any = None

    def add_to(self, conversation: Conversation, role: str, path: str) -> None:
        conversation.add_reasoning(self.thinking)


class RedactedThinkingBlock(Block):
    data: Any = None  # only the service that wrote it can read it

    def to_parts(self, path: str) -> list[Json]:
        return []


TEXT_BLOCKS: dict[str, type[Block]] = {"text": TextBlock}
TEXT_AND_IMAGES: dict[str, type[Block]] = {**TEXT_BLOCKS, "image": ImageBlock}
CONTENT_BLOCKS: dict[str, type[Block]] = {**TEXT_AND_IMAGES, "document": DocumentBlock}
BLOCKS_BY_ROLE: dict[str, dict[str, type[Block]]] = {
    "user": {**CONTENT_BLOCKS, "tool_result": ToolResultBlock},
    "assistant": {
        **TEXT_BLOCKS,
        "tool_use": ToolUseBlock,
        "thinking": ThinkingBlock,
        "redacted_thinking": RedactedThinkingBlock,
    },
    "system": TEXT_BLOCKS,
}


class Message(RequestModel):
    role: str
    content: Any


def to_messages(system: Any, messages: list[Any]) -> list[Json]:
    """As in Anthropic's API, messages in a row that have one role are one turn."""
    if not messages:
        raise field_error("messages", "must have at least one message")
    conversation = Conversation()
    if system not in (None, "", []):
        conversation.add("system", _to_parts("system", system, TEXT_BLOCKS))
    for path, fields in entries_of("messages", messages):
        message = parse_at(path, fields, Message)
        if message.role not in BLOCKS_BY_ROLE:
            raise field_error(f"{path}.role", f"must be one of {', '.join(BLOCKS_BY_ROLE)}")
        if isinstance(message.content, str):
            conversation.add(message.role, [text_part(message.content)])
            continue
        for block_path, block in entries_of(f"{path}.content", message.content):
            models = BLOCKS_BY_ROLE[message.role]
            parse_by_type(block_path, block, models).add_to(conversation, message.role, block_path)
    return conversation.to_messages()


def _to_parts(path: str, content: Any, models: dict[str, type[Block]]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for block_path, block in entries_of(path, content):
        parts += parse_by_type(block_path, block, models).to_parts(block_path)
    return parts
