"""/v1/responses through OpenAI's client and LangChain. A response is the answer of the chat that it stands for."""

import base64
from typing import Literal

import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.asking import NOISE, film, photo
from tests.support.dialects import hermes
from tests.support.documents import SHEETS, pdf_of
from tests.support.media_files import image_file, video_file
from tests.support.puppet import say
from tests.support.servers import data_url, part, says

CAT = data_url(image_file(photo("cat", (60, 40))))
PDF = pdf_of(SHEETS[:2])
PAGES = [part("image", image_file(sheet.picture())) for sheet in SHEETS[:2]]
CLIP = part("video", video_file(film("cat", 2, (48, 48))[0], 1))
LOGPROBS = "message.output_text.logprobs"


class Weather(pydantic.BaseModel):
    """Gives the weather."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Oslo", "Lima"]


FUNCTION = {"name": "weather", "description": "Gives it", "parameters": Weather.model_json_schema()}
TOOL = {"type": "function", **FUNCTION}


def asking(server, **more):
    return {"model": server.model, "temperature": 0, "max_output_tokens": 200} | more


def user(*content):
    return {"role": "user", "content": [{"type": "input_text", "text": x} if type(x) is str else x for x in content]}


def without_ids(response):
    items = [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]
    return items, response.status, response.usage.input_tokens, response.usage.output_tokens


def assert_stands_for(server, request, messages, **chat_options):
    options = asking(server, max_output_tokens=4, extra_body={"ignore_eos": True})
    response = server.client.responses.create(**options, **request)
    chat = server.chat(messages, {"ignore_eos": True}, **chat_options)
    assert response.output_text == (chat.choices[0].message.content or "")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 4)


@pytest.mark.parametrize(
    ("request_fields", "messages"),
    [
        pytest.param({"input": "Héllo 猫"}, says("Héllo 猫"), id="a string"),
        pytest.param(
            {"instructions": "Be brief.", "input": [{"role": "developer", "content": "Be kind."}, user("Hi")]},
            [{"role": "system", "content": "Be brief.\n\nBe kind."}, *says("Hi")],
            id="instructions",
        ),
        pytest.param(
            {"input": [user("See", {"type": "input_image", "image_url": CAT, "detail": "auto"})]},
            says("See", part("image", CAT)),
            id="image",
        ),
        pytest.param(
            {"input": [user({"type": "input_file", "filename": "a.pdf", "file_data": data_url(PDF)}, "Sum up")]},
            says(*PAGES, "Sum up"),
            id="file",
        ),
        pytest.param(
            {"input": [user({"type": "input_file", "file_data": base64.b64encode(PDF).decode()})]},
            says(*PAGES),
            id="bare base64",
        ),
        pytest.param({"input": [user(CLIP, "What?")]}, says(CLIP, "What?"), id="video"),
    ],
)
def test_a_response_is_the_answer_of_its_chat(request_fields, messages, seer):
    assert_stands_for(seer, request_fields, messages)


def test_a_file_comes_by_url(seer, media_folder):
    (path := media_folder / "for responses.pdf").write_bytes(PDF)
    assert_stands_for(seer, {"input": [user({"type": "input_file", "file_url": path.as_uri()})]}, says(*PAGES))


def test_an_output_goes_back_as_input(seer):
    first = seer.client.responses.create(**asking(seer, input="Hi", max_output_tokens=3))
    messages = [*says("Hi"), {"role": "assistant", "content": first.output_text}, *says("More")]
    assert_stands_for(seer, {"input": [user("Hi"), *first.output, user("More")]}, messages)


@pytest.mark.parametrize(
    ("more", "kind", "status"),
    [
        ({"max_output_tokens": 9, "extra_body": {"ignore_eos": True}}, "message", "incomplete"),
        ({"extra_body": {"structured_outputs": {"choice": ["Ünï 猫"]}}}, "message", "completed"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "weather"}}, "function_call", "completed"),
    ],
)
def test_a_stream_adds_up_to_the_whole_response(more, kind, status, seer):
    request = asking(seer, input="Hi", metadata={"job": "7"}) | more
    raw = seer.client.responses.with_raw_response.create(**request)
    whole = Response.model_validate_json(raw.text)  # the client itself checks nothing
    assert ([item.type for item in whole.output], whole.status, whole.metadata) == ([kind], status, {"job": "7"})
    assert (whole.incomplete_details is None) == (status == "completed")

    events = list(seer.client.responses.create(**request, stream=True))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert {type(event) for event in events} <= set(ResponseStreamEvent.__origin__.__args__)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [events[0].type, events[-1].type] == ["response.created", f"response.{status}"]
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert text == (whole.output_text or whole.output[0].arguments) != ""


def test_the_clients_helpers_parse_a_format(seer):
    request = asking(seer, input="Where?", text_format=Weather)
    parsed = seer.client.responses.parse(**request)
    with seer.client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert parsed.output_parsed.city in ("Oslo", "Lima")
    messages = [*says("Where?"), {"role": "assistant", "content": parsed.output_text}, *says("Why?")]
    assert_stands_for(seer, {"input": [user("Where?"), *parsed.output, user("Why?")]}, messages)


@pytest.mark.parametrize(
    "tool_choice",
    ["required", {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}],
)
def test_a_call_and_its_result_make_a_round(tool_choice, seer):
    request = asking(seer, input="Weather?", tools=[TOOL], tool_choice=tool_choice, parallel_tool_calls=False)
    (call,) = seer.client.responses.create(**request).output
    assert call.name == "weather" and Weather.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": user("Rain", CLIP)["content"]}
    chat_call = {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    messages = [
        *says("Weather?"),
        {"role": "assistant", "tool_calls": [chat_call]},
        says("Rain", CLIP)[0] | {"role": "tool", "tool_call_id": call.call_id},
    ]
    request = {"input": [user("Weather?"), call, result], "tools": [TOOL]}
    assert_stands_for(seer, request, messages, tools=[{"type": "function", "function": FUNCTION}])


def test_reasoning_text_and_calls_are_items_in_order(puppet):
    calls = [hermes("weather", {"city": city}) for city in ("Oslo", "Lima")]
    lines = "<think>\nHm.\n</think>\n\nOne moment.\n" + "\n".join(calls)
    request = asking(puppet, input=say(lines), tools=[TOOL])
    whole = puppet.client.responses.create(**request)
    with puppet.client.responses.stream(**request) as stream:
        for event in stream:
            assert event.type != "response.reasoning_text.done" or event.text == "Hm."
        streamed = stream.get_final_response()
    assert without_ids(streamed) == without_ids(whole)
    reasoning, _, oslo, lima = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Hm.", "One moment.")
    assert [Weather.model_validate_json(call.arguments).city for call in (oslo, lima)] == ["Oslo", "Lima"]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < len("<think>\nHm.\n</think>\n\n")

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in (oslo, lima)]
    functions = [
        {"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}} for call in (oslo, lima)
    ]
    turn = {"role": "assistant", "reasoning": "Hm.", "content": "One moment."}
    messages = [*says("Hi"), turn | {"tool_calls": [each | {"type": "function"} for each in functions]}]
    messages += [{"role": "tool", "tool_call_id": call.call_id, "content": "Rain"} for call in (oslo, lima)]
    assert_stands_for(puppet, {"input": [user("Hi"), *streamed.output, *results]}, messages)

    cut = puppet.client.responses.create(**request | {"max_output_tokens": whole.usage.output_tokens - 9})
    assert ([item.type for item in cut.output[2:]], cut.status) == (["function_call", "message"], "incomplete")


def test_a_format_and_logprobs_begin_after_the_reasoning(puppet):
    lines = '<think>\nHm.\n</think>\n\n{"city": "Lima"}'
    request = asking(puppet, input=say(lines), text_format=Weather, include=[LOGPROBS])
    response = puppet.client.responses.parse(**request)
    reasoning, message = response.output
    assert (reasoning.content[0].text, response.output_parsed) == ("Hm.", Weather(city="Lima"))
    assert "".join(entry.token for entry in message.content[0].logprobs).lstrip().startswith(response.output_text)


def test_logprobs_are_the_chats(seer):
    chat = seer.chat(says("Hi"), {"ignore_eos": True}, logprobs=True, top_logprobs=2)
    request = asking(seer, input="Hi", max_output_tokens=4, include=[LOGPROBS], top_logprobs=2)
    request["extra_body"] = {"ignore_eos": True}
    whole = seer.client.responses.create(**request).output[0].content[0].logprobs
    events = list(seer.client.responses.create(**request, stream=True))
    (done,) = [event.logprobs for event in events if event.type == "response.output_text.done"]
    for entries in (whole, done):
        for ours, expected in zip(entries, chat.choices[0].logprobs.content, strict=True):
            assert (ours.token, len(ours.top_logprobs)) == (expected.token, 2)
            assert ours.logprob == pytest.approx(expected.logprob, abs=NOISE)


def test_langchain_asks_streams_and_calls(seer):
    options = {"model": seer.model, "base_url": f"{seer.url}/v1", "api_key": "sesame", "max_retries": 0}
    model = ChatOpenAI(**options, temperature=0, max_tokens=200, use_responses_api=True)
    messages = says("See", part("image", CAT))
    expected = seer.chat(messages).choices[0].message.content
    assert model.invoke(messages, max_completion_tokens=4).text == expected
    assert "".join(chunk.text for chunk in model.stream(messages, max_completion_tokens=4)) == expected
    assert type(model.with_structured_output(Weather).invoke("Where?")) is Weather

    asked = model.bind_tools([Weather], tool_choice="Weather").invoke("Weather?")
    (call,) = asked.tool_calls
    assert call["name"] == "Weather" and Weather(**call["args"])
    history = [*says("Weather?"), asked, {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}]
    answered = model.bind_tools([Weather]).invoke(history, max_completion_tokens=2)
    assert answered.usage_metadata["input_tokens"] > asked.usage_metadata["input_tokens"]


BAD_FIELDS = [
    ("input", {"input": None}),
    ("input", {"input": []}),
    ("input", {"input": 7}),
    ("input[0]", {"input": ["Hi"]}),
    ("input[0].role", {"input": [{"role": "robot", "content": "Hi"}]}),
    ("input[0].content", {"input": [{"role": "user"}]}),
    ("input[0].type", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
    ("input[0].type", {"input": [{"type": ["message"]}]}),
    ("input[1].call_id", {"input": [user("Hi"), {"type": "function_call_output", "output": "1"}]}),
    ("input[0].content[0].text", {"input": [user({"type": "input_text", "text": 1})]}),
    ("input[0].content[1].file_id", {"input": [user("Hi", {"type": "input_image", "file_id": "file-1"})]}),
    ("input[0].content[0].file_data", {"input": [user({"type": "input_file"})]}),
    ("input[0].content[0].video_url", {"input": [user({"type": "video_url"})]}),
    ("input[0].arguments", {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": {}}]}),
    ("instructions", {"instructions": ["Be brief."]}),
    ("max_output_tokens", {"max_output_tokens": -1}),
    ("max_output_tokens", {"max_output_tokens": "9"}),
    ("max_tokens", {"max_tokens": 9}),
    ("temperature", {"temperature": -1}),
    ("stream", {"stream": "yes"}),
    ("previous_response_id", {"previous_response_id": "resp_1"}),
    ("conversation", {"conversation": "conv_1"}),
    ("background", {"background": True}),
    ("truncation", {"truncation": "auto"}),
    ("prompt", {"prompt": {"id": "pmpt_1"}}),
    ("include", {"include": [{}]}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"top_logprobs": 99, "include": [LOGPROBS]}),
    ("reasoning.effort", {"reasoning": {"effort": "utmost"}}),
    ("text.verbosity", {"text": {"verbosity": "low"}}),
    ("text.format.type", {"text": {"format": {"type": "yaml"}}}),
    ("text.format.schema", {"text": {"format": {"type": "json_schema"}}}),
    ("text.format", {"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}),
    ("tools[0].type", {"tools": [{"type": "web_search"}]}),
    ("tools[0].name", {"tools": [TOOL | {"name": "a b"}]}),
    ("tools[1].name", {"tools": [TOOL, TOOL]}),
    ("tools[0].parameters", {"tools": [TOOL | {"parameters": {"type": "string"}}]}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice.name", {"tools": [TOOL], "tool_choice": {"type": "function", "name": "time"}}),
    ("tool_choice.mode", {"tools": [TOOL], "tool_choice": {"type": "allowed_tools", "mode": "x", "tools": []}}),
]


@pytest.mark.parametrize(("name", "fields"), BAD_FIELDS, ids=[name for name, _ in BAD_FIELDS])
def test_a_bad_field_is_a_400_that_names_it(name, fields, seer):
    reply = seer.request("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "stream": True} | fields)
    assert reply.status == 400
    assert reply.json()["error"]["param"] == name and name in reply.json()["error"]["message"]


def test_a_bad_file_is_named_and_nothing_is_stored(seer):
    with pytest.raises(openai.BadRequestError, match="image 1"):
        seer.client.responses.create(**asking(seer, input=[user({"type": "input_image", "image_url": CAT[:200]})]))
    response = seer.client.responses.create(**asking(seer, input="Hi", max_output_tokens=1, store=True))
    assert response.store is False
    with pytest.raises(openai.NotFoundError, match="no response is stored"):
        seer.client.responses.retrieve(response.id)
