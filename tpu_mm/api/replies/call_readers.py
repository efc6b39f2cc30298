"""Reads the tool calls that a model wrote in its family's own syntax.

A reader gets the whole text between a call's markers. It raises ValueError unless all of that is well formed.
transformers' readers are not used, because they take a call that is cut off, and strip a string's indentation.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tpu_mm.api.tools import NAME_PATTERN, Tool

MAX_SUBSCHEMAS = 64  # that are looked at for one parameter's types. A $ref may lead in a circle
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}

XML_FUNCTION = re.compile(rf"\s*<function=({NAME_PATTERN})>(.*)</function>\s*", re.DOTALL)
GLM_FUNCTION = re.compile(rf"\s*({NAME_PATTERN})(.*)", re.DOTALL)
GEMMA_FUNCTION = re.compile(rf"\s*call:({NAME_PATTERN})\s*(\{{.*)", re.DOTALL)
MISTRAL_FUNCTION = re.compile(rf"\s*({NAME_PATTERN})\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(\{{.*)", re.DOTALL)
GEMMA_QUOTE = '<|"|>'
JSON_STRING_OR_BARE_KEY = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<=[{,])\s*+(?P<key>[^{}\[\],:"]++):')


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


Tools = Mapping[str, Tool]
CallReader = Callable[[str, Tools], list[Call]]


def read_json(text: str, tools: Tools) -> list[Call]:
    """{"name": "f", "arguments": {"a": 1}}, or a list of those. Llama calls the arguments "parameters"."""
    value = _load_json(text)
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry, dict) or entry.keys() - {"name", "arguments", "parameters", "type", "id"}:
            raise ValueError("it is no call")
        arguments = entry.get("arguments", entry.get("parameters", {}))
        calls.append(_call(entry.get("name"), _load_json(arguments) if isinstance(arguments, str) else arguments))
    return calls


def read_mistral(text: str, tools: Tools) -> list[Call]:
    """f[ARGS]{"a": 1}, or with an older tokenizer a list in JSON."""
    if match := MISTRAL_FUNCTION.fullmatch(text):
        return [_call(match[1], _load_json(match[2]))]
    return read_json(text, tools)


def read_xml(text: str, tools: Tools) -> list[Call]:
    """<function=f><parameter=a>1</parameter></function>, with a line break on each side of a value."""
    name, body = _match(XML_FUNCTION, text)
    arguments = {}
    for key, value in _split_arguments(body, opener="<parameter=", middle=r">", closer="</parameter>"):
        arguments[key] = _typed(value.removeprefix("\n").removesuffix("\n"), key, tools.get(name))
    return [_call(name, arguments)]


def read_glm(text: str, tools: Tools) -> list[Call]:
    """f<arg_key>a</arg_key><arg_value>1</arg_value>"""
    name, body = _match(GLM_FUNCTION, text)
    pairs = _split_arguments(body, opener="<arg_key>", middle=r"</arg_key>\s*<arg_value>", closer="</arg_value>")
    return [_call(name, {key: _typed(value, key, tools.get(name)) for key, value in pairs})]


def read_gemma(text: str, tools: Tools) -> list[Call]:
    """call:f{a:<|"|>text<|"|>,b:1}, which is JSON with bare keys, and with strings that have no escapes."""
    name, body = _match(GEMMA_FUNCTION, text)
    pieces = body.split(GEMMA_QUOTE)
    if len(pieces) % 2 == 0:
        raise ValueError("a string has no end")
    pieces[0::2] = [JSON_STRING_OR_BARE_KEY.sub(_quote_key, piece) for piece in pieces[0::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return [_call(name, _load_json("".join(pieces)))]


def read_python(text: str, tools: Tools) -> list[Call]:
    """[f(a=1), g(b="text")]. Nothing is run: each value must be a literal."""
    calls = []
    try:
        for node in getattr(ast.parse(text, mode="eval").body, "elts", ()):
            call = node.right if isinstance(node, ast.BinOp) else node  # Python reads get-time() as a difference
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("it is no call with named arguments")
            name = ast.unparse(node).partition("(")[0].replace(" ", "")
            calls.append(_call(name, {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}))
    except (SyntaxError, TypeError, MemoryError) as error:  # Python's parser raises the last for a deep nesting
        raise ValueError("it is no list of calls") from error
    return calls


def to_json(arguments: Any) -> str:
    """Raises for what a model can write and no response can hold: NaN, 1e999, or a lone surrogate."""
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return Call(name, to_json(arguments))


def _load_json(text: str) -> Any:
    return json.loads(text, strict=False)  # models leave line breaks in strings unescaped


def _match(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if match := pattern.fullmatch(text):
        return match.groups()
    raise ValueError("it is no call")


def _quote_key(match: re.Match[str]) -> str:
    return json.dumps(match["key"].strip()) + ":" if match["key"] else match[0]


def _split_arguments(body: str, *, opener: str, middle: str, closer: str) -> Iterator[tuple[str, ...]]:
    """Each key and its value. `middle` is the pattern between the two. A value may hold `closer`, but not `opener`."""
    before, *arguments = body.split(opener)
    if before.strip():
        raise ValueError("there is text before the first argument")
    pattern = re.compile(rf"([^<>\n]+){middle}(.*){closer}\s*", re.DOTALL)
    for argument in arguments:
        yield _match(pattern, argument)


def _typed(text: str, key: str, tool: Tool | None) -> Any:
    """These formats write 12 and "12" alike, so the schema decides. Text that fits none of its types stays text."""
    types = _parameter_types(tool.parameters, key) if tool else set()
    if types == {"string"}:
        return text
    spelling = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)  # as Jinja prints them
    with suppress(ValueError):
        value = _load_json(spelling)
        if isinstance(value, float) and value.is_integer() and "integer" in types:
            value = int(value)
        value_type = _json_type(value)
        fits = not types or value_type in types or (value_type == "integer" and "number" in types)
        if fits and value_type != "string":
            json.dumps(value, allow_nan=False)  # raises for NaN, which is a word then
            return value
    return text


def _parameter_types(parameters: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter's schema names, if any. The schema may be malformed in any way."""
    types: set[str] = set()
    schemas = [_child(_child(parameters, "properties"), key)]
    for _, schema in zip(range(MAX_SUBSCHEMAS), schemas):
        if not isinstance(schema, dict):
            continue
        types.update(name for name in _as_list(schema.get("type", [])) if isinstance(name, str))
        types.update(map(_json_type, [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))))
        if schema.get("nullable") is True:
            types.add("null")
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas.extend(_as_list(schema.get(keyword, [])))
        if str(schema.get("$ref")).startswith("#/"):
            target: Any = parameters
            for step in schema["$ref"].split("/")[1:]:
                target = _child(target, step)
            schemas.append(target)
    return types


def _json_type(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
