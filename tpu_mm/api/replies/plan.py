"""Decides, for one chat, what binds its answers and how they are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from tpu_mm.api.fields import field_error
from tpu_mm.api.replies.formats import (
    HERMES,
    THINK,
    CallFormat,
    ReasoningFormat,
    find_call_format,
    find_reasoning_format,
)
from tpu_mm.api.replies.grammar import ReplyGrammar
from tpu_mm.api.replies.parser import ReplySyntax
from tpu_mm.api.tools import ToolChoice
from tpu_mm.engine.input_config import InputConfig
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.chat_messages import read_message
from tpu_mm.sampling_params import SamplingParams


@dataclass(frozen=True)
class ReplyPlan:
    syntax: ReplySyntax
    decode_token: Callable[[int], str]
    continued_text: str | None  # the final message, if the answer continues it
    # The special tokens that the text has only because some markers are special too, by their ids.
    hidden_tokens: Mapping[int, str] = field(default_factory=dict)

    def is_reasoning_open(self, prompt_text: str) -> bool:
        """Whether the answer starts inside reasoning. An opener elsewhere in the prompt may be a user's own words."""
        markers = self.syntax.reasoning
        if not markers:
            return False
        if self.continued_text and self.continued_text.strip():
            return markers.opener in self.continued_text.rpartition(markers.closer)[2]
        return prompt_text.rstrip().endswith(markers.opener)


class PlannedChat(NamedTuple):
    plan: ReplyPlan
    params: SamplingParams


class ReplyPlanner:
    """It knows one model's formats. Its methods block."""

    def __init__(self, input_config: InputConfig, decode_token: Callable[[int], str]) -> None:
        self._input_config = input_config
        config = input_config.config
        tokenizer = input_config.checkpoint.tokenizer
        self._chats = input_config.preprocessor.chats
        self._decode_token = decode_token
        self._added_token_ids: dict[str, int] = tokenizer.get_added_vocab()
        self._special_tokens = {
            token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._special_tokens_besides = cache(self._find_special_tokens_besides)  # a tokenizer may have thousands

        template = self._chats.template or ""
        self._call_format: CallFormat | None = HERMES  # in which the renderer describes tools that a template lacks
        if self._chats.template_shows_tools():
            self._call_format = find_call_format(config.tool_call_parser, template)
        self._declared_reasoning = find_reasoning_format(config.reasoning_parser, template)
        # GLM-4.1V reasons though its template has no word of it. Qwen's Instruct models have the token and do not,
        # so such reasoning is parsed, but a grammar leaves no room for it.
        self._reasoning = self._declared_reasoning or (THINK if THINK.opener in self._added_token_ids else None)

    def plan(self, chat: Chat, params: SamplingParams, choice: ToolChoice) -> PlannedChat:
        call_format = self._call_format_for(choice)
        has_own_form = params.structured_outputs is not None
        is_bound = has_own_form or choice.binds_arguments
        syntax = ReplySyntax(
            reasoning=self._declared_reasoning if is_bound else self._reasoning,
            calls=call_format,
            choice=choice,
            calls_replace_text=call_format is not None and (has_own_form or not call_format.opener),
        )
        plan = ReplyPlan(syntax, self._decode_token, _continued_text(chat))
        if is_bound and (syntax.calls or syntax.reasoning):
            params = self._bind(chat, params, plan)
        return self._keep_markers(plan, params)

    def _call_format_for(self, choice: ToolChoice) -> CallFormat | None:
        if choice.mode == "none":
            return None
        if choice.mode == "required":  # a grammar can bring about any format
            return self._call_format or HERMES
        if not self._input_config.config.enable_auto_tool_choice:
            raise field_error("tool_choice", "cannot be auto on a server with --no-enable-auto-tool-choice")
        if not self._call_format:
            raise field_error(
                "tool_choice",
                "cannot be auto, because the chat template asks for calls in an unknown format; "
                "name a tool, use required, or start the server with --tool-call-parser",
            )
        return self._call_format

    def _bind(self, chat: Chat, params: SamplingParams, plan: ReplyPlan) -> SamplingParams:
        syntax = plan.syntax
        grammar = ReplyGrammar(self._grammar_token_ids(syntax))
        reasoning = self._reasoning_rule(grammar, chat, plan, syntax.reasoning) if syntax.reasoning else ""
        if not (reasoning or syntax.calls):
            return params

        alternatives = []
        if params.structured_outputs and syntax.choice.mode != "required":
            alternatives.append(grammar.structured("answer", params.structured_outputs))
        if syntax.calls and (alternatives or syntax.choice.mode == "required"):
            alternatives.append(grammar.calls(syntax.calls, syntax.choice, beside_json=bool(alternatives)))
        elif syntax.calls:
            alternatives.append(grammar.text_with_calls(syntax.calls, syntax.choice))
        return replace(params, structured_outputs=grammar.to_params(f"{reasoning} ({' | '.join(alternatives)})"))

    def _reasoning_rule(self, grammar: ReplyGrammar, chat: Chat, plan: ReplyPlan, markers: ReasoningFormat) -> str:
        """A grammar is compiled before its prompt is prepared, so the template is applied here too."""
        prompt_text = self._chats.preview(chat)
        is_open = plan.is_reasoning_open(prompt_text)
        is_over = prompt_text.rstrip().endswith(markers.closer) or bool(plan.continued_text)
        if is_over and not is_open:
            return ""
        return grammar.reasoning(markers, is_open, call_opener=plan.syntax.calls.opener if plan.syntax.calls else "")

    def _grammar_token_ids(self, syntax: ReplySyntax) -> dict[str, int]:
        """llguidance has its own rule for which tokens are special."""
        is_special = self._input_config.grammars.tokenizer.is_special_token
        markers = " ".join([*_markers(syntax), syntax.calls.lead_token if syntax.calls else ""])
        tokens = self._added_token_ids.items()
        return {token: token_id for token, token_id in tokens if token in markers and is_special(token_id)}

    def _keep_markers(self, plan: ReplyPlan, params: SamplingParams) -> PlannedChat:
        """If a marker is a special token, the engine must skip none. The others are then hidden here."""
        if not params.skip_special_tokens:
            lead_token = plan.syntax.calls.lead_token if plan.syntax.calls else ""
            hidden = {self._added_token_ids[lead_token]: lead_token} if lead_token in self._added_token_ids else {}
            return PlannedChat(replace(plan, hidden_tokens=hidden), params)
        others = self._special_tokens_besides(" ".join(_markers(plan.syntax)))
        if len(others) == len(self._special_tokens):
            return PlannedChat(plan, params)
        return PlannedChat(replace(plan, hidden_tokens=others), replace(params, skip_special_tokens=False))

    def _find_special_tokens_besides(self, markers: str) -> dict[int, str]:
        """A marker may be more than its token, as <|channel>thought is."""
        return {token_id: token for token_id, token in self._special_tokens.items() if token not in markers}


def _markers(syntax: ReplySyntax) -> list[str]:
    return [*(syntax.reasoning or ()), *(syntax.calls.markers if syntax.calls else ())]


def _continued_text(chat: Chat) -> str | None:
    if not (chat.continue_final_message and chat.messages):
        return None
    message = read_message(chat.messages[-1], f"message {len(chat.messages)}")
    return "".join(part.value for part in message.parts if part.kind == "text")
