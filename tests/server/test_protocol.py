"""The requests' models, without a server."""

from dataclasses import fields

import pytest

from tpu_mm import SamplingParams
from tpu_mm.api.errors import ApiError, as_api_error
from tpu_mm.api.protocol import ChatCompletionRequest, CompletionRequest, SamplingFields, TokenizeCompletionRequest
from tpu_mm.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]


def json_schema(**described):
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def function(**described):
    return {"type": "function", "function": described}


def tools(**described):
    return {"tools": [function(**described)]}


def allowed(**described):
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": described}}


def test_a_whole_number_may_have_a_point():
    numbers = {
        "n": 2,
        "max_completion_tokens": 100,
        "top_k": 5,
        "top_logprobs": 3,
        "prompt_logprobs": 1,
        "priority": -1,
    }
    whole, pointed = (
        ChatCompletionRequest.parse({"messages": HELLO, "logprobs": True} | {k: kind(v) for k, v in numbers.items()})
        for kind in (int, float)
    )
    assert repr(pointed) == repr(whole)
    assert CompletionRequest.parse({"prompt": "a", "echo": True, "max_tokens": 0.0, "logprobs": 1.0}).only_echoes


def test_a_request_can_set_every_sampling_option():
    in_other_forms = {"output_kind", "logprobs", "structured_outputs", "detokenize"}
    assert set(SamplingFields.model_fields) == {field.name for field in fields(SamplingParams)} - in_other_forms


@pytest.mark.parametrize(
    ("body", "param", "problem"),
    [
        ({"model": 1}, "model", "must be a string"),
        ({"top_logprobs": True}, "top_logprobs", "must be a whole number"),
        ({"messages": "Hi"}, "messages", "must be a list"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs", "must be an object"),
        ({"stream_options": 1}, "stream_options", "must be an object"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "must be true or false"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag", "did you mean include_usage?"),
        ({"response_format": {}}, "response_format.type", "is missing"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is missing"),
        (json_schema(name="a"), "response_format.json_schema.schema", "is missing"),
        (json_schema(schema={}, strikt=True), "response_format.json_schema.strikt", "did you mean strict?"),
        ({"best_of": 2}, "best_of", "is unknown or not supported"),
        ({"x" * 999: 1}, "x" * 60, "is unknown or not supported"),
        ({"\ud800": 1}, "\\ud800", "is unknown or not supported"),
        ({"tool_choice": "required"}, "tool_choice", "but the request has no tools"),
        ({"tool_choice": "any"}, "tool_choice", "an object of type function or allowed_tools"),
        (tools(name="f") | {"tool_choice": function(name="g")}, "tool_choice.function.name", "one of the tools"),
        (tools(name="f") | allowed(mode="none"), "tool_choice.allowed_tools.mode", "must be auto or required"),
        (tools(name="f") | allowed(mode="auto", tools=[]), "tool_choice.allowed_tools.tools", "one or more tools"),
        ({"tools": ["f"]}, "tools[0]", "must be an object"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "must be function"),
        ({"tools": [function(name="f")] * 2}, "tools[1].function.name", "is that of an earlier tool"),
        ({"tools": [function(name="f")] * 513}, "tools", "at most 512 entries"),
        (tools(), "tools[0].function.name", "must be a string"),
        (tools(name='a"b'), "tools[0].function.name", "any of _ - . : /"),
        (tools(name="f", description=1), "tools[0].function.description", "must be a string"),
        (tools(name="f", strict="yes"), "tools[0].function.strict", "must be true or false"),
        (tools(name="f", parameters={"type": "array"}), "tools[0].function.parameters", "schema of an object"),
        (tools(name="f", paramters={}), "tools[0].function.paramters", "did you mean parameters?"),
        ({"functions": [{"name": "f"}]}, "functions", "is unknown or not supported"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls", "must be true or false"),
        ({"reasoning_effort": "much"}, "reasoning_effort", "high, xhigh, max"),
        ({"include_reasoning": 0}, "include_reasoning", "must be true or false"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "from 0 to 20"),
        ({"prompt_logprobs": "1"}, "prompt_logprobs", "from 0 to 20"),
        ({"bad_words": "cat"}, "bad_words", "not 'cat'"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "not 0"),
        ({"truncation_side": "top"}, "truncation_side", "not 'top'"),
        ({"cache_salt": ""}, "cache_salt", "must not be empty"),
        ({"cache_salt": 1}, "cache_salt", "must be a string"),
        ({"priority": 0.5}, "priority", "must be a whole number"),
        ({"structured_outputs": {"gramar": "a"}}, "structured_outputs.gramar", "did you mean grammar?"),
        ({"structured_outputs": {"grammar": 1}}, "structured_outputs.grammar", "in GBNF or Lark"),
        (
            {"structured_outputs": {"regex": "a", "disable_any_whitespace": "yes"}},
            "structured_outputs.disable_any_whitespace",
            "must be True or False",
        ),
        ({"messages": [{"role": "user", "nmae": "a"}]}, "messages[0].nmae", "did you mean name?"),
        ({"n": 1.5}, "n", "it may be at most 256"),
        ({"top_p": 2}, "top_p", "not 2"),
    ],
    ids=ascii,
)
def test_an_error_has_the_path_of_its_field(body, param, problem):
    with pytest.raises((ApiError, RequestError)) as caught:
        ChatCompletionRequest.parse({"messages": HELLO} | body).to_sampling_params({})
    error = as_api_error(caught.value)
    assert (error.status, error.param) == (400, param)
    assert str(error).endswith(problem)


def test_the_requests_options_go_over_the_checkpoints():
    defaults = {"temperature": 0.5, "top_k": 3, "max_tokens": 99}
    body = {"temperature": None, "top_k": 0, "stop": ""}
    chat = ChatCompletionRequest.parse({"messages": HELLO, **body}).to_sampling_params(defaults)
    text = CompletionRequest.parse({"prompt": "Hi", "logprobs": False, **body}).to_sampling_params(defaults)
    assert chat == SamplingParams(temperature=0.5, max_tokens=99)
    assert text == SamplingParams(temperature=0.5, max_tokens=16)


def test_a_lone_surrogate_is_left_for_the_preprocessor_to_name():
    assert TokenizeCompletionRequest.parse({"prompt": "\ud800"}).prompt == "\ud800"
