"""How each family marks its reasoning and its tool calls, and which family's marks a model uses."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tpu_mm.api.replies import call_readers
from tpu_mm.api.replies.call_readers import Call, CallReader, Tools
from tpu_mm.api.tools import NAME_PATTERN


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class CallFormat:
    """In its strings, NAME stands for a tool's name and ARGUMENTS for a JSON object."""

    opener: str  # if it is empty, calls can come only in place of an answer's text
    closer: str  # if it is empty, a call ends where its brackets do
    starts: tuple[str, ...]  # what follows the opener in a call, without white space
    reader: CallReader
    # What a grammar puts between the markers. Arguments that a schema binds are JSON in every format.
    constrained: str
    has_json_arguments: bool = True  # when no grammar binds the model
    separator: str | None = ""  # between two calls. None if a grammar must allow only one
    inner_markers: tuple[str, ...] = ()  # which may be special tokens, as may the opener and the closer
    lead_token: str = ""  # a special token that may come before a call

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, *self.inner_markers) if marker]

    def starts_for(self, names: Collection[str]) -> list[str]:
        return sorted({start.replace("NAME", name) for start in self.starts for name in names})

    def read(self, text: str, tools: Tools) -> list[Call]:
        """The calls in the text between the markers. None if it is malformed, or names a tool that is not there."""
        with suppress(ValueError, RecursionError):
            calls = self._read_constrained(text) or self.reader(text, tools)
            if all(call.name in tools for call in calls):
                return calls
        return []

    def _read_constrained(self, text: str) -> list[Call]:
        """The arguments stay as they were written. Read and written again, a long number could leave its schema."""
        if match := self._constrained_pattern.fullmatch(text):
            with suppress(ValueError):
                call_readers.to_json(json.loads(match["arguments"]))
                return [Call(match["name"], match["arguments"])]
        return []

    @cached_property
    def _constrained_pattern(self) -> re.Pattern[str]:
        pattern = re.escape(self.constrained)
        pattern = pattern.replace("NAME", f"(?P<name>{NAME_PATTERN})").replace("ARGUMENTS", r"(?P<arguments>\{.*\})")
        return re.compile(pattern, re.DOTALL)


THINK = ReasoningFormat("<think>", "</think>")
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

HERMES = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    starts=("{",),
    reader=call_readers.read_json,
    constrained='\n{"name": "NAME", "arguments": ARGUMENTS}\n',
    separator="\n",
)
QWEN_XML = replace(
    HERMES,
    starts=("<function=NAME>",),
    reader=call_readers.read_xml,
    constrained="\n<function=NAME>\nARGUMENTS\n</function>\n",
    has_json_arguments=False,
)
GLM = replace(
    HERMES,
    starts=("NAME",),
    reader=call_readers.read_glm,
    constrained="NAME\nARGUMENTS\n",
    has_json_arguments=False,
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GEMMA = CallFormat(
    opener="<|tool_call>",
    closer="<tool_call|>",
    starts=("call:NAME{",),
    reader=call_readers.read_gemma,
    constrained="call:NAMEARGUMENTS",
    has_json_arguments=False,
    inner_markers=(call_readers.GEMMA_QUOTE,),
)
MISTRAL = CallFormat(
    opener="[TOOL_CALLS]",
    closer="",
    starts=("NAME", "[{"),
    reader=call_readers.read_mistral,
    constrained="NAME[ARGS]ARGUMENTS",
    inner_markers=("[ARGS]", "[CALL_ID]"),
)
MISTRAL_LIST = replace(MISTRAL, constrained='[{"name": "NAME", "arguments": ARGUMENTS}]', separator=None)
LLAMA = CallFormat(
    opener="",
    closer="",
    starts=('{"name":"NAME"', '{"type":"function"'),
    reader=call_readers.read_json,
    constrained='{"name": "NAME", "parameters": ARGUMENTS}',
    separator=None,  # its template refuses a message with two calls
    lead_token="<|python_tag|>",
)
PYTHONIC = replace(
    LLAMA,
    starts=("[NAME(",),
    reader=call_readers.read_python,
    constrained="[NAME(**ARGUMENTS)]",
    has_json_arguments=False,
)

# By vLLM's names for their parsers.
CALL_FORMATS = {
    "hermes": HERMES,
    "qwen3_xml": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "glm45": GLM,
    "glm47": GLM,
    "gemma4": GEMMA,
    "mistral": MISTRAL,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "pythonic": PYTHONIC,
}
REASONING_FORMATS = {
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "glm45": THINK,
    "gemma4": GEMMA_THOUGHT,
    "mistral": MISTRAL_THINK,
}
# What gives a format away in a template's source. The first match counts, since three formats share <tool_call>.
TEMPLATE_SIGNS = {
    "<function=": QWEN_XML,
    "<arg_key>": GLM,
    "<tool_call>": HERMES,
    "<|tool_call>": GEMMA,
    "[TOOL_CALLS]": MISTRAL,
    "Environment: ipython": LLAMA,
}


def find_call_format(parser_name: str | None, template: str) -> CallFormat | None:
    """For a template that shows tools. None if it asks for calls in a way that we do not know."""
    signs = (call_format for sign, call_format in TEMPLATE_SIGNS.items() if sign in template)
    call_format = CALL_FORMATS[parser_name] if parser_name else next(signs, None)
    if call_format is MISTRAL and "[ARGS]" not in template:
        return MISTRAL_LIST
    return call_format


def find_reasoning_format(parser_name: str | None, template: str) -> ReasoningFormat | None:
    if parser_name:
        return REASONING_FORMATS[parser_name]
    known: Mapping[str, ReasoningFormat] = REASONING_FORMATS
    return next((each for each in known.values() if each.opener in template or each.closer in template), None)
