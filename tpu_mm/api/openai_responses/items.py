"""A request's `input`: its items and their parts, as a chat's messages."""

from typing import Any, Self

from pydantic import model_validator

from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.responses import Json
from tpu_mm.api.translation import Conversation, entries_of, file_part, image_part, parse_by_type, text_part

ROLES = ("user", "assistant", "system", "developer")
NO_FILES = "is not supported, since no file is stored here"


class Part(RequestModel):
    type: str
    prompt_cache_breakpoint: Any = None  # every prefix is cached

    def to_chat_part(self) -> Json:
        raise NotImplementedError


class TextPart(Part):
    text: str
    # What clients send back of an earlier response.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    def to_chat_part(self) -> Json:
        return text_part(self.text)


class RefusalPart(Part):
    refusal: str

    def to_chat_part(self) -> Json:
        return text_part(self.refusal)


class ImagePart(Part):
    image_url: str = ""
    file_id: Any = None
    detail: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.file_id:
            raise field_error("file_id", f"{NO_FILES}; use image_url")
        if not self.image_url:
            raise field_error("image_url", "is missing")
        return self

    def to_chat_part(self) -> Json:
        return image_part(self.image_url)


class FilePart(Part):
    file_data: str = ""
    file_url: str = ""
    filename: str | None = None
    file_id: Any = None
    detail: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.file_id:
            raise field_error("file_id", f"{NO_FILES}; use file_data or file_url")
        if bool(self.file_data) == bool(self.file_url):
            raise field_error("file_data", "or else file_url must be set, and not both")
        return self

    def to_chat_part(self) -> Json:
        return image_part(self.file_url) if self.file_url else file_part(self.file_data, self.filename)


class RecordingPart(Part):
    """The API has no part for video, so these have the form that a chat gives them."""

    input_audio: Any = None
    audio_url: Any = None
    video_url: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if getattr(self, self.type) is None:
            raise field_error(self.type, "is missing")
        for name in sorted(self.model_fields_set - {self.type, *Part.model_fields}):
            raise field_error(name, f"cannot be set in a part of the type {self.type}")
        return self

    def to_chat_part(self) -> Json:
        return {"type": self.type, self.type: getattr(self, self.type)}


PARTS: dict[str, type[Part]] = {
    "input_text": TextPart,
    "output_text": TextPart,
    "refusal": RefusalPart,
    "input_image": ImagePart,
    "input_file": FilePart,
    "input_audio": RecordingPart,
    "audio_url": RecordingPart,
    "video_url": RecordingPart,
}
REASONING_PARTS: dict[str, type[Part]] = {"reasoning_text": TextPart, "summary_text": TextPart}


class Item(RequestModel):
    type: str | None = None
    id: Any = None
    status: Any = None
    caller: Any = None

    def add_to(self, conversation: Conversation, path: str) -> None:
        raise NotImplementedError


class MessageItem(Item):
    role: str
    content: Any
    phase: Any = None

    def add_to(self, conversation: Conversation, path: str) -> None:
        if self.role not in ROLES:
            raise field_error(f"{path}.role", f"must be one of {', '.join(ROLES)}")
        parts = _chat_parts(f"{path}.content", self.content, PARTS)
        if self.role == "user":
            conversation.start("user", parts)
        else:
            conversation.add("assistant" if self.role == "assistant" else "system", parts)


class FunctionCallItem(Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds it

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_call(self.call_id, self.name, self.arguments)


class FunctionCallOutputItem(Item):
    call_id: str
    output: Any
    name: Any = None  # the call has it too

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_result(self.call_id, _chat_parts(f"{path}.output", self.output, PARTS))


class ReasoningItem(Item):
    content: Any = None
    summary: Any = None
    encrypted_content: Any = None  # only the service that wrote it can read it

    def add_to(self, conversation: Conversation, path: str) -> None:
        name = "content" if self.content else "summary"
        parts = _chat_parts(f"{path}.{name}", getattr(self, name) or [], REASONING_PARTS)
        conversation.add_reasoning("\n\n".join(part["text"] for part in parts))


ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionCallOutputItem,
    "reasoning": ReasoningItem,
}


def to_messages(instructions: str | None, items: Any) -> list[Json]:
    conversation = Conversation()
    if instructions:
        conversation.add("system", [text_part(instructions)])
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if items == []:
        raise field_error("input", "must have at least one item")
    for path, item in entries_of("input", items):
        if isinstance(item, dict) and item.get("type") == "item_reference":
            raise field_error(f"{path}.type", "cannot be item_reference: no item is stored here, so send it whole")
        parse_by_type(path, item, ITEMS, default_type="message").add_to(conversation, path)
    return conversation.to_messages()


def _chat_parts(path: str, content: Any, models: dict[str, type[Part]]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [parse_by_type(part_path, part, models).to_chat_part() for part_path, part in entries_of(path, content)]
