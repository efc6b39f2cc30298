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
        ({"tool_choice": "required"}, "tool_choice", 'only with tool_choice "none"'),
        ({"messages": [{"role": "user", "nmae": "a"}]}, "messages[0].nmae", "did you mean name?"),
        ({"n": 1.0}, "n", "it may be at most 256"),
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
