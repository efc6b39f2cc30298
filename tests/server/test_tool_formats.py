"""Every family's reasoning and calls, whole and streamed, from a model that says what it is told to."""

import asyncio
import json
import re
import time
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple, get_args

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.asking import flags
from tests.support.dialects import DIALECTS, OPTIONS, hermes, serving_puppet
from tests.support.puppet import Puppet, say
from tests.support.scripted import start_runner
from tpu_mm import AsyncEngineArgs, AsyncLLM
from tpu_mm.api.chat_deltas import ChatDelta
from tpu_mm.api.endpoints import Caller, Endpoints
from tpu_mm.api.errors import ApiError
from tpu_mm.api.replies import formats
from tpu_mm.api.replies.parser import ReplyParser, ReplySyntax
from tpu_mm.api.routes import CHAT_ROUTE
from tpu_mm.api.serving import OpenAIServing
from tpu_mm.api.tools import read_tool_choice
from tpu_mm.config.sources import load_config
from tpu_mm.config.values import CallParser, ReasoningParser
from tpu_mm.errors import OptionError

CITY = {"city": {"enum": ["Oslo", "北京"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
FILE = {"path": {"type": "string"}, "text": {"type": "string"}, "mode": {"type": "object"}, "keep": {"type": "boolean"}}
SCHEMAS = {
    "get-weather": {"type": "object", "properties": CITY, "required": list(CITY), "additionalProperties": False},
    "write": {"type": "object", "properties": FILE},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
WEATHER = ("get-weather", {"city": "北京", "days": 2})
CODE = "  if a < b: {\"}]'\n    </tool_call>\\"
WRITE = ("write", {"path": "12", "text": CODE, "mode": {"bits": [6, 4.5, None]}, "keep": True})
THOUGHT = "Is it  cold?\nI wonder."
DRAFT = f"I could write {hermes(*WEATHER)}, but no."

# test_tools.py has Qwen3 on a real server. The exhaustive tier starts one for every dialect.
SLOW = ("Qwen3.5", "GLM", "Mistral3", "Llama", "Pythonic", "NoTools")
WAYS = [("Gemma4", "here"), *(pytest.param((name, "here"), marks=pytest.mark.slow) for name in SLOW)]
WAYS += [pytest.param((name, "server"), marks=pytest.mark.exhaustive) for name in DIALECTS]


class Answer(NamedTuple):
    content: str = ""
    calls: tuple = ()
    reasoning: str = ""
    finish_reason: str = "stop"

    @classmethod
    def of(cls, completion):
        (choice,) = completion.choices
        functions = [call.function for call in choice.message.tool_calls or ()]
        calls = tuple((function.name, json.loads(function.arguments)) for function in functions)
        return cls(choice.message.content or "", calls, getattr(choice.message, "reasoning", ""), choice.finish_reason)


@contextmanager
def engine_here(folder, options):
    async def answer(body):
        with closing(await endpoints.start(CHAT_ROUTE, body, Caller(0, read=None))) as reply:
            if stream := reply.stream():
                return [ChatCompletionChunk.model_validate(event) async for event in stream.events]
            return ChatCompletion.model_validate((await reply.whole()).to_json())

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        patch.setattr("tpu_mm.engine.core.start_runner", start_runner)
        patch.setattr("tests.support.scripted.Script", Puppet)
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, **OPTIONS, **options))
    endpoints = Endpoints(OpenAIServing(engine))
    yield lambda body: asyncio.run(answer(body))
    engine.shutdown()
    engine.input_config.grammars.close()


@contextmanager
def real_server(folder, options):
    with serving_puppet(folder, *flags(options)) as server:
        create = partial(server.client.chat.completions.create, model=server.model, messages=[])
        yield lambda body: create(stream=body["stream"], extra_body=body)


class Model:
    def __init__(self, dialect, create):
        self.dialect = dialect
        self.thought = dialect.thought.format(THOUGHT)
        self.reasoning = THOUGHT if dialect.thought else ""
        self._create = create

    def answer(self, lines, earlier=(), **fields):
        """After its reasoning, if it has any. It also checks that the stream gives the same, with each call whole."""
        messages = [*earlier, {"role": "user", "content": say(self.thought + lines)}]
        body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 600} | fields
        whole = Answer.of(self._create(body | {"stream": False}))
        state = ChatCompletionStreamState()
        streamed_calls = []
        for chunk in self._create(body | {"stream": True}):
            state.handle_chunk(chunk)
            for call in chunk.choices[0].delta.tool_calls or ():
                assert call.id and call.index == len(streamed_calls)
                streamed_calls.append((call.function.name, json.loads(call.function.arguments)))
        assert Answer.of(state.current_completion_snapshot) == whole and tuple(streamed_calls) == whole.calls
        assert whole.reasoning == self.reasoning
        return whole._replace(reasoning="")


@pytest.fixture(scope="module", params=WAYS, ids="-".join)
def model(request, tmp_path_factory):
    name, place = request.param
    dialect = DIALECTS[name]
    start = engine_here if place == "here" else real_server
    with start(dialect.save(tmp_path_factory.mktemp("dialect")), dict(dialect.options)) as create:
        yield Model(dialect, create)


def test_auto_reads_the_familys_own_calls(model):
    text = "Let me look." if model.dialect.calls_follow_text else ""
    calls = WEATHER, WRITE
    assert model.answer(text + model.dialect.write(calls)) == Answer(text, calls, finish_reason="tool_calls")


def test_a_call_that_is_unknown_malformed_or_cut_off_is_text(model):
    unknown = model.dialect.write([("erase", {})])
    malformed = model.dialect.write([WEATHER]).replace("days", 'days<">\n,')
    for text in unknown, malformed:
        assert model.answer(text) == Answer(text)
    whole = model.dialect.write([WRITE])
    cut = model.answer(whole, max_tokens=len(model.thought) + 45)
    assert whole.startswith(cut.content) and "write" in cut.content
    assert cut == Answer(cut.content, finish_reason="length")


def test_a_named_tool_is_called_whatever_the_model_would_say(model):
    answer = model.answer("I will not.", tool_choice={"type": "function", "function": {"name": "get-weather"}})
    ((name, arguments),) = answer.calls
    assert (name, answer.content, answer.finish_reason) == ("get-weather", "", "tool_calls")
    jsonschema.validate(arguments, SCHEMAS[name])


def test_a_strict_tool_is_held_to_its_schema_and_text_stays_free(model):
    assert model.answer("No <need>. ", tools=STRICT_TOOLS) == Answer("No <need>. ")
    wrong = model.dialect.write([("get-weather", {"city": "Atlantis", "days": 0})])
    answer = model.answer(wrong, tools=STRICT_TOOLS, max_tokens=len(model.thought) + 90)
    assert answer.calls
    for name, arguments in answer.calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize(
    "fields",
    [{"tools": [*STRICT_TOOLS, TOOLS[1]]}, {"response_format": {"type": "json_object"}}],
    ids=["strict", "json"],
)
def test_under_a_grammar_a_tool_that_is_not_strict_keeps_the_familys_syntax(model, fields):
    call = "write", {"path": "12", "mode": {"bits": [6, "x"]}}
    assert model.answer(model.dialect.write([call]), **fields).calls == (call,)


def test_a_schema_applies_after_the_reasoning_and_a_conversation_goes_on(model):
    call = {"id": "call_1", "type": "function", "function": {"name": "get-weather", "arguments": '{"days": 2}'}}
    earlier = [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "reasoning": "Look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "-3"},
    ]
    properties = {"name": {"type": "string"}, "days": CITY["days"]}  # it starts as Llama's calls do
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    described = {"type": "json_schema", "json_schema": {"name": "stay", "schema": schema}}
    answer = model.answer('{"name": "Oslo", "days": 0}', earlier, response_format=described)
    assert answer.content.startswith('{"name": "Oslo", "days": ') and not answer.calls
    jsonschema.validate(json.loads(answer.content), schema)
    assert model.answer(model.dialect.write([WEATHER]), response_format=described).calls == (WEATHER,)


FORMATS = {
    "Qwen3": (formats.THINK, formats.HERMES),
    "Qwen3.5": (formats.THINK, formats.QWEN_XML),
    "GLM": (formats.THINK, formats.GLM),
    "Gemma4": (formats.GEMMA_THOUGHT, formats.GEMMA),
    "Mistral3": (formats.MISTRAL_THINK, formats.MISTRAL),
    "Mistral": (None, formats.MISTRAL_LIST),
    "Llama": (formats.THINK, formats.LLAMA),
    "Pythonic": (None, formats.PYTHONIC),
}
PARSERS = {"tool_call_parser": formats.CALL_FORMATS, "reasoning_parser": formats.REASONING_FORMATS}


def parse(name, pieces, has_ended_itself=True, is_reasoning_open=False, tools=TOOLS):
    reasoning, calls = FORMATS[name]
    syntax = ReplySyntax(reasoning, calls, read_tool_choice(tools, "auto", True), calls_replace_text=not calls.opener)
    parser = ReplyParser(syntax, is_reasoning_open)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish("", has_ended_itself)
    delta = ChatDelta(0, parts, token_ids=[], logprobs=None, finish_reason=None, stop_reason=None)
    calls = tuple((call.name, json.loads(call.arguments)) for call in delta.tool_calls)
    return Answer(delta.text, calls, delta.reasoning)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40)
@given(data=st.data())
def test_the_parts_do_not_depend_on_where_the_text_is_cut(name, data):
    reasoning, call_format = FORMATS[name]
    call = DIALECTS[name].write([WRITE])
    words = st.sampled_from([call, *(reasoning or ()), *call_format.markers, *" \n\t;a\"'{}[]<"])
    fragments = st.builds(lambda cut: call[:cut], st.integers(0, len(call)))
    text = "".join(data.draw(st.lists(words | fragments, max_size=8)))
    ending = {"has_ended_itself": data.draw(st.booleans()), "is_reasoning_open": data.draw(st.booleans())}
    assert parse(name, [text], **ending) == parse(name, list(text), **ending)


@pytest.mark.parametrize("name", FORMATS)
def test_no_beginning_of_a_call_is_a_call(name):
    call = DIALECTS[name].write([WRITE])
    for length in range(len(call)):
        assert parse(name, [call[:length]], has_ended_itself=False) == Answer(call[:length])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain \n", Answer(" plain \n")),
        ("Say <think> or <tool_call>.", Answer("Say <think> or <tool_call>.")),
        ("<think>\nunfinished </th", Answer(reasoning="unfinished </th")),
        ("<think>\n\n</think>\n\n  indented", Answer("  indented")),
        (f"Before\n{hermes(*WEATHER)} and after", Answer("Before\n and after", (WEATHER,))),
        (f"<think>open{hermes(*WEATHER)}", Answer(calls=(WEATHER,), reasoning="open")),
        (f"<think>{DRAFT}</think>Sunny.", Answer("Sunny.", reasoning=DRAFT)),
        (f"<think>{DRAFT}</think>{hermes(*WRITE)}", Answer(calls=(WRITE,), reasoning=DRAFT)),
        (hermes(*WEATHER).removesuffix("</tool_call>"), Answer(calls=(WEATHER,))),
        (f"<tool_call>{{</tool_call>{hermes(*WEATHER)}", Answer("<tool_call>{</tool_call>", (WEATHER,))),
        ('<tool_call>{"arguments": "{}", "name": "write"}</tool_call>', Answer(calls=(("write", {}),))),
    ],
    ids=ascii,
)
def test_what_models_write_around_a_call(text, expected):
    assert parse("Qwen3", [text]) == expected


def test_a_call_in_reasoning_that_is_cut_off_is_reasoning():
    assert parse("Qwen3", [DRAFT], has_ended_itself=False, is_reasoning_open=True) == Answer(reasoning=DRAFT)


@pytest.mark.parametrize("name", ["Qwen3", "Mistral3"])
def test_a_long_call_streams_in_time_that_grows_with_its_length(name):
    arguments = {"text": "ab} " * 50_000}
    call = DIALECTS[name].write([("write", arguments)])
    start = time.thread_time()
    assert parse(name, re.findall("(?s).{1,40}", call)).calls == (("write", arguments),)
    assert time.thread_time() - start < 3  # reading the string again for each piece takes over 10 s


@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud800"', "9" * 5000, "[" * 10**5], ids=lambda value: value[:9])
def test_arguments_that_no_response_could_hold_are_text(value):
    text = hermes("write", {"mode": 0}).replace("0", value)
    assert parse("Qwen3", [text]) == Answer(text)


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/level"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": {"not": "a schema"}}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, written, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"level": {"enum": ["1", "2"]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    ((_, arguments),) = parse("Qwen3.5", [DIALECTS["Qwen3.5"].write([("f", {"a": written})])], tools=tools).calls
    assert repr(arguments["a"]) == repr(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shown_call", "options", "problem"),
    [
        ("CALL {{ f }}", {}, "in an unknown format"),
        ("<tool_call>{{ f }}", {"enable_auto_tool_choice": False}, "--no-enable-auto-tool-choice"),
    ],
)
def test_where_auto_is_refused_a_call_can_still_be_required(shown_call, options, problem, tmp_path):
    dialect = DIALECTS["NoTools"]._replace(shown_call=shown_call)
    with engine_here(dialect.save(tmp_path), options) as create:
        model = Model(dialect, create)
        with pytest.raises(ApiError, match=f"the field tool_choice cannot be auto.*{problem}"):
            model.answer("")
        assert model.answer(hermes(*WEATHER), tool_choice="required").calls == (WEATHER,)


@pytest.mark.parametrize(("option", "known"), [("tool_call_parser", CallParser), ("reasoning_parser", ReasoningParser)])
def test_each_parser_is_accepted_and_an_unknown_one_is_named_with_the_other_bad_options(option, known):
    assert get_args(get_args(known)[0]) == tuple(PARSERS[option])
    with pytest.raises(OptionError, match=f"2 options.*{option} is 'kimi', which is not supported; leave it out"):
        load_config({option: "kimi", "port": "abc"})
