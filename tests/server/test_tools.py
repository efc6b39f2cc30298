"""Tool calls and reasoning from a real server, through OpenAI's client and LangChain's."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.support.dialects import hermes
from tests.support.puppet import say
from tests.support.servers import says, serving


class Forecast(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Oslo", "Lima"]
    is_metric: bool


FORECAST = openai.pydantic_function_tool(Forecast)  # which is strict
CLOCK = {"type": "function", "function": {"name": "clock"}}
OSLO = {"city": "Oslo", "is_metric": True}
THOUGHT = "<think>\nHm.\n</think>\n\n"
BOTH_CALLS = hermes("Forecast", OSLO) + "\n" + hermes("clock", {})


def ask(server, lines, extra=None, **options):
    return server.chat(says(say(lines)), extra, **{"max_completion_tokens": 200} | options)


def names(completion):
    return [call.function.name for call in completion.choices[0].message.tool_calls or ()]


def prompt_of(server, completion):
    return server.request("/detokenize", {"tokens": completion.prompt_token_ids}).json()["prompt"]


def test_openais_helpers_parse_a_call_and_send_it_back(puppet):
    options = {"model": puppet.model, "tools": [FORECAST], "temperature": 0}
    messages = says(say(THOUGHT + "One moment.\n" + hermes("Forecast", OSLO)))
    (whole,) = puppet.client.chat.completions.parse(messages=messages, **options).choices
    with puppet.client.chat.completions.stream(messages=messages, **options) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in whole, streamed:
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "One moment.")
        assert (message.tool_calls[0].function.parsed_arguments, choice.finish_reason) == (
            Forecast(**OSLO),
            "tool_calls",
        )

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": say("Cold.")}
        final = puppet.chat(
            [*messages, message, result], {"return_token_ids": True}, **options, max_completion_tokens=9
        )
        assert (final.choices[0].message.content, final.choices[0].message.tool_calls) == ("Cold.", None)
        prompt = prompt_of(puppet, final)
        assert f"{THOUGHT}One moment.<tool_call>" in prompt and json.dumps(OSLO) in prompt
        assert f"tool{result['tool_call_id']}: " in prompt


def test_langchain_runs_a_tool_and_reads_structured_output(puppet):
    @tool
    def add(a: int, b: int) -> str:
        """Adds two numbers."""
        return say(f"It is {a + b}.")

    llm = ChatOpenAI(base_url=f"{puppet.url}/v1", api_key="none", model=puppet.model, temperature=0, max_retries=0)
    agent = llm.bind_tools([add])
    question = HumanMessage(say(THOUGHT + hermes("add", {"a": 2, "b": 3})))
    first, *others = agent.stream([question])
    for reply in agent.invoke([question]), sum(others, first):
        (call,) = reply.tool_calls
        assert agent.invoke([question, reply, add.invoke(call)]).content == "It is 5."
    for method in "function_calling", "json_schema":
        assert type(llm.with_structured_output(Forecast, method=method).invoke(say(THOUGHT + "No."))) is Forecast


def test_tool_choice_decides_what_may_be_called(puppet):
    def called(lines, choice, **options):
        return names(ask(puppet, lines, tools=[FORECAST, CLOCK], tool_choice=choice, **options))

    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    assert called(BOTH_CALLS, "auto") == called(BOTH_CALLS, "required") == ["Forecast", "clock"]
    assert called(BOTH_CALLS, "required", parallel_tool_calls=False) == ["Forecast"]
    assert called(BOTH_CALLS, CLOCK) == ["clock"]
    assert set(called(BOTH_CALLS, only_clock)) == {"clock"}
    assert called("No.", "auto") == [] != called(THOUGHT + "No.", "required")
    assert ask(puppet, BOTH_CALLS, tools=[CLOCK], tool_choice="none").choices[0].message.content == BOTH_CALLS
    twice = hermes("clock", {}) * 2
    assert names(ask(puppet, twice, tools=[CLOCK], parallel_tool_calls=False)) == ["clock"]


def test_each_of_several_answers_has_its_own_calls(puppet):
    options = {"tools": [FORECAST, CLOCK], "n": 2, "temperature": 1, "logprobs": True, "max_completion_tokens": 200}
    with puppet.client.chat.completions.with_streaming_response.create(
        model=puppet.model, messages=says(say(BOTH_CALLS)), stream=True, **options
    ) as response:
        choices = [choice for chunk in response.parse() for choice in chunk.choices]
    calls = {call.id: (choice.index, call.index) for choice in choices for call in choice.delta.tool_calls or ()}
    assert sorted(calls.values()) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    tokens = [each.token for choice in choices if choice.index and choice.logprobs for each in choice.logprobs.content]
    assert "".join(tokens) == BOTH_CALLS + "<|endoftext|>"


def test_reasoning_is_counted_and_can_be_hidden_or_turned_off(puppet):
    shown, hidden = (ask(puppet, THOUGHT + "Yes", {"include_reasoning": include}) for include in (True, False))
    assert shown.choices[0].message.reasoning == "Hm." and not hasattr(hidden.choices[0].message, "reasoning")
    for completion in shown, hidden:
        assert completion.choices[0].message.content == "Yes"
        assert completion.usage.completion_tokens_details.reasoning_tokens == 2 + len("\nHm.\n")

    def is_off(effort, **variables):
        extra = {"return_token_ids": True, "chat_template_kwargs": variables}
        return prompt_of(puppet, ask(puppet, "", extra, reasoning_effort=effort)).endswith("</think>\n\n")

    assert is_off("none") and is_off("high", enable_thinking=False) and not is_off("low")
    bound = ask(puppet, THOUGHT + "no", {"structured_outputs": {"choice": ["yes"]}}, reasoning_effort="none")
    assert (bound.choices[0].message.content, bound.usage.completion_tokens) == ("yes", 4)


def test_a_continued_message_may_be_in_the_middle_of_its_reasoning(puppet):
    messages = [*says(say(" so</think>yes")), {"role": "assistant", "content": "<think>And"}]
    extra = {"continue_final_message": True, "structured_outputs": {"choice": ["yes", "no"]}}
    message = puppet.chat(messages, extra, max_completion_tokens=20).choices[0].message
    assert (message.reasoning, message.content) == ("so", "yes")


def test_tokenize_gives_the_prompt_with_its_tools(puppet):
    fields = {"tools": [FORECAST], "reasoning_effort": "none"}
    tokens = puppet.request("/tokenize", {"messages": says(say("")), **fields}).json()["tokens"]
    completion = ask(puppet, "", {"return_token_ids": True}, **fields)
    assert completion.prompt_token_ids == tokens and "The weather in a city." in prompt_of(puppet, completion)


def test_a_schema_that_cannot_bind_a_call_is_a_400_only_where_it_must(puppet):
    parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert names(ask(puppet, hermes("f", {"a": []}), tools=tools)) == ["f"]
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        ask(puppet, "", tools=tools, tool_choice="required")
    assert caught.value.param == "tools"


def test_a_lower_priority_value_goes_first(puppet):
    def num_finished():
        return puppet.metrics()["vllm:request_success_total"]

    before = num_finished()
    crowd = {"n": 64, "temperature": 1, "max_completion_tokens": 2000}
    with puppet.chat(says("Hi"), {"priority": 5, "ignore_eos": True}, stream=True, **crowd):
        idle = ask(puppet, "Last", {"priority": 9}, stream=True)
        assert ask(puppet, "First", {"priority": 1.0}).choices[0].message.content == "First"
        assert num_finished() == before + 1
    assert "".join(chunk.choices[0].delta.content for chunk in idle) == "Last"


@pytest.mark.exhaustive
def test_real_weights_that_know_no_tools_make_valid_calls():
    """SmolLM2's template has no place for tools. It calls one by itself only once it has seen a call."""

    def weather(parameters, strict=False):
        return {"type": "function", "function": {"name": "get_weather", "parameters": parameters, "strict": strict}}

    def call(messages, tool, **options):
        options |= {"tools": [tool], "max_completion_tokens": 60, "parallel_tool_calls": False}
        message = server.chat(messages, **options).choices[0].message
        chunks = server.chat(messages, stream=True, **options)
        (streamed,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert [streamed.function.arguments] == [call.function.arguments for call in message.tool_calls]
        return message, json.loads(streamed.function.arguments)

    any_city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    properties = {"city": {"enum": ["Oslo", "Lima"]}, "is_metric": {"type": "boolean"}}
    two_cities = {"type": "object", "properties": properties, "required": list(properties)}
    question = says("What is the weather in Paris?")
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", "--max-num-seqs=1", "--dtype=float32") as server:
        for choice in "required", {"type": "function", "function": {"name": "get_weather"}}:
            message, arguments = call(question, weather(any_city), tool_choice=choice)
            assert arguments == {"city": "Paris"}
        again = [*question, message, *says("What is the weather in Rome?")]
        assert call(again, weather(two_cities))[1] == {"city": "Rome"}
        Forecast.model_validate(call(again, weather(two_cities, strict=True))[1])
        server.assert_idle()
