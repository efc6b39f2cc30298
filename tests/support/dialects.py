"""A tiny text model for each way of writing reasoning and tool calls, and how such a model would write them."""

import json
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import transformers as hf

from tests.support.checkpoints.parts import byte_tokenizer, save, text_config
from tests.support.servers import serving

PUPPET = ("-m", "tests.support.command", "tests.support.puppet")
OPTIONS = {"max_model_len": 2048, "max_num_batched_tokens": 1024, "max_num_seqs": 8}


class Dialect(NamedTuple):
    write_call: Callable[[str, dict], str]
    shown_call: str | None  # how its template writes an earlier call `f`. None if the template knows no tools
    special_tokens: tuple[str, ...] = ()
    plain_tokens: tuple[str, ...] = ()  # added, but not special
    separator: str = ""
    thought: str = ""  # what the model writes, with {} for its reasoning
    opening: str = ""  # the end of the generation prompt
    calls_follow_text: bool = True
    options: tuple[tuple[str, str], ...] = ()

    @property
    def template(self):
        tools = calls = ""
        if self.shown_call:
            tools = "{% if tools %}<|im_start|>tools: {{ tools | tojson }}<|im_end|>{% endif %}"
            calls = "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + self.shown_call + "{% endfor %}"
        thought = self.thought.format("{{ m.reasoning_content }}")
        return (
            tools + "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}: "
            "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}" + calls + "<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant: " + self.opening + "{% endif %}"
        )

    def write(self, calls):
        return self.separator.join(self.write_call(name, arguments) for name, arguments in calls)

    def save(self, folder):
        tokenizer = byte_tokenizer("<|im_start|>", "<|im_end|>", *self.special_tokens)
        tokenizer.add_tokens(list(self.plain_tokens))
        tokenizer.chat_template = self.template
        config = hf.LlamaConfig(**text_config(tokenizer, num_hidden_layers=1))
        save(folder, hf.LlamaForCausalLM, config, tokenizer)
        return folder


def to_json(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if type(value) is str else to_json(value)


def hermes(name, arguments):
    return f"<tool_call>\n{to_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(name, arguments):
    pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{bare(value)}</arg_value>\n" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}</tool_call>"


def gemma_value(value):
    if type(value) is dict:
        return "{" + ",".join(f"{key}:{gemma_value(inner)}" for key, inner in value.items()) + "}"
    if type(value) is list:
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if type(value) is str else to_json(value)


def gemma(name, arguments):
    return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}"


def mistral_list(name, arguments):
    return f"[TOOL_CALLS]{to_json([{'name': name, 'arguments': arguments}])}"


def llama(name, arguments):
    return to_json({"name": name, "parameters": arguments})


def pythonic(name, arguments):
    return f"[{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
THINKING_OFF = "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}"
DIALECTS = {
    "Qwen3": Dialect(
        hermes,
        "<tool_call>{{ f | tojson }}</tool_call>",
        plain_tokens=QWEN_TOKENS,
        separator="\n",
        thought="<think>\n{}\n</think>\n\n",
        opening=THINKING_OFF + "{% endif %}",
    ),
    "Qwen3.5": Dialect(
        xml,
        "<tool_call><function={{ f.name }}>{{ f.arguments }}</function></tool_call>",
        plain_tokens=QWEN_TOKENS,
        separator="\n",
        thought="{}\n</think>\n\n",
        opening=THINKING_OFF + "{% else %}{{ '<think>\n' }}{% endif %}",
    ),
    "GLM": Dialect(  # no marker is a token here
        glm,
        "<tool_call>{{ f.name }}<arg_key>{{ f.arguments }}</tool_call>",
        separator="\n",
        thought="\n<think>{}</think>\n",
    ),
    "Gemma4": Dialect(
        gemma,
        "<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>",
        special_tokens=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought="<|channel>thought\n{}<channel|>",
    ),
    "Mistral3": Dialect(
        mistral,
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        special_tokens=("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought="[THINK]{}[/THINK]",
    ),
    "Mistral": Dialect(mistral_list, "[TOOL_CALLS][{{ f | tojson }}]", special_tokens=("[TOOL_CALLS]",)),
    "Llama": Dialect(
        llama,
        "{# Environment: ipython #}{{ f | tojson }}",
        special_tokens=("<|python_tag|>",),
        separator="; ",
        calls_follow_text=False,
    ),
    "Pythonic": Dialect(
        pythonic,
        "[{{ f.name }}({{ f.arguments }})]",
        calls_follow_text=False,
        options=(("tool_call_parser", "pythonic"),),
    ),
    "NoTools": Dialect(hermes, None, separator="\n"),
}


@contextmanager
def serving_puppet(folder, *words):
    """A real server, whose model says what `puppet.say` tells it to."""
    with serving(folder, "--max-num-batched-tokens=1024", *words, command=PUPPET) as server:
        yield server
        server.assert_idle()
