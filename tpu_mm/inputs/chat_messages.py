"""OpenAI-style messages and their parts, checked and brought into one form."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.image import EMBEDS

# A modality's types of part. Each is also a key that may hold the media.
TYPES = {
    "image": ("image_url", "image_pil", "image", "input_image", EMBEDS),
    "video": ("video_url", "video"),
    "audio": ("audio_url", "input_audio", "audio"),
}
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by type
CONTENT_KEYS = ("text", "refusal", "url", *(key for keys in TYPES.values() for key in keys))
PART_KEYS = ("type", *CONTENT_KEYS, "detail", "uuid", "cache_control")

# The formats of input_audio that have no header to tell them by.
RAW_AUDIO = {"pcm16": "audio/pcm;rate=24000", "g711_ulaw": "audio/basic"}
NO_UUIDS = "a uuid does not stand for cached media here, so send the media with every request"


class Part(NamedTuple):
    kind: str  # text, or a modality
    value: Any  # the text, a URL, or the media itself


def read_part(part: Any, where: str) -> Part:
    if isinstance(part, str):
        return Part("text", part)
    if not isinstance(part, Mapping):
        raise RequestError(f"each part of {where} must be a dict with a type")
    filled = [key for key in CONTENT_KEYS if not _is_blank(part.get(key))]
    kind = str(part.get("type") or next(iter(filled or part), None))
    modality = next((modality for modality, types in TYPES.items() if kind in types), None)
    if modality is None and kind not in TEXT_KEYS:
        raise RequestError(
            f"{where} has a part of type {kind[:40]}; text, image_url, image_pil, image_embeds, video_url, "
            "audio_url and input_audio are supported"
        )
    refuse_unknown_keys(part, PART_KEYS, f"a part of {where}")
    if len(filled) > 1:
        raise RequestError(f"a part of {where} has both {filled[0]} and {filled[1]}; give each a part of its own")
    if modality:
        return Part(modality, _source(part, kind, modality, where))
    key = TEXT_KEYS[kind]
    if not isinstance(part.get(key), str) or filled not in ([], [key]):
        raise RequestError(f"a text part of {where} has no {key}")
    return Part("text", part[key])


def refuse_unknown_keys(given: Mapping[Any, Any], known: Collection[str], where: str) -> None:
    """A null is the same as no key."""
    for key, value in given.items():
        if key not in known and value is not None:
            name = str(key)[:60]
            raise RequestError(f"the key {name} in {where} is unknown or not supported{suggest(name, known)}")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _source(part: Mapping[str, Any], kind: str, modality: str, where: str) -> Any:
    key = next((key for key in (*TYPES[modality], "url") if not _is_blank(part.get(key))), None)
    source = part[key] if key else None
    if kind == EMBEDS and source is not None:
        return source if isinstance(source, Mapping) else {EMBEDS: source}
    if isinstance(source, Mapping):
        if key == "input_audio" and "url" not in source:
            source = _audio_url(source, f"the input_audio of {where}")
        else:
            refuse_unknown_keys(source, ("url", "detail"), f"the {key} of {where}")
            source = source.get("url")
    if source is None:
        wanted = "data" if kind == "input_audio" else modality
        hint = f"; {NO_UUIDS}" if part.get("uuid") is not None else ""
        raise RequestError(f"the {modality} part of {where} has no {wanted} or url{hint}")
    return source


def _audio_url(audio: Mapping[str, Any], where: str) -> str | None:
    refuse_unknown_keys(audio, ("data", "format"), where)
    data = audio.get("data")
    if not isinstance(data, str):
        return None
    if data.startswith("data:"):
        return data
    media_type = RAW_AUDIO.get(str(audio.get("format")), "")
    return f"data:{media_type};base64,{data}"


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
