"""Fits a conversation with tools to its template: as plain text if it knows none, or with the ids that it wants."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from tpu_mm.errors import RequestError
from tpu_mm.inputs.chat_messages import Message, Part

# The calls are in Hermes's format, which is the one that most models have seen.
TOOLS_AS_TEXT = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{its arguments}}}}
</tool_call>

"""
SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


def read_tools(tools: Any) -> list[Mapping[str, Any]]:
    """As in transformers, a Python function with type hints and a docstring may stand for its schema."""
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
        raise RequestError("tools must be a list of dicts or functions", param="tools")
    try:
        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
        _to_json(schemas)
    except (DocstringParsingException, TypeHintParsingException, TypeError, ValueError) as error:
        raise RequestError(f"tools cannot be written as JSON: {error}", param="tools") from error
    return schemas


def describe_tools(messages: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Puts the tools before the first text of a user's. Not every template has a system role."""
    listing = "\n".join(_to_json(tool.get("function", tool)) for tool in tools)
    description = TOOLS_AS_TEXT.format(tools=listing)
    for index, message in enumerate(messages):
        if message.role == "user":
            described = message._replace(parts=_prefixed(description, message.parts))
            return [*messages[:index], described, *messages[index + 1 :]]
    return [*messages, Message("user", [Part("text", description.rstrip())], tool_calls=[], fields={})]


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and results the user's.

    Results in a row share a message, with any user's that follows, since some templates need the roles to alternate.
    """
    rewritten: list[Message] = []
    follows_result = False
    for message in messages:
        parts = message.parts
        if message.tool_calls:
            calls = "\n".join(map(_call_as_text, message.tool_calls))
            parts = _suffixed(parts, f"\n{calls}" if any(part.value for part in parts) else calls)
        if message.role == "tool":
            parts = _suffixed(_prefixed("<tool_response>\n", parts), "\n</tool_response>")
        role = "user" if message.role == "tool" else message.role
        if follows_result and role == "user":
            parts = _on_the_next_line(rewritten.pop().parts, parts)
        fields = {} if message.role == "tool" else message.fields
        rewritten.append(Message(role, parts, tool_calls=[], fields=fields))
        follows_result = message.role == "tool"
    return rewritten


def with_short_call_ids(message: Message) -> Message:
    """Mistral's templates refuse an id that is not nine letters or digits."""
    tool_calls = [call | {"id": _short_call_id(call.get("id"))} for call in message.tool_calls]
    fields = message.fields
    if "tool_call_id" in fields:
        fields = fields | {"tool_call_id": _short_call_id(fields["tool_call_id"])}
    return message._replace(tool_calls=tool_calls, fields=fields)


def _short_call_id(call_id: Any) -> str:
    if isinstance(call_id, str) and SHORT_CALL_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


def _call_as_text(call: dict[str, Any]) -> str:
    function = {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}
    return f"<tool_call>\n{_to_json(function)}\n</tool_call>"


def _prefixed(text: str, parts: list[Part]) -> list[Part]:
    """It joins a text that is there, since some templates show only a message's first."""
    if parts and parts[0].kind == "text":
        return [Part("text", text + parts[0].value), *parts[1:]]
    return [Part("text", text), *parts]


def _suffixed(parts: list[Part], text: str) -> list[Part]:
    if parts and parts[-1].kind == "text":
        return [*parts[:-1], Part("text", parts[-1].value + text)]
    return [*parts, Part("text", text)]


def _on_the_next_line(result: list[Part], parts: list[Part]) -> list[Part]:
    """A result ends in text."""
    return [*result[:-1], *_prefixed(f"{result[-1].value}\n", parts)]


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
