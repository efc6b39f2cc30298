"""The body of a request to /v1/responses, and the chat request that it stands for."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, SkipValidation, model_validator

from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.openai_responses.items import to_messages
from tpu_mm.api.responses import Json
from tpu_mm.api.translation import ChatOptions, TranslatedRequest, chat_options, function_tool, parse_by_type

LOGPROBS = "message.output_text.logprobs"
# The other values of `include`. Reasoning always comes as plain text, and the rest are about items that never come.
IDLE_INCLUDES = (
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
)
NOT_STORED = "is not supported, since no response is stored here; send the whole conversation as input"


class FunctionTool(RequestModel):
    type: str
    name: str
    description: str | None = None
    parameters: dict[Any, Any] | None = None
    strict: bool | None = None


class ToolChoice(RequestModel):
    type: str

    def to_chat(self) -> Json:
        raise NotImplementedError


class NamedChoice(ToolChoice):
    name: str

    def to_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedChoice(ToolChoice):
    mode: str
    tools: list[Any]

    def to_chat(self) -> Json:
        allowed = [
            parse_by_type(f"tool_choice.tools[{index}]", tool, {"function": NamedChoice}).to_chat()
            for index, tool in enumerate(self.tools)
        ]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": allowed}}


TOOL_CHOICES: dict[str, type[ToolChoice]] = {"function": NamedChoice, "allowed_tools": AllowedChoice}


class TextFormat(RequestModel):
    type: str
    json_schema: dict[Any, Any] | None = Field(default=None, alias="schema")  # pydantic keeps that name for itself
    name: Any = None
    description: Any = None
    strict: Any = None  # every schema is kept strictly

    def to_response_format(self) -> Json:
        if self.json_schema is None:
            if self.type == "json_schema":
                raise field_error("text.format.schema", "is missing")
            return {"type": self.type}
        if self.type != "json_schema":
            raise field_error("text.format.schema", "needs the type json_schema")
        return {"type": self.type, "json_schema": {"schema": self.json_schema}}


class TextOptions(RequestModel):
    format: TextFormat = TextFormat(type="text")
    verbosity: str = "medium"


class ReasoningOptions(RequestModel):
    effort: SkipValidation[str | None] = None
    summary: Any = None  # the reasoning comes whole, with no summary
    generate_summary: Any = None


class StreamOptions(RequestModel):
    """Its one field, include_obfuscation, may be false."""


class ResponsesRequest(ChatOptions, TranslatedRequest):
    own_paths: ClassVar[Mapping[str, str]] = {
        r"^messages.*": "input",
        r"^max_tokens": "max_output_tokens",
        r"^reasoning_effort": "reasoning.effort",
        r"^response_format(\.json_schema)?": "text.format",
        r"^tool_choice\.allowed_tools": "tool_choice",
        r"^(tool.*)\.function\b": r"\1",
    }

    input: SkipValidation[str | list[dict[str, Any]]]
    instructions: str | None = None
    max_output_tokens: SkipValidation[int | None] = None
    stop: SkipValidation[str | list[str] | None] = None  # vLLM's
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    include: list[Any] = Field(default_factory=list)
    top_logprobs: SkipValidation[int | None] = None
    stream_options: StreamOptions | None = None
    metadata: dict[Any, Any] | None = None  # it comes back in the response
    client_metadata: Any = None
    prompt_cache_options: Any = None
    max_tool_calls: Any = None  # it counts only calls of OpenAI's built-in tools

    # These may have only the value that turns them off.
    background: bool = False
    truncation: str = "disabled"
    previous_response_id: Any = None
    conversation: Any = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise field_error(name, NOT_STORED)
        if self.background:
            raise field_error("background", "must be false, since no response is stored here")
        if self.truncation != "disabled":
            raise field_error("truncation", "must be disabled: no item is dropped to make a conversation fit")
        if self.text.verbosity != "medium":
            raise field_error("text.verbosity", "must be medium; ask for a length in the instructions")
        if not all(name in (LOGPROBS, *IDLE_INCLUDES) for name in self.include):
            raise field_error("include", f"has an unknown name; the one that adds anything here is {LOGPROBS}")
        if self.top_logprobs and LOGPROBS not in self.include:
            raise field_error("top_logprobs", f"needs {LOGPROBS} in include")
        if LOGPROBS in self.include and self.tools and self.tool_choice != "none":
            raise field_error("include", f"cannot have {LOGPROBS} beside tools; a chat completion gives both")
        return self

    def to_chat_body(self) -> Json:
        tools = []
        for index, fields in enumerate(self.tools):
            tool = parse_by_type(f"tools[{index}]", fields, {"function": FunctionTool})
            tools.append(function_tool(tool.name, tool.description, tool.parameters, tool.strict))
        tool_choice = self.tool_choice
        if not isinstance(tool_choice, str):
            tool_choice = parse_by_type("tool_choice", tool_choice, TOOL_CHOICES).to_chat()
        return chat_options(self) | {
            "model": self.model,
            "messages": to_messages(self.instructions, self.input),
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "response_format": self.text.format.to_response_format(),
            "reasoning_effort": self.reasoning.effort,
            "tools": tools or None,
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": LOGPROBS in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def echoed_fields(self) -> Json:
        """A response repeats these."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": self.tool_choice,
            "tools": self.tools,
            "top_logprobs": self.top_logprobs or 0,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
