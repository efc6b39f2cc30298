"""OpenAI-style messages and their parts, checked and brought into one form.

`where` is always what an error calls the thing that is being read, such as "message 2".
"""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.image import IMAGE_EMBEDS

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGE_KEYS = [
    "role",
    "content",
    "name",
    "tool_calls",
    "tool_call_id",
    "function_call",
    "refusal",
    # What clients send back of an earlier reply, and their hints to other servers' caches.
    "annotations",
    "parsed",
    "reasoning",
    "reasoning_content",
    "provider_specific_fields",
    "cache_control",
]

# A type of part -> its modality. Each type is also a key that may hold the media.
MEDIA_TYPES = {
    "image_url": "image",
    "image_pil": "image",
    "image": "image",
    "input_image": "image",
    IMAGE_EMBEDS: "image",
    "file": "image",  # a document, which is an image for each page, or a plain image
    "video_url": "video",
    "video": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio": "audio",
}
# A type of part -> the key that holds its text.
TEXT_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
CONTENT_KEYS = ("text", "refusal", "url", *MEDIA_TYPES)
PART_KEYS = ("type", *CONTENT_KEYS, "detail", "uuid", "cache_control")

# The formats of input_audio that have no header to tell them by -> their MIME types.
RAW_AUDIO_TYPES = {"pcm16": "audio/pcm;rate=24000", "g711_ulaw": "audio/basic", "g711_alaw": "audio/pcma"}
NO_UUIDS = "a uuid does not stand for cached media here, so send the media with every request"


class Part(NamedTuple):
    kind: str  # "text", or a modality
    value: Any  # the text, a URL, or the media itself


class Message(NamedTuple):
    role: str
    parts: list[Part]
    tool_calls: list[dict[str, Any]]  # each has a function, whose arguments are decoded
    fields: dict[str, Any]  # its other keys, such as name


def read_message(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise RequestError(f"{where} must be a dict whose role is one of {', '.join(ROLES)}")
    fields = {key: value for key, value in message.items() if value is not None}
    role = fields.pop("role")
    if role == "developer":
        role = "system"
    if fields.pop("function_call", None):
        raise RequestError(f"the function_call of {where} is not supported; use tool_calls")
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):  # a template reads one or the other
        fields.update(reasoning=reasoning, reasoning_content=reasoning)

    content = fields.pop("content", [])
    if not isinstance(content, str | list | tuple):
        raise RequestError(f"the content of {where} must be a string or a list of parts")
    raw_parts: list[Any] = [content] if isinstance(content, str) else list(content)
    if refusal := fields.pop("refusal", None):  # what the assistant said in place of an answer
        raw_parts.append({"type": "refusal", "refusal": refusal})
    parts = [read_part(part, where) for part in raw_parts]

    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"the tool_calls of {where} must be a list")
    tool_calls = [_read_tool_call(call, f"tool call {number} of {where}") for number, call in enumerate(calls, 1)]
    return Message(role=role, parts=parts, tool_calls=tool_calls, fields=fields)


def read_part(part: Any, where: str) -> Part:
    if isinstance(part, str):
        return Part("text", part)
    if not isinstance(part, Mapping):
        raise RequestError(f"each part of {where} must be a dict with a type")
    filled_keys = [key for key in CONTENT_KEYS if not _is_blank(part.get(key))]
    # A part with no type is known by the key that holds its content, or else by its first.
    first_key = next(iter(filled_keys or part), None)
    part_type = str(part.get("type") or first_key)
    if part_type not in MEDIA_TYPES and part_type not in TEXT_TYPES:
        raise RequestError(
            f"{where} has a part of type {part_type[:40]}; text, image_url, image_pil, image_embeds, video_url, "
            "audio_url, input_audio and file are supported"
        )
    refuse_unknown_keys(part, PART_KEYS, f"a part of {where}")
    if len(filled_keys) > 1:
        raise RequestError(
            f"a part of {where} has both {filled_keys[0]} and {filled_keys[1]}; give each a part of its own"
        )
    if part_type in MEDIA_TYPES:
        return Part(MEDIA_TYPES[part_type], _read_source(part, part_type, where))
    text_key = TEXT_TYPES[part_type]
    has_other_content = any(key != text_key for key in filled_keys)
    if not isinstance(part.get(text_key), str) or has_other_content:
        raise RequestError(f"a text part of {where} has no {text_key}")
    return Part("text", part[text_key])


def refuse_unknown_keys(fields: Mapping[Any, Any], known_keys: Collection[str], where: str) -> None:
    """A null is the same as no key."""
    for key, value in fields.items():
        if key not in known_keys and value is not None:
            name = str(key)[:60]
            raise RequestError(f"the key {name} in {where} is unknown or not supported{suggest(name, known_keys)}")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _read_source(part: Mapping[str, Any], part_type: str, where: str) -> Any:
    """A media part's URL, or the media itself."""
    if part_type == "file":
        return _file_url(part.get("file"), f"the file of {where}")
    modality = MEDIA_TYPES[part_type]
    source_keys = [key for key in MEDIA_TYPES if MEDIA_TYPES[key] == modality] + ["url"]
    source_key = next((key for key in source_keys if not _is_blank(part.get(key))), None)
    source = part[source_key] if source_key else None
    if part_type == IMAGE_EMBEDS and source is not None:
        return source if isinstance(source, Mapping) else {IMAGE_EMBEDS: source}
    if isinstance(source, Mapping):
        if source_key == "input_audio" and "url" not in source:
            source = _audio_data_url(source, f"the input_audio of {where}")
        else:
            refuse_unknown_keys(source, ("url", "detail"), f"the {source_key} of {where}")
            source = source.get("url")
    if source is None:
        wanted = "data" if part_type == "input_audio" else modality
        hint = f"; {NO_UUIDS}" if part.get("uuid") is not None else ""
        raise RequestError(f"the {modality} part of {where} has no {wanted} or url{hint}")
    return source


def _file_url(file: Any, where: str) -> str:
    if isinstance(file, Mapping):
        if file.get("file_id") is not None:
            raise RequestError(f"{where} has a file_id, but no files are stored here; send file_data")
        refuse_unknown_keys(file, ("file_data", "filename", "detail"), where)
        data = file.get("file_data")
        if isinstance(data, str) and data:
            has_scheme = ":" in data[:16]  # base64 has no colon
            return data if has_scheme else f"data:;base64,{data}"
    raise RequestError(f"{where} must be a dict whose file_data is a URL or base64")


def _audio_data_url(input_audio: Mapping[str, Any], where: str) -> str | None:
    refuse_unknown_keys(input_audio, ("data", "format"), where)
    data = input_audio.get("data")
    if not isinstance(data, str):
        return None
    if data.startswith("data:"):
        return data
    media_type = RAW_AUDIO_TYPES.get(str(input_audio.get("format")), "")
    return f"data:{media_type};base64,{data}"


def _read_tool_call(call: Any, where: str) -> dict[str, Any]:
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
    if arguments is None:
        arguments = {}
    return {**call, "function": {**function, "arguments": arguments}}
