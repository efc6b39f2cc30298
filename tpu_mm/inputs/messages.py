"""An OpenAI-style message, checked and brought into one form."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_mm.errors import RequestError
from tpu_mm.inputs.parts import Part, read_part

ROLES = ("system", "developer", "user", "assistant", "tool")

# With what clients send back of an earlier reply, and their hints to other servers' caches.
MESSAGE_KEYS = ["role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal", "annotations"]
MESSAGE_KEYS += ["parsed", "reasoning", "reasoning_content", "provider_specific_fields", "cache_control"]


class Message(NamedTuple):
    role: str
    parts: list[Part]
    tool_calls: list[dict[str, Any]]  # each has a function, whose arguments are decoded
    fields: dict[str, Any]  # its other keys, such as name


def read_message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in ROLES:
        raise RequestError(f"{where} must be a dict whose role is one of {', '.join(ROLES)}")
    fields = {key: value for key, value in given.items() if value is not None}
    role = fields.pop("role")
    if fields.pop("function_call", None):
        raise RequestError(f"the function_call of {where} is not supported; use tool_calls")

    content = fields.pop("content", [])
    if not isinstance(content, str | list | tuple):
        raise RequestError(f"the content of {where} must be a string or a list of parts")
    listed: list[Any] = [content] if isinstance(content, str) else list(content)
    if refusal := fields.pop("refusal", None):  # what the assistant said in place of an answer
        listed.append({"type": "refusal", "refusal": refusal})
    parts = [read_part(part, where) for part in listed]

    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"the tool_calls of {where} must be a list")
    tool_calls = [_read_call(call, f"tool call {number} of {where}") for number, call in enumerate(calls, 1)]
    return Message("system" if role == "developer" else role, parts, tool_calls, fields)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    if hasattr(call, "model_dump"):  # as OpenAI's client returns it
        call = call.model_dump()
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must be a dict whose function has a name")
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # templates expect a dict, and encode it themselves
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the arguments of {where} are not JSON: {error}") from error
    return {**call, "function": {**function, "arguments": {} if arguments is None else arguments}}
