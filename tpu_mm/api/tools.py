"""A request's `tools` and `tool_choice`, checked."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tpu_mm.api.fields import field_error, refuse_unknown_fields

MAX_TOOLS = 512
NAME_PATTERN = r"[A-Za-z0-9_.:/-]{1,128}"  # no format needs to escape such a name


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # the JSON schema of an object
    is_strict: bool


class ToolChoice(NamedTuple):
    """What an answer may call."""

    mode: Literal["none", "auto", "required"]
    tools: Mapping[str, Tool]  # by name. Empty if the mode is none
    allows_several_calls: bool = False

    @property
    def binds_arguments(self) -> bool:
        """Whether a grammar must hold any call to its schema."""
        return self.mode == "required" or any(tool.is_strict for tool in self.tools.values())


NO_TOOLS = ToolChoice("none", {})


def read_tool_choice(tools: Sequence[Any], choice: Any, parallel_tool_calls: bool) -> ToolChoice:
    """A named tool is one call that is required, of the only tool."""
    by_name = _read_tools(tools)
    if choice == "none" or (choice == "auto" and not tools):
        return NO_TOOLS
    is_object = isinstance(choice, dict) and choice.get("type") in ("function", "allowed_tools")
    if not (is_object or choice in ("auto", "required")):
        raise field_error("tool_choice", "must be none, auto, required, or an object of type function or allowed_tools")
    if not tools:
        raise field_error("tool_choice", "asks for a call, but the request has no tools")
    if not is_object:
        return ToolChoice(choice, by_name, parallel_tool_calls)
    if choice["type"] == "function":
        tool = _find_tool(choice, by_name, "tool_choice")
        return ToolChoice("required", {tool.name: tool})
    return _read_allowed_tools(choice, by_name, parallel_tool_calls)


def for_template(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A checked tool, without the nulls and the hints for servers that a template would write into the prompt."""
    function = {key: value for key, value in entry["function"].items() if value is not None and key != "strict"}
    return {"type": "function", "function": function}


def _read_tools(tools: Sequence[Any]) -> dict[str, Tool]:
    if len(tools) > MAX_TOOLS:
        raise field_error("tools", f"may have at most {MAX_TOOLS} entries")
    by_name: dict[str, Tool] = {}
    for index, entry in enumerate(tools):
        tool = _read_tool(entry, f"tools[{index}]")
        if tool.name in by_name:
            raise field_error(f"tools[{index}].function.name", "is that of an earlier tool")
        by_name[tool.name] = tool
    return by_name


def _read_tool(entry: Any, path: str) -> Tool:
    function = _read_function(entry, path, known=("name", "description", "parameters", "strict"))
    path += ".function"
    if not re.fullmatch(NAME_PATTERN, function["name"]):
        raise field_error(f"{path}.name", "must have 1 to 128 letters, digits or any of _ - . : /")
    if not isinstance(function.get("description"), str | None):
        raise field_error(f"{path}.description", "must be a string")
    if not isinstance(function.get("strict"), bool | None):
        raise field_error(f"{path}.strict", "must be true or false")
    parameters = function.get("parameters")
    if parameters is None or parameters == {}:  # it takes no arguments
        parameters = {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise field_error(f"{path}.parameters", "must be the JSON schema of an object")
    return Tool(function["name"], {"type": "object"} | parameters, is_strict=bool(function.get("strict")))


def _read_allowed_tools(choice: dict[str, Any], tools: Mapping[str, Tool], parallel_tool_calls: bool) -> ToolChoice:
    path = "tool_choice.allowed_tools"
    refuse_unknown_fields(choice, ("type", "allowed_tools"), "tool_choice.")
    allowed = _read_object(choice.get("allowed_tools"), path, known=("mode", "tools"))
    if allowed.get("mode") not in ("auto", "required"):
        raise field_error(f"{path}.mode", "must be auto or required")
    entries = allowed.get("tools")
    if not isinstance(entries, list) or not entries:
        raise field_error(f"{path}.tools", "must be a list of one or more tools")
    found = [_find_tool(entry, tools, f"{path}.tools[{index}]") for index, entry in enumerate(entries)]
    return ToolChoice(allowed["mode"], {tool.name: tool for tool in found}, parallel_tool_calls)


def _find_tool(entry: Any, tools: Mapping[str, Tool], path: str) -> Tool:
    name = _read_function(entry, path, known=("name",))["name"]
    if name not in tools:
        raise field_error(f"{path}.function.name", "is not the name of one of the tools")
    return tools[name]


def _read_function(entry: Any, path: str, known: Sequence[str]) -> dict[str, Any]:
    """The inner object of {"type": "function", "function": {"name": ...}}."""
    if isinstance(entry, dict) and entry.get("type") not in ("function", None):
        raise field_error(f"{path}.type", "must be function")
    entry = _read_object(entry, path, known=("type", "function", "cache_control"))
    function = _read_object(entry.get("function"), f"{path}.function", known)
    if not isinstance(function.get("name"), str):
        raise field_error(f"{path}.function.name", "must be a string")
    return function


def _read_object(value: Any, path: str, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise field_error(path, "is missing" if value is None else "must be an object")
    refuse_unknown_fields(value, known, f"{path}.")
    return value
