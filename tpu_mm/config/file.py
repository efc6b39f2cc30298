"""Reads a YAML or JSON config file, as editors on any system save it."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from precompile.storage import read_file
from tpu_mm.errors import OptionError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
SECRET_VALUE = re.compile(r"""((?:key|secret)["']?\s*:\s*).*""")


def read_text(path: str, what: str) -> str:
    try:
        data = read_file(path)
        text = data.decode(next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise OptionError(f"cannot read {what} {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{what} {path} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    if "\0" in text:
        raise OptionError(f"{what} {path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_config_file(path: str) -> dict[str, Any]:
    text = read_text(path, "config file")
    if not text.strip():  # as a failed download leaves it; the defaults would be another model's
        raise OptionError(f"config file {path} is empty")
    try:
        content = _parse(text)
    except ValueError as error:
        raise OptionError(f"config file {path}: {error}") from error
    if content is not None and not isinstance(content, dict):
        raise OptionError(f"config file {path} must hold options, such as 'max-model-len: 4096'")
    return content or {}


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)  # YAML would refuse JSON's tabs
    except json.JSONDecodeError as error:
        line, problem = error.lineno, f"not valid JSON: {error.msg}"
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if not text.lstrip().startswith(("{", "//")):
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = f"not valid YAML: {error.problem}"
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    # Quoted with escapes, which shows a tab or a no-break space for what it is.
    shown = SECRET_VALUE.sub(r"\1...", text.split("\n")[line - 1])[:60]
    raise ValueError(f"line {line}, {shown!r}, is {problem}")


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in content:
            raise ValueError(f"{key} is set twice")
        content[str(key)] = value
    return content


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _without_repeats((key.value, None) for key, _ in node.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        """YAML 1.1 would read 0100 as octal."""
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
