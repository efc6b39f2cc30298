"""What the APIs that are translated into a chat completion share: the conversation, and errors in their own terms."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from pydantic import SkipValidation

from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.protocol import CommonSamplingFields, OpenAIRequest
from tpu_mm.api.responses import Json
from tpu_mm.errors import RequestError

AnyModel = TypeVar("AnyModel", bound=RequestModel)


class ChatOptions(CommonSamplingFields):
    """The fields that go to the chat request under their own names. It checks them. Most are vLLM's additions."""

    stream: SkipValidation[bool | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None
    mm_processor_kwargs: SkipValidation[dict[str, Any] | None] = None
    cache_salt: SkipValidation[str | None] = None
    priority: SkipValidation[int | None] = None


class TranslatedRequest(OpenAIRequest):
    """A request of another API."""

    # A pattern for the path of a chat request's field -> this API's path for it. They apply in order.
    own_paths: ClassVar[Mapping[str, str]] = {}

    def to_chat_body(self) -> Json:
        """Raises an ApiError for a field that it cannot translate."""
        raise NotImplementedError

    @classmethod
    @contextmanager
    def naming_own_fields(cls) -> Iterator[None]:
        """An error about a field of the chat request comes out with the name that the client used."""
        try:
            yield
        except (ApiError, RequestError) as error:
            path = error.param or ""
            for pattern, replacement in cls.own_paths.items():
                path = re.sub(pattern, replacement, path)
            if path == (error.param or ""):
                raise
            raise _with_path(as_api_error(error), path) from None


def chat_options(request: ChatOptions) -> Json:
    return {name: getattr(request, name) for name in ChatOptions.model_fields}


class Conversation:
    """Builds a chat's messages. Templates want one system message, and an assistant's whole turn in one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def to_messages(self) -> list[Json]:
        """Each text of a system message becomes a paragraph, since a template may join parts with nothing between."""
        for message in self._messages:
            if message["role"] == "system" and all(part["type"] == "text" for part in message["content"]):
                message["content"] = [text_part("\n\n".join(part["text"] for part in message["content"]))]
        return self._messages

    def add(self, role: str, parts: list[Json]) -> None:
        """Adds to the last message if it has this role."""
        self._turn_of(role)["content"] += parts

    def start(self, role: str, parts: list[Json]) -> None:
        self._messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        message = self._turn_of("assistant")
        if text and "reasoning" in message:  # a second thought starts a turn of its own
            self.start("assistant", [])
        if text:
            self._messages[-1]["reasoning"] = text

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _turn_of(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self.start(role, [])
        return self._messages[-1]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    """It may be a document too."""
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(data: str, name: str | None) -> Json:
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A template writes the tool out as JSON, so what is not given must not come as a null."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def parse_at(path: str, value: Any, model: type[AnyModel]) -> AnyModel:
    """Parses an object within a body. `path` is its place there, such as "input[2]"."""
    if not isinstance(value, dict):
        raise field_error(path, "must be an object")
    try:
        return model.parse(value)
    except ApiError as error:
        raise _with_path(error, f"{path}.{error.param}") from None


def parse_by_type(
    path: str, value: Any, models: Mapping[str, type[AnyModel]], default_type: str | None = None
) -> AnyModel:
    """Parses an object whose field `type` says which model it has."""
    if not isinstance(value, dict):
        raise field_error(path, "must be an object")
    name = value.get("type") or default_type
    if not isinstance(name, str) or name not in models:
        *others, last = models
        choices = f"{', '.join(others)} or {last}" if others else last
        raise field_error(f"{path}.type", f"must be {choices}; no other is supported here")
    return parse_at(path, value, models[name])


def entries_of(path: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Each entry of a list that may also be given as a string, with its path."""
    if not isinstance(values, list):
        raise field_error(path, "must be a string or a list")
    for index, value in enumerate(values):
        yield f"{path}[{index}]", value


def _with_path(error: ApiError, path: str) -> ApiError:
    old_path = re.compile(rf"(?<=the field ){re.escape(error.param or '')}|^{re.escape(error.param or '')}")
    message, summary = (old_path.sub(lambda _: path, text, count=1) for text in (str(error), error.summary))
    return ApiError(error.status, message, code=error.code, param=path, summary=summary)
