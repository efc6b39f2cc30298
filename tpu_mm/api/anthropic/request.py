"""The bodies of requests to /v1/messages and to count their tokens, and the chat requests that they stand for."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, SkipValidation, model_validator

from tpu_mm.api.anthropic.blocks import to_messages
from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.responses import Json
from tpu_mm.api.translation import ChatOptions, TranslatedRequest, chat_options, function_tool, parse_by_type

CHAT_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Tool(RequestModel):
    name: str
    input_schema: dict[Any, Any]
    type: str | None = None
    description: str | None = None
    strict: bool | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None  # a call always comes in one piece


class ToolChoice(RequestModel):
    type: str
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> str | Json:
        if self.type in CHAT_TOOL_CHOICES:
            return CHAT_TOOL_CHOICES[self.type]
        if self.type != "tool":
            raise field_error("tool_choice.type", "must be auto, any, tool or none")
        if self.name is None:
            raise field_error("tool_choice.name", "is missing")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(RequestModel):
    type: str
    budget_tokens: Any = None  # Anthropic's models take it as a target. Only max_tokens limits ours
    display: str = "summarized"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in ("enabled", "adaptive", "disabled"):
            raise field_error("thinking.type", "must be enabled, adaptive or disabled")
        if self.display not in ("summarized", "omitted"):
            raise field_error("thinking.display", "must be summarized or omitted")
        return self


class OutputFormat(RequestModel):
    type: str
    json_schema: dict[Any, Any] = Field(alias="schema")  # pydantic keeps the name "schema" for itself


class OutputConfig(RequestModel):
    effort: SkipValidation[str | None] = None
    format: OutputFormat | None = None


class ContextManagement(RequestModel):
    edits: list[Any] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(isinstance(edit, dict) and edit.get("keep") == "all" for edit in self.edits):
            raise field_error("context_management.edits", "must keep all: nothing is cleared from a conversation")
        return self


class CountTokensRequest(TranslatedRequest):
    """All that decides a request's prompt."""

    own_paths: ClassVar[Mapping[str, str]] = {
        r"^messages.*": "messages",
        r"^stop$": "stop_sequences",
        r"^reasoning_effort": "output_config.effort",
        r"^response_format(\.json_schema)?": "output_config.format",
        r"^(tools.*)\.function\.parameters": r"\1.input_schema",
        r"^(tool.*)\.function\b": r"\1",
    }

    messages: list[Any]
    system: SkipValidation[str | list[dict[str, Any]] | None] = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None
    cache_control: Any = None
    speed: Any = None
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None  # vLLM's
    mm_processor_kwargs: SkipValidation[dict[str, Any] | None] = None

    def to_chat_body(self) -> Json:
        tools = []
        for index, fields in enumerate(self.tools):
            tool = parse_by_type(f"tools[{index}]", fields, {"custom": Tool}, default_type="custom")
            tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        messages = to_messages(self.system, self.messages)
        final = messages[-1] if messages else {}
        is_prefill = final.get("role") == "assistant" and "tool_calls" not in final
        if is_prefill and not any(part["text"] for part in final["content"]):  # there is nothing to continue
            messages.pop()
            is_prefill = False

        thinking_type = self.thinking.type if self.thinking else None
        template_kwargs = self.chat_template_kwargs
        if thinking_type and isinstance(template_kwargs, dict | None):  # the chat request refuses any other
            template_kwargs = {"enable_thinking": thinking_type != "disabled", **(template_kwargs or {})}
        return {
            "model": self.model,
            "messages": messages,
            "continue_final_message": is_prefill,
            "tools": tools or None,
            "tool_choice": self.tool_choice.to_chat(),
            "reasoning_effort": "none" if thinking_type == "disabled" else self.output_config.effort,
            "chat_template_kwargs": template_kwargs,
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }


class MessagesRequest(ChatOptions, CountTokensRequest):
    max_tokens: SkipValidation[int]
    stop_sequences: list[Any] | None = None
    inference_geo: Any = None

    def to_chat_body(self) -> Json:
        response_format = None
        if output_format := self.output_config.format:
            if output_format.type != "json_schema":
                raise field_error("output_config.format.type", "must be json_schema")
            response_format = {"type": "json_schema", "json_schema": {"schema": output_format.json_schema}}
        return {
            **chat_options(self),
            **super().to_chat_body(),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "response_format": response_format,
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "include_reasoning": not (self.thinking and self.thinking.display == "omitted"),
        }
