"""The bodies of OpenAI's requests."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tpu_mm.api.errors import ApiError
from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.chat_messages import MESSAGE_KEYS, PART_KEYS
from tpu_mm.sampling_params import MAX_LOGPROBS, RULES, SamplingParams, StructuredOutputsParams

MOST_COMMAS = 2**19
KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}

# These describe the caller or its account, or tune tools that are not there.
INCIDENTAL = {"user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "parallel_tool_calls"}
INCIDENTAL |= {"prompt_cache_key", "prompt_cache_retention"}
# OpenAI's and vLLM's fields that we lack, at the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "length_penalty": 1,
    "priority": 0,
    "use_beam_search": False,
    "echo": False,
    "include_obfuscation": False,
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "suffix": "",
}


def parse_json(data: bytes | bytearray) -> Any:
    # The parser holds Python's lock, and so every stream, for a time that follows the values. Base64 has no commas.
    if sum(data.count(b",", start, start + 2**20) for start in range(0, len(data), 2**20)) > MOST_COMMAS:
        raise ApiError(400, f"the body has over {MOST_COMMAS:,} values or commas")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ApiError(400, "the body is not JSON in UTF-8, or has too deep a nesting or too long a number") from None


class Fields:
    """A null is the same as leaving a field out."""

    def __init__(self, given: Any, within: str = "", what: str = "the body") -> None:
        if not isinstance(given, Mapping):
            raise ApiError(400, f"{within or what} must be a JSON object", param=within or None)
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix, self._asked = within and f"{within}.", list[str]()

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        self._asked.append(name)
        if name in self._left and kind and type(self._left[name]) is not kind:
            raise self.fault(name, f"must be {KINDS[kind]}")
        return self._left.pop(name, default)

    def need(self, name: str, kind: type | None = None) -> Any:
        if (value := self.take(name, kind)) is None:
            raise self.fault(name, "is missing")
        return value

    def fault(self, name: str, what: str) -> ApiError:
        name = self._prefix + name[:60]
        return ApiError(400, f"the field {name} {what}", param=name)

    def allow(self, names: Iterable[str]) -> None:
        """Finish, with these taken too."""
        for name in names:
            self.take(name)
        self.finish()

    def finish(self) -> None:
        for name, value in self._left.items():
            if name not in INCIDENTAL and value != NEUTRAL.get(name):
                hint = "" if name in NEUTRAL else suggest(name[:60], self._asked)
                hint = "; use structured_outputs" if name.startswith("guided_") else hint
                raise self.fault(name, f"is unknown or not supported{hint}")


OTHERWISE = ("logprobs", "structured_outputs", "detokenize")  # a body spells these in its own way, or not at all
SAMPLING = [field.name for field in fields(SamplingParams) if field.name not in OTHERWISE]

# The step loop pays for these at every token, and every stream with it.
MOST_ANSWERS, LONGEST_STOP = 256, 256
MOST_ENTRIES = {"stop": 32, "stop_token_ids": 1024, "allowed_token_ids": 2**19, "logit_bias": 2**19}


@dataclass(frozen=True)
class Form:
    chat: bool
    stream: bool
    usage: bool  # a stream ends with it
    usage_always: bool  # each chunk has it
    token_ids: bool
    echo: bool


@dataclass(frozen=True)
class Job:
    prompts: list[Any]  # as `admit` takes them
    params: SamplingParams
    form: Form


def chat_job(body: Fields, defaults: Mapping[str, Any]) -> Job:
    chat, top = read_chat(body), body.take("top_logprobs", int, 0)
    if not 0 <= top <= MAX_LOGPROBS:
        raise body.fault("top_logprobs", f"must be from 0 to {MAX_LOGPROBS}")
    if not (wanted := body.take("logprobs", bool)) and top:
        raise body.fault("top_logprobs", "needs logprobs to be true")
    own = {"logprobs": top if wanted else None}
    if (most := body.take("max_completion_tokens", int)) is not None:
        if most < 1:
            raise body.fault("max_completion_tokens", "must be at least 1")
        own["max_tokens"] = most
    return _job(body, [chat], {"max_tokens": None, **defaults}, own, False)


def completion_job(body: Fields, defaults: Mapping[str, Any]) -> Job:
    given = body.need("prompt")
    listed = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if not all(type(each) is str or (type(each) is list and set(map(type, each)) <= {int}) for each in listed):
        raise body.fault("prompt", "must be a string, a list of token ids, or a list of either")
    if not body.take("add_special_tokens", bool, True):
        raise body.fault("add_special_tokens", "cannot be false; send the prompt's token ids")
    logprobs, echo = body.take("logprobs"), body.take("echo", bool, False)
    logprobs = None if logprobs is False else logprobs
    if echo and logprobs is not None:
        raise body.fault("echo", "is not supported beside logprobs: a prompt's tokens have none")
    prompts = [{"prompt_token_ids": each} if isinstance(each, list) else each for each in listed]
    return _job(body, prompts, {**defaults, "max_tokens": SamplingParams().max_tokens}, {"logprobs": logprobs}, echo)


def read_chat(body: Fields) -> Chat:
    messages, variables = body.need("messages", list), body.take("chat_template_kwargs", dict, {})
    _check_keys(messages)
    tools, choice = body.take("tools", list), body.take("tool_choice", default="auto")
    if choice != "none" and (tools or choice != "auto"):
        raise body.fault("tools" if tools else "tool_choice", 'is supported only with tool_choice "none"')
    if body.take("add_special_tokens", bool):
        raise body.fault("add_special_tokens", "cannot be true: the chat template adds them")
    continues = body.take("continue_final_message", bool, False)
    return Chat(
        messages,
        add_generation_prompt=body.take("add_generation_prompt", bool, not continues),
        continue_final_message=continues,
        template_kwargs=({"tools": tools} if tools else {}) | variables,
        mm_processor_kwargs=_without_nulls(body.take("mm_processor_kwargs", dict)),
    )


def _check_keys(messages: list[Any]) -> None:
    """Stricter than the library, which takes any key that the template names. The error has the field's path."""
    for number, message in enumerate(messages):
        if not isinstance(message, dict):
            continue  # the renderer names it
        own = Fields(message, f"messages[{number}]")
        if not isinstance(content := own.take("content"), str | list | None):
            raise own.fault("content", "must be a string or a list of parts")
        own.allow(MESSAGE_KEYS)
        for place, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(part, dict):
                Fields(part, f"messages[{number}].content[{place}]").allow([*PART_KEYS, str(part.get("type"))])


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None}


def _job(body: Fields, prompts: list[Any], defaults: Mapping[str, Any], own: Mapping[str, Any], echo: bool) -> Job:
    given = {name: value for name in SAMPLING if (value := body.take(name)) is not None}
    if given.get("stop") == "":  # an empty box in a form
        del given["stop"]
    for name, most in MOST_ENTRIES.items():
        if isinstance(given.get(name), list | dict) and len(given[name]) > most:
            raise body.fault(name, f"may have at most {most} entries")
    if type(n := given.get("n", 1)) is not int or n < 1 or len(prompts) * n > MOST_ANSWERS:
        raise body.fault("n", f"must be a whole number above 0; times the prompts, it may be at most {MOST_ANSWERS}")
    try:
        params = SamplingParams(**{**defaults, **given, **own}, structured_outputs=_structure(body))
    except RequestError as error:
        raise ApiError(400, str(error), param=name if (name := str(error).split()[0]) in RULES else None) from error
    if any(len(stop) > LONGEST_STOP for stop in params.stop or ()):
        raise body.fault("stop", f"may have strings of at most {LONGEST_STOP} characters")

    options = Fields(body.take("stream_options", dict, {}), "stream_options")
    usage, always = options.take("include_usage", bool, False), options.take("continuous_usage_stats", bool, False)
    stream, token_ids = body.take("stream", bool, False), body.take("return_token_ids", bool, False)
    options.finish()
    body.finish()
    return Job(prompts, params, Form(isinstance(prompts[0], Chat), stream, usage, usage and always, token_ids, echo))


def _structure(body: Fields) -> StructuredOutputsParams | None:
    vllms = body.take("structured_outputs", dict)
    wanted = Fields(body.take("response_format", dict, {"type": "text"}), "response_format")
    match wanted.need("type", str):
        case "text":
            openais = None
        case "json_object":
            openais = StructuredOutputsParams(json_object=True)
        case "json_schema":
            described = Fields(wanted.need("json_schema", dict), "response_format.json_schema")
            openais = StructuredOutputsParams(json=described.need("schema", dict))
            described.allow(["name", "description", "strict"])  # every schema is kept strictly
        case _:
            raise wanted.fault("type", "must be text, json_object or json_schema")
    wanted.finish()
    if vllms and openais:
        raise body.fault("structured_outputs", "cannot be set beside response_format")
    return StructuredOutputsParams(**vllms) if vllms else openais
