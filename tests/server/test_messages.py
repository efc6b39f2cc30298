"""/v1/messages through Anthropic's client. A message is the answer of the chat that it stands for."""

import base64
import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message

from tests.support.asking import photo
from tests.support.dialects import hermes
from tests.support.documents import SHEETS, pdf_of
from tests.support.media_files import image_file
from tests.support.processes import PATIENCE
from tests.support.puppet import say
from tests.support.servers import data_url, part, says

CAT = image_file(photo("cat", (60, 40)))
PAGES = [part("image", image_file(sheet.picture())) for sheet in SHEETS[:2]]
GREEDY = {"temperature": 0}


class Weather(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Oslo", "Lima"]


TOOL = {"name": "weather", "description": "Gives it", "input_schema": Weather.model_json_schema()}
FUNCTION = {"name": "weather", "description": "Gives it", "parameters": Weather.model_json_schema()}


def client_of(server, **key):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=PATIENCE, **key)


@pytest.fixture(scope="module")
def client(seer):
    return client_of(seer, api_key="sesame")


def asking(*content, **more):
    return {"model": "tiny", "max_tokens": 200, "messages": says(*content), "extra_body": GREEDY} | more


def inline(kind, data, media_type):
    source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def num_input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def assert_stands_for(server, client, request, messages, **chat_fields):
    message = client.messages.create(model="tiny", max_tokens=4, extra_body=GREEDY | {"ignore_eos": True}, **request)
    chat = server.chat(messages, {"ignore_eos": True, **chat_fields})
    assert [block.text for block in message.content] == [chat.choices[0].message.content or ""]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 4)
    counted = client.messages.count_tokens(model="tiny", **request)
    assert num_input_tokens(message) == counted.input_tokens == chat.usage.prompt_tokens


SYSTEM = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind.", "cache_control": {"type": "x"}}]
NOTES = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Buy"}}
EARLIER = [*says("Hi"), {"role": "assistant", "content": "Hello"}, *says("More")]


@pytest.mark.parametrize(
    ("request_fields", "messages"),
    [
        pytest.param({"messages": EARLIER}, EARLIER, id="turns"),
        pytest.param({"messages": says("Hi") + says(" 猫")}, says("Hi", " 猫"), id="one role twice"),
        pytest.param(
            {"system": SYSTEM, "messages": says("Hi")},
            [{"role": "system", "content": "Be brief.\n\nBe kind."}, *says("Hi")],
            id="system",
        ),
        pytest.param(
            {"messages": says(inline("image", CAT, "image/png"), "What?")},
            says(part("image", CAT), "What?"),
            id="image",
        ),
        pytest.param(
            {"messages": says({"type": "image", "source": {"type": "url", "url": data_url(CAT)}})},
            says(part("image", CAT)),
            id="image by URL",
        ),
        pytest.param(
            {"messages": says(inline("document", pdf_of(SHEETS[:2]), "application/pdf"), "Sum up")},
            says(*PAGES, "Sum up"),
            id="PDF",
        ),
        pytest.param({"messages": says(NOTES, "Sum up")}, says("Notes\n", "Buy", "Sum up"), id="text document"),
    ],
)
def test_a_message_is_the_answer_of_its_chat(request_fields, messages, seer, client):
    assert_stands_for(seer, client, request_fields, messages)


def test_a_final_assistants_text_is_continued(seer, client):
    assert_stands_for(seer, client, {"messages": EARLIER[:2]}, EARLIER[:2], continue_final_message=True)


SAYS_ONE_TWO = GREEDY | {"structured_outputs": {"choice": ["Ünï 猫, two"]}}


@pytest.mark.parametrize(
    ("more", "ending", "block"),
    [
        ({"max_tokens": 9, "extra_body": GREEDY | {"ignore_eos": True}}, ("max_tokens", None), {"type": "text"}),
        ({"extra_body": SAYS_ONE_TWO}, ("end_turn", None), {"text": "Ünï 猫, two"}),
        ({"extra_body": SAYS_ONE_TWO, "stop_sequences": [", t"]}, ("stop_sequence", ", t"), {"text": "Ünï 猫"}),
        ({"extra_body": SAYS_ONE_TWO, "stop_sequences": ["Ü"]}, ("stop_sequence", "Ü"), {"text": ""}),
        (
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
            ("tool_use", None),
            {"name": "weather"},
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_message(more, ending, block, client):
    def described(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, (message.stop_reason, message.stop_sequence), num_input_tokens(message)

    raw = client.messages.with_raw_response.create(**asking("Hi", **more))
    whole = Message.model_validate(raw.http_response.json())  # the client itself checks nothing
    (only_block,), our_ending, _ = described(whole)
    assert our_ending == ending and block.items() <= only_block.items()
    assert whole.id == f"msg_{raw.headers['request-id']}"
    with client.messages.stream(**asking("Hi", **more)) as stream:
        assert described(stream.get_final_message()) == described(whole)


def test_a_call_and_its_result_make_a_round(seer, client):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    asked = client.messages.create(**asking("Weather?", tools=[TOOL], tool_choice=choice))
    (call,) = asked.content
    assert call.name == "weather" and Weather(**call.input)

    content = says("No signal", inline("image", CAT, "image/png"))[0]["content"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": True}
    request = {"tools": [TOOL], "messages": [*says("Weather?"), {"role": "assistant", "content": asked.content}]}
    request["messages"] += says(result, "Again")
    function = {"name": call.name, "arguments": json.dumps(call.input)}
    messages = [
        *says("Weather?"),
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        says("Error: No signal", part("image", CAT))[0] | {"role": "tool", "tool_call_id": call.id},
        *says("Again"),
    ]
    assert_stands_for(seer, client, request, messages, tools=[{"type": "function", "function": FUNCTION}])


def test_thinking_text_and_calls_are_blocks_in_order(puppet):
    client = client_of(puppet, api_key="none")
    calls = [hermes("weather", {"city": city}) for city in ("Oslo", "Lima")]
    lines = "<think>\nHm.\n</think>\n\nOne moment.\n" + "\n".join(calls)
    request = asking(say(lines), model=puppet.model, tools=[TOOL])
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in streamed, client.messages.create(**request):
        thinking, text, oslo, lima = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "One moment.", "tool_use")
        assert [oslo.input, lima.input] == [{"city": "Oslo"}, {"city": "Lima"}] and thinking.signature
    hidden = client.messages.create(**request, thinking={"type": "adaptive", "display": "omitted"})
    assert [block.type for block in hidden.content] == ["text", "tool_use", "tool_use"]

    def count(*content, **more):
        messages = [*says("Hi"), {"role": "assistant", "content": content}]
        messages += says({"type": "tool_result", "tool_use_id": oslo.id, "content": "Rain"})
        return client.messages.count_tokens(model=puppet.model, messages=messages, **more).input_tokens

    assert count(*streamed.content) > count(*streamed.content[1:]), "the template gets the thinking"
    assert count(oslo, thinking={"type": "disabled"}) > count(oslo), "the template closes the thinking"


def test_the_clients_helper_parses_a_format(client):
    assert type(client.messages.parse(**asking("Where?"), output_format=Weather).parsed_output) is Weather


def test_cached_tokens_are_counted_apart(client):
    request = asking("A question that nobody has asked, and that is longer than a page.", max_tokens=1)
    first, second = (client.messages.create(**request) for _ in range(2))
    assert second.usage.cache_read_input_tokens > first.usage.cache_read_input_tokens
    assert num_input_tokens(first) == num_input_tokens(second)


def test_a_key_comes_either_way_and_errors_have_anthropics_shape(seer, client):
    assert client_of(seer, auth_token="sesame").messages.create(**asking("Hi", max_tokens=1)).role == "assistant"
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]
    for asker, request, error_type, kind in [
        (client_of(seer, api_key="wrong"), asking("Hi"), anthropic.AuthenticationError, "authentication_error"),
        (client, asking("Hi", model="other"), anthropic.NotFoundError, "not_found_error"),
        (client, asking(inline("image", CAT[:99], "image/png")), anthropic.BadRequestError, "invalid_request_error"),
    ]:
        with pytest.raises(error_type) as caught:
            asker.messages.create(**request, stream=True)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


BAD_FIELDS = [
    ("max_tokens", {"max_tokens": None}),
    ("max_tokens", {"max_tokens": -1}),
    ("messages", {"messages": []}),
    ("messages", {"messages": "Hi"}),
    ("messages[0].role", {"messages": [{"role": "tool", "content": "Hi"}]}),
    ("messages[0].content", {"messages": [{"role": "user", "content": 1}]}),
    ("messages[0].content[0].type", {"messages": says({"type": "thinking", "thinking": "Hm"})}),
    ("messages[0].content[1].source.type", {"messages": says("Hi", {"type": "image", "source": {"type": "file"}})}),
    ("messages[0].content[0].source.data", {"messages": says({"type": "image", "source": {"type": "base64"}})}),
    ("messages[0].content[0].citations.enabled", {"messages": says(NOTES | {"citations": {"enabled": True}})}),
    ("messages[0].content[0].tool_use_id", {"messages": says({"type": "tool_result"})}),
    ("messages[0].content[0].status", {"messages": says({"type": "tool_result", "tool_use_id": "1", "status": "x"})}),
    ("system", {"system": 1}),
    ("system[0].type", {"system": [NOTES]}),
    ("stop_sequences", {"stop_sequences": [1]}),
    ("stop_sequences", {"stop_sequences": ["x" * 999]}),
    ("top_p", {"top_p": 2}),
    ("container", {"container": "c_1"}),
    ("thinking.type", {"thinking": {"type": "deep"}}),
    ("output_config.effort", {"output_config": {"effort": "utmost"}}),
    ("output_config.format.type", {"output_config": {"format": {"type": "yaml", "schema": {}}}}),
    ("output_config.format", {"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}),
    ("context_management.edits", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
    ("tools[0].type", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
    ("tools[0].name", {"tools": [TOOL | {"name": "a b"}]}),
    ("tools[0].input_schema", {"tools": [TOOL | {"input_schema": {"type": "string"}}]}),
    ("tool_choice.type", {"tool_choice": {"type": "some"}}),
    ("tool_choice.name", {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "time"}}),
]


@pytest.mark.parametrize(("name", "fields"), BAD_FIELDS, ids=[name for name, _ in BAD_FIELDS])
def test_a_bad_field_is_a_400_that_names_it(name, fields, seer):
    reply = seer.request("/v1/messages", {"messages": says("Hi"), "max_tokens": 1, "stream": True} | fields)
    assert (reply.status, reply.json()["type"]) == (400, "error")
    assert name in reply.json()["error"]["message"].replace(":", " ").split()
