"""A value of any type, in any place of a good request, gets an answer or an error of the client's, and never a 500."""

import pytest

from tests.support.asking import photo
from tests.support.media_files import image_file
from tests.support.servers import SCRIPTED, data_url, part, says, serving

pytestmark = pytest.mark.exhaustive

ODD_VALUES = [None, True, -1, 2**70, 1.5, float("nan"), "", "\ud800", [], [None], [[1]], {}, {"type": {}}]
CAT = data_url(image_file(photo("cat", (30, 20))))
SCHEMA = {"type": "object"}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": CAT}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_file", "file_data": CAT}]},
    ],
    "instructions": "Be brief.",
    "max_output_tokens": 1,
    "tools": [{"type": "function", "name": "f", "description": "Does", "parameters": SCHEMA, "strict": False}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "include": [],
    "top_logprobs": 0,
    "stop": "x",
    "seed": 1,
    "priority": 0,
    "cache_salt": "a",
}
DOCUMENT = {"type": "document", "title": "A", "source": {"type": "content", "content": "B"}}
MESSAGE = {
    "messages": [
        *says({"type": "image", "source": {"type": "url", "url": CAT}}, DOCUMENT),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}},
            ],
        },
        *says({"type": "tool_result", "tool_use_id": "1", "content": "2", "is_error": True}),
        {"role": "assistant", "content": "So"},
    ],
    "system": "Be brief.",
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low"},
    "chat_template_kwargs": {},
}
POOLING = {"truncate_prompt_tokens": -1, "truncation_side": "left", "use_activation": True, "priority": 0}
POOLING |= {"cache_salt": "a"}
POOLING_REQUESTS = [
    ("/v1/embeddings", {"input": ["a", [1, 2]], "dimensions": 4, "add_special_tokens": True, **POOLING}),
    ("/v1/embeddings", {"messages": says(part("image", CAT), "Hi"), "mm_processor_kwargs": {}}),
    ("/score", {"queries": ["a"], "documents": ["b", {"text": "c"}], **POOLING}),
    ("/rerank", {"query": "a", "documents": [{"content": says(part("image", CAT), "b")[0]["content"]}], "top_n": 1}),
]


def variants(value, path=""):
    """Yields a description of each change, and the value with that change."""
    for odd in ODD_VALUES:
        yield f"{path} = {odd!a}", odd
    if type(value) in (dict, list):
        for key in list(value) if type(value) is dict else range(len(value)):
            for change, inner in variants(value[key], f"{path}/{key}"):
                changed = value.copy()
                changed[key] = inner
                yield change, changed


def assert_no_500(server, route, body):
    assert server.request(route, body).status == 200
    assert [change for change, changed in variants(body) if server.request(route, changed).status >= 500] == []


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", RESPONSE),
        ("/v1/messages", MESSAGE | {"max_tokens": 1, "stop_sequences": ["x"]}),
        ("/v1/messages/count_tokens", MESSAGE),
    ],
)
def test_the_routes_that_write(route, body, seer):
    assert_no_500(seer, route, body)


def test_the_routes_that_pool(checkpoint_of):
    with serving(checkpoint_of("SmolVLM2"), "--convert=embed", command=SCRIPTED) as server:
        for route, body in POOLING_REQUESTS:
            assert_no_500(server, route, body)
        server.assert_idle()
