"""The grammar of a whole answer, in llguidance's Lark: free reasoning, and then calls or a structured output."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_mm.api.replies.formats import CallFormat, ReasoningFormat
from tpu_mm.api.tools import ToolChoice
from tpu_mm.engine.grammars import keyed
from tpu_mm.inputs.chat_template import token_pattern
from tpu_mm.sampling_params import StructuredOutputsParams

ANYTHING = "(?s:.*)"
NAME_CHARACTER = r"[A-Za-z0-9_.:\x2f-]"
JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |[^"{\[]+|.')


class ReplyGrammar:
    """Collects the rules for one request. Each method that gives a string gives a Lark expression.

    `special_token_ids` has the markers that llguidance takes for special tokens, which no text can match.
    """

    def __init__(self, special_token_ids: Mapping[str, int]) -> None:
        self._special_token_ids = special_token_ids
        self._special_tokens = token_pattern(special_token_ids)
        self._rules: list[str] = []
        self._subgrammars: dict[str, dict[str, Any]] = {}

    def to_params(self, start: str) -> StructuredOutputsParams:
        grammar = "\n".join([f"start: {start}", *self._rules])
        return StructuredOutputsParams(grammar=grammar, subgrammars=self._subgrammars)

    def structured(self, name: str, params: StructuredOutputsParams) -> str:
        _, params = keyed(params, cache_salt="")  # which makes text of a schema
        self._subgrammars[name] = {form: getattr(params, form) for form in params.FORMS}
        return f"@{name}"

    def reasoning(self, markers: ReasoningFormat, is_open: bool, call_opener: str) -> str:
        """No call can start in it: a model that means to call must close its reasoning first."""
        self._add_free_text("THOUGHT", without=[markers.closer, call_opener])
        rest = self._text_until("thought", "THOUGHT", markers.closer) + r" /\n{1,2}/?"
        return rest if is_open else rf'("\n"? {self._literal(markers.opener)} {rest})?'  # GLM starts with a line break

    def calls(self, call_format: CallFormat, choice: ToolChoice, beside_json: bool = False) -> str:
        """One call, or several. `beside_json` says that the answer may be a structured output instead."""
        call = f"{self._opener(call_format)} {self._add_call_bodies(call_format, choice, beside_json)}"
        if not choice.allows_several_calls or call_format.separator is None:
            return call
        return f"{call} ({self._literal(call_format.separator)} {call})*"

    def text_with_calls(self, call_format: CallFormat, choice: ToolChoice) -> str:
        """The model is free until it starts a call."""
        if not call_format.opener:
            starts = "|".join(r"\s*".join(map(_escape, start)) for start in call_format.starts_for(choice.tools))
            self._rules.append(rf"TEXT: /{ANYTHING}/ & ~/[\s;]*({starts}){ANYTHING}/")
            return f"(TEXT | {self.calls(call_format, choice)})"
        self._add_free_text("TEXT", without=[call_format.opener])
        before_call = self._text_until("before_call", "TEXT", call_format.opener)
        repeat = "*" if choice.allows_several_calls else "?"
        return f"({before_call} {self._add_call_bodies(call_format, choice)}){repeat} TEXT"

    def _opener(self, call_format: CallFormat) -> str:
        if call_format.lead_token in self._special_token_ids:
            return f"{self._literal(call_format.lead_token)}?"
        return self._literal(call_format.opener)

    def _add_call_bodies(self, call_format: CallFormat, choice: ToolChoice, beside_json: bool = False) -> str:
        """All of a call but its opener."""
        start = _as_json_lexemes if beside_json and not call_format.opener else self._literal
        before_name = call_format.constrained.partition("NAME")[0]
        before, after = call_format.constrained.split("ARGUMENTS")
        ending = self._literal(after + call_format.closer)
        alternatives = []
        free_starts = []
        for index, tool in enumerate(choice.tools.values()):
            if tool.is_strict or choice.mode == "required":
                arguments = self.structured(f"arguments_{index}", StructuredOutputsParams(json=tool.parameters))
            elif call_format.has_json_arguments:
                arguments = self.structured("any_arguments", StructuredOutputsParams(json_object=True))
            else:
                free_starts.append(start(before_name + tool.name))
                continue
            alternatives.append(f"{start(before.replace('NAME', tool.name))} {arguments} {ending}")
        if free_starts:
            alternatives.append(f"({' | '.join(free_starts)}) {self._free_arguments(call_format, choice)}")
        self._rules.append(f"call_body: {' | '.join(alternatives)}")
        return "call_body"

    def _free_arguments(self, call_format: CallFormat, choice: ToolChoice) -> str:
        """The rest of a call after its name, in the family's own syntax. It cannot become a call of a strict tool."""
        other_calls = [call_format.opener]
        if not call_format.opener:
            other_calls = [f"{tool.name}(" for tool in choice.tools.values() if tool.is_strict]
        self._add_free_text("ARGUMENTS", without=[*other_calls, call_format.closer])
        self._rules.append(f"AFTER_NAME: ARGUMENTS & ~/{NAME_CHARACTER}{ANYTHING}/")
        if not call_format.closer:
            return "AFTER_NAME"
        rest = self._text_until("after_name", "AFTER_NAME", call_format.closer)
        special_markers = [marker for marker in call_format.inner_markers if marker in self._special_token_ids]
        if not special_markers:
            return rest
        marker = f"({' | '.join(map(self._literal, special_markers))})"
        last_text = self._text_until("last_arguments", "ARGUMENTS", call_format.closer)
        return f"({rest} | AFTER_NAME {marker} (ARGUMENTS {marker})* {last_text})"

    def _add_free_text(self, terminal: str, without: Iterable[str]) -> None:
        """A special token is left out too, or the model could spell it with ordinary ones."""
        markers = "|".join(_escape(marker) for marker in without if marker)
        exclusion = f" & ~/{ANYTHING}({markers}){ANYTHING}/" if markers else ""
        self._rules.append(f"{terminal}: /{ANYTHING}/{exclusion}")

    def _text_until(self, rule: str, terminal: str, marker: str) -> str:
        if marker in self._special_token_ids:
            return f"{terminal} {self._literal(marker)}"
        # The lexer is greedy and never backs up, so the text and its end must be one lexeme.
        self._rules.append(f"{rule}[lazy]: {terminal} {json.dumps(marker)}")
        return rule

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(f"({self._special_tokens.pattern})", text))
        ids = self._special_token_ids
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces)


def _as_json_lexemes(text: str) -> str:
    """A call with no opener starts as an answer in JSON may. The lexer never backs up, so it must cut both alike."""
    return " ".join(map(json.dumps, JSON_LEXEME.findall(text)))


def _escape(text: str) -> str:
    """For ASCII. `re.escape` will not do: a slash ends Lark's regex."""
    return "".join(character if character.isalnum() else f"\\x{ord(character):02x}" for character in text)
