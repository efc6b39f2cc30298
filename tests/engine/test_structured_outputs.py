"""Structured output through the library."""

import json
import re

import pytest

from tests.support.asking import assert_same, greedy, limited
from tpu_mm.sampling_params import SamplingParams, StructuredOutputsParams

PATTERN = r"[a-f]{20}-(é|世)[0-9]{5}"


def formed(seed=0, **form):
    return SamplingParams(seed=seed, max_tokens=60, logprobs=0, structured_outputs=StructuredOutputsParams(**form))


def test_forms_share_steps_with_free_answers_and_survive_preemption(llm_of, compiles):
    llm = llm_of("Llama")
    compiles.clear()
    params = [
        greedy(30, min_tokens=5),
        *(formed(seed, regex=PATTERN) for seed in range(4)),
        formed(choice=["a b", "c"]),
    ]
    params.append(formed(json={"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}))
    prompts = [f"Question {number}" for number in range(len(params))]
    alone = [llm.generate(prompt, each)[0] for prompt, each in zip(prompts, params)]
    with limited(llm, num_kv_pages=7):
        assert_same(llm.generate(prompts, params), alone)
        assert llm._engine.core.scheduler.num_preemptions
    *patterns, choice, listed = (each.outputs[0].text for each in alone[1:])
    assert all(re.fullmatch(PATTERN, text) for text in patterns) and len(set(patterns)) == 4
    assert choice in ("a b", "c") and len(json.loads(listed)) == 2 and compiles == []


def test_each_of_n_answers_has_its_own_place_in_the_form(llm_of):
    params = SamplingParams(n=3, max_tokens=60, structured_outputs=StructuredOutputsParams(regex=PATTERN))
    answers = llm_of("Llama").generate("Hi", params)[0].outputs
    assert [(bool(re.fullmatch(PATTERN, x.text)), x.finish_reason) for x in answers] == [(True, "stop")] * 3


@pytest.mark.parametrize("choices", [[f"SKU-{n:05}" for n in range(5000)], ['"\\\n🙂', '"\\\n🙂 2'], [""], ["", "a"]])
def test_any_list_of_choices(choices, llm_of):
    (answer,) = llm_of("Llama").generate("Hi", formed(choice=choices))[0].outputs
    assert answer.text in choices and answer.finish_reason == "stop"


@pytest.mark.parametrize("text", ["{}", "a {} b {}{}"])
def test_fixed_text_may_spell_a_special_token(text, llm_of):
    llm = llm_of("Llama")
    text = text.replace("{}", llm.get_tokenizer().eos_token)
    (answer,) = llm.generate("Hi", formed(choice=[text]))[0].outputs
    assert (answer.text, answer.finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"choice": "ab"}, "choice must be a list"),
        ({"json": "{"}, "cannot be used"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"json": {"const": object()}}, "cannot be used"),
    ],
)
def test_a_bad_form_is_named(form, message, llm_of):
    with pytest.raises(ValueError, match=message):
        llm_of("Llama").generate("Hi", formed(**form))
