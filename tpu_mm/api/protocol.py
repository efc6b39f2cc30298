"""The bodies of OpenAI's requests, and of vLLM's requests to tokenize and detokenize."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import Field, SkipValidation, model_validator

from tpu_mm.api.fields import RequestModel, field_error, refuse_unknown_fields
from tpu_mm.api.tools import ToolChoice, for_template, read_tool_choice
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.chat_messages import MESSAGE_KEYS, PART_KEYS
from tpu_mm.sampling_params import MAX_LOGPROBS, SamplingParams, StructuredOutputsParams

# Every step pays for these, and so does every other request's stream.
MAX_ANSWERS = 256  # n times the prompts
MAX_STOP_CHARS = 256
MAX_ENTRIES = {"stop": 32, "stop_token_ids": 1024, "allowed_token_ids": 2**19, "logit_bias": 2**19}

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
STRUCTURED_OUTPUTS_KEYS = (*StructuredOutputsParams.FORMS, "disable_any_whitespace")


class OpenAIRequest(RequestModel):
    model: str | None = None


class StreamOptions(RequestModel):
    include_usage: bool = False  # the stream ends with a chunk that has the usage
    continuous_usage_stats: bool = False  # and every other chunk has it too


class JsonSchemaFormat(RequestModel):
    json_schema: dict[Any, Any] = Field(alias="schema")  # pydantic keeps the name "schema" for itself
    name: Any = None
    description: Any = None
    strict: Any = None  # every schema is kept strictly


class ResponseFormat(RequestModel):
    type: str
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type not in ("text", "json_object", "json_schema"):
            raise field_error("response_format.type", "must be text, json_object or json_schema")
        if self.type == "json_schema" and self.json_schema is None:
            raise field_error("response_format.json_schema", "is missing")
        if self.type != "json_schema" and self.json_schema is not None:
            raise field_error("response_format.json_schema", "is unknown or not supported")
        return self

    def to_structured_outputs(self) -> StructuredOutputsParams | None:
        if self.json_schema:
            return StructuredOutputsParams(json=self.json_schema.json_schema)
        if self.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        return None


class CommonSamplingFields(RequestModel):
    """Those of `SamplingFields` that /v1/responses and /v1/messages take too."""

    temperature: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = None
    top_p: SkipValidation[float | None] = None
    min_p: SkipValidation[float | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: SkipValidation[int | None] = None
    ignore_eos: SkipValidation[bool | None] = None
    skip_special_tokens: SkipValidation[bool | None] = None


class SamplingFields(CommonSamplingFields):
    """The fields that go to `SamplingParams` under their own names. It checks their types and ranges."""

    n: SkipValidation[int | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = None
    bad_words: SkipValidation[list[str] | None] = None
    prompt_logprobs: SkipValidation[int | None] = None
    truncate_prompt_tokens: SkipValidation[int | None] = None
    truncation_side: SkipValidation[str | None] = None
    max_tokens: SkipValidation[int | None] = None
    min_tokens: SkipValidation[int | None] = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: SkipValidation[bool | None] = None


class GenerationRequest(SamplingFields, OpenAIRequest):
    """What a chat completion and a text completion share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None  # OpenAI's way to ask for structured output
    structured_outputs: dict[Any, Any] | None = None  # vLLM's way
    cache_salt: str | None = None
    priority: int = 0

    @model_validator(mode="after")
    def _check_shared_fields(self) -> Self:
        if self.cache_salt == "":
            raise field_error("cache_salt", "must not be empty")
        if self.prompt_logprobs is not None:
            _check_num_logprobs("prompt_logprobs", self.prompt_logprobs)
            if self.stream:
                raise field_error("prompt_logprobs", "cannot be set beside stream")
        refuse_unknown_fields(self.structured_outputs or {}, STRUCTURED_OUTPUTS_KEYS, "structured_outputs.")
        return self

    @property
    def num_answers(self) -> int:
        return self.n or 1

    def to_prompts(self) -> list[Any]:
        """As `InputProcessor.process_inputs` takes them."""
        raise NotImplementedError

    def to_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """`defaults` are the checkpoint's."""
        raise NotImplementedError

    def _sampling_params(self, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> SamplingParams:
        """The request's sampling fields go over `defaults`, and `overrides` go over both."""
        requested = {name: getattr(self, name) for name in SamplingFields.model_fields if name in self.model_fields_set}
        if self.stop == "":  # an empty box in a form
            del requested["stop"]
        options = {**defaults, **requested, **overrides}
        params = SamplingParams(**options, structured_outputs=self._structured_outputs())
        if any(len(stop) > MAX_STOP_CHARS for stop in params.stop or ()):
            raise field_error("stop", f"may have strings of at most {MAX_STOP_CHARS} characters")
        return params

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        from_format = self.response_format.to_structured_outputs() if self.response_format else None
        if not self.structured_outputs:
            return from_format
        if from_format:
            raise field_error("structured_outputs", "cannot be set beside response_format")
        return StructuredOutputsParams(**self.structured_outputs)

    def _check_sizes(self, num_prompts: int) -> None:
        for name, max_entries in MAX_ENTRIES.items():
            value = getattr(self, name)
            if isinstance(value, list | dict) and len(value) > max_entries:
                raise field_error(name, f"may have at most {max_entries} entries")
        n = 1 if self.n is None else self.n
        if type(n) is not int or n < 1 or num_prompts * n > MAX_ANSWERS:
            raise field_error(
                "n", f"must be a whole number above 0; times the prompts, it may be at most {MAX_ANSWERS}"
            )


class ChatFields(RequestModel):
    """A conversation, and how to render it."""

    messages: list[Any]
    chat_template_kwargs: dict[Any, Any] | None = None
    mm_processor_kwargs: dict[Any, Any] | None = None
    add_generation_prompt: bool | None = None  # by default, true unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _check_conversation(self) -> Self:
        for index, message in enumerate(self.messages):
            if isinstance(message, dict):  # the renderer names anything else
                _check_message_keys(message, f"messages[{index}]")
        _ = self.callable_tools  # which checks them
        if self.reasoning_effort not in (None, *REASONING_EFFORTS):
            raise field_error("reasoning_effort", f"must be one of {', '.join(REASONING_EFFORTS)}")
        if self.add_special_tokens:
            raise field_error("add_special_tokens", "cannot be true: the chat template adds them")
        return self

    @cached_property
    def callable_tools(self) -> ToolChoice:
        return read_tool_choice(self.tools or (), self.tool_choice, self.parallel_tool_calls)

    def to_chat(self) -> Chat:
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        template_kwargs: dict[str, Any] = {}
        if effort := self.reasoning_effort:  # most templates know only the switch
            template_kwargs.update(reasoning_effort=effort, enable_thinking=effort != "none")
        template_kwargs.update(self.chat_template_kwargs or {})
        return Chat(
            self.messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=template_kwargs,
            tools=list(map(for_template, self.tools or ())),
            may_call_tools=self.callable_tools.mode != "none",
            mm_processor_kwargs=_without_nulls(self.mm_processor_kwargs),
        )


class ChatCompletionRequest(GenerationRequest, ChatFields):
    logprobs: bool = False
    top_logprobs: int = 0
    max_completion_tokens: int | None = None  # OpenAI's newer name for max_tokens
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_num_logprobs("top_logprobs", self.top_logprobs)
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs logprobs to be true")
        if self.max_completion_tokens is not None and self.max_completion_tokens < 1:
            raise field_error("max_completion_tokens", "must be at least 1")
        self._check_sizes(num_prompts=1)
        return self

    def to_prompts(self) -> list[Any]:
        return [self.to_chat()]

    def to_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """A chat's answer has no limit of its own, unless the checkpoint gives one."""
        overrides = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        return self._sampling_params({"max_tokens": None, **defaults}, overrides)


class CompletionRequest(GenerationRequest):
    prompt: Any  # a string, a list of token ids, or a list of either
    logprobs: SkipValidation[int | None] = None  # false means none
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        prompts = self._prompt_list()
        if not all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in prompts):
            raise field_error("prompt", "must be a string, a list of token ids, or a list of either")
        if not self.add_special_tokens:
            raise field_error("add_special_tokens", "cannot be false; send the prompt's token ids")
        if self.logprobs is False:
            self.logprobs = None
        if self.logprobs is not None:
            _check_num_logprobs("logprobs", self.logprobs)
        self._check_sizes(len(prompts))
        return self

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def only_echoes(self) -> bool:
        """The engine then writes one token, which the response leaves out."""
        return self.echo and type(self.max_tokens) is int and self.max_tokens == 0

    @property
    def num_answers(self) -> int:
        return super().num_answers * len(self._prompt_list())

    def to_prompts(self) -> list[Any]:
        return [prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt} for prompt in self._prompt_list()]

    def to_sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        """A text completion has OpenAI's default limit of 16 tokens, or the checkpoint's if that is lower."""
        max_tokens = SamplingParams().max_tokens
        if max_tokens and defaults.get("max_tokens"):
            max_tokens = min(max_tokens, defaults["max_tokens"])
        defaults = {**defaults, "max_tokens": max_tokens}
        overrides = {"logprobs": self.logprobs}
        if self.echoes_logprobs:
            overrides["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
        if self.only_echoes:
            overrides["max_tokens"] = 1
        return self._sampling_params(defaults, overrides)

    def _prompt_list(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if is_batch else [self.prompt]


class TokenizeChatRequest(ChatFields, OpenAIRequest):
    return_token_strs: bool = False


class TokenizeCompletionRequest(OpenAIRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(OpenAIRequest):
    tokens: list[Any]  # the server checks them against its vocabulary


def _check_message_keys(message: dict[str, Any], path: str) -> None:
    """This is stricter than `LLM.chat`, which takes any key that the template names."""
    content = message.get("content")
    if not isinstance(content, str | list | None):
        raise field_error(f"{path}.content", "must be a string or a list of parts")
    refuse_unknown_fields(message, MESSAGE_KEYS, f"{path}.")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if isinstance(part, dict):
                refuse_unknown_fields(part, [*PART_KEYS, str(part.get("type"))], f"{path}.content[{index}].")


def _check_num_logprobs(name: str, value: Any) -> None:
    if type(value) is not int or not 0 <= value <= MAX_LOGPROBS:
        raise field_error(name, f"must be a whole number from 0 to {MAX_LOGPROBS}")


def _is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) <= {int}  # a bool is no token id


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
