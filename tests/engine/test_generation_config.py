"""A checkpoint's own settings, through LLM, generate, the server and batch jobs."""

import json
import re
import shutil

import pytest
import torch

from tests.support.asking import flags
from tests.support.checkpoints.parts import edit_config
from tests.support.fixtures import SMALL
from tests.support.jobs import batch_words, outcomes, row
from tests.support.servers import SCRIPTED, says, serving
from tests.support.transformers_side import Transformers
from tpu_mm import LLM, SamplingParams
from tpu_mm.api.protocol import CompletionRequest
from tpu_mm.cli.main import run
from tpu_mm.sampling_params import StructuredOutputsParams

PROMPT = "the cat is in the rain, the cat"
END = 264  # the tiny Llama's end of sequence
A, B, C = 64, 65, 66  # its tokens for these letters
PRINTABLE = list(range(94))  # its letters, digits and punctuation
NEVER_ENDS = {"suppress_tokens": list(range(len(PRINTABLE), 300))}


@pytest.fixture
def model_with(checkpoint_of, tmp_path_factory):
    def write(family="Llama", **settings):
        folder = shutil.copytree(checkpoint_of(family), tmp_path_factory.mktemp("settings") / family)
        if settings:
            (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return write


def answer(llm, prompt=PROMPT, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 24} | options)
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def theirs(folder, prompt):
    output = Transformers(folder).model.generate(torch.tensor([prompt]), do_sample=False, pad_token_id=0)
    return output[0, len(prompt) :].tolist()


# Each is made from the prompt's tokens, and the answer that it has with no settings.
SETTINGS = {
    "suppress_tokens": lambda _, plain: {"suppress_tokens": [*plain[:3], 10**6]},
    "begin_suppress_tokens": lambda _, plain: {"begin_suppress_tokens": plain[:6]},
    "bad_words_ids": lambda prompt, plain: {"bad_words_ids": [[prompt[-1], plain[0]], plain[2:5], plain[-1:], [END]]},
    "sequence_bias": lambda _, plain: {"sequence_bias": [[plain[:1], -3.0], [[A], 2.5]]},
    "no_repeat_ngram_size": lambda *_: {"no_repeat_ngram_size": 2, "sequence_bias": [[[A], 9.0], [[C], 9.0]]},
    "encoder_no_repeat_ngram_size": lambda *_: {
        "encoder_no_repeat_ngram_size": 2,
        "sequence_bias": [[[220], 20.0], [[C], 15.0]],
    },
    "repetition_penalty": lambda *_: {"repetition_penalty": 3.0, "sequence_bias": [[[A], 4.0]]},
    "min_new_tokens": lambda *_: {"min_new_tokens": 5, "sequence_bias": [[[END], 50.0]]},
    "min_length": lambda prompt, _: {"min_length": len(prompt) + 7, "sequence_bias": [[[END], 50.0]]},
    "max_length": lambda prompt, _: {"max_length": len(prompt) + 21, "max_new_tokens": None},
    "forced_eos_token_id": lambda *_: {"forced_eos_token_id": END},
    "eos_token_id": lambda _, plain: {"eos_token_id": [END, plain[0]]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_answer_is_transformers(name, llm_of, model_with):
    llm = llm_of("Llama")
    prompt, plain = llm.get_tokenizer().encode(PROMPT), answer(llm).token_ids
    settings = {"eos_token_id": END, "max_new_tokens": 24, "do_sample": False, "temperature": 5.0}
    folder = model_with(**settings | SETTINGS[name](prompt, plain))
    (output,) = LLM(folder, **SMALL).generate([prompt])
    assert output.outputs[0].token_ids == theirs(folder, prompt) != plain


def test_a_forced_first_token_follows_a_prompt_of_one_token(llm_of, model_with):
    settings = {"forced_bos_token_id": B, "begin_suppress_tokens": answer(llm_of("Llama"), [A, B]).token_ids[:1]}
    llm = LLM(folder := model_with(max_new_tokens=6, do_sample=False, **settings), **SMALL)
    for prompt in ([A], [A, B]):
        assert llm.generate([prompt])[0].outputs[0].token_ids == theirs(folder, prompt)


@pytest.mark.parametrize("part", [None, "text_config"])
def test_config_json_stands_in_for_generation_config_json(part, model_with, scripted):
    folder, settings = model_with("Gemma3"), {"do_sample": False, "max_length": 20, "begin_suppress_tokens": [A]}
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, **({part: text_config | settings} if part else settings))
    llm = LLM(folder)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0)  # 20 is transformers' old default
    assert answer(llm, max_tokens=2, logit_bias={A: 99, B: 50}).token_ids == [B, A]

    (folder / "generation_config.json").write_text("{}")
    assert answer(LLM(folder), max_tokens=2, logit_bias={A: 99, B: 50}).token_ids == [A, A]


def test_gemma_3_stops_at_the_end_tokens_at_the_top_of_its_config(model_with, scripted):
    edit_config(folder := model_with("Gemma3"), eos_token_id=[A, B])
    ended = answer(LLM(folder), logit_bias={B: 99})
    assert (ended.token_ids, ended.finish_reason) == ([B], "stop")


def test_stop_strings_end_an_answer_beside_the_requests_own(model_with, scripted):
    llm = LLM(model_with(stop_strings=["aaa", "<|im_end|>"]))
    assert answer(llm, logit_bias={A: 99}, stop="b").token_ids == [A] * 3
    assert answer(llm, logit_bias={B: 99}, stop="b").token_ids == [B]
    assert len(answer(llm, logit_bias={A: 99}, ignore_eos=True).token_ids) == 24
    special = llm.get_tokenizer().convert_tokens_to_ids("<|im_end|>")
    assert answer(llm, logit_bias={special: 99}).token_ids == [special]


def test_bans_hold_together_with_a_requests_options(model_with, scripted):
    llm = LLM(model_with(suppress_tokens=[A], begin_suppress_tokens=[B], min_new_tokens=2))
    bias = {END: 99, A: 80, B: 60, C: 40}
    assert answer(llm, logit_bias=bias).token_ids == [C, B, END]
    assert answer(llm, logit_bias=bias, min_tokens=3).token_ids == [C, B, B, END]
    assert answer(llm, logit_bias=bias, max_tokens=1).token_ids == [C]
    assert answer(llm, logit_bias=bias, max_tokens=3, allowed_token_ids=[A, C]).token_ids == [C] * 3
    assert answer(llm, max_tokens=2, allowed_token_ids=[A, B]).token_ids == [B, B]  # nothing else can begin it
    assert answer(llm, logit_bias=bias, structured_outputs=StructuredOutputsParams(regex="[abc]{3}")).text == "cbb"
    assert answer(llm, structured_outputs=StructuredOutputsParams(choice=["b"])).text == "b"
    with pytest.raises(ValueError, match="suppresses every one of allowed_token_ids"):
        answer(llm, allowed_token_ids=[A])


def test_each_of_n_answers_has_its_own_repeats(model_with, scripted):
    params = SamplingParams(n=3, max_tokens=8, allowed_token_ids=list(range(8)))
    (output,) = LLM(model_with(no_repeat_ngram_size=1)).generate([[A]], params)
    assert [sorted(each.token_ids) for each in output.outputs] == [list(range(8))] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "sets num_beams, which is not supported"),
        ({"guidance_scale": 2.0}, "sets guidance_scale"),
        ({"sequence_bias": [[[A, B], 2.0]]}, "sets sequence_bias on a run of several tokens"),
        ({"suppress_tokens": ["a"]}, "has a bad suppress_tokens: 'a' is not a whole number"),
        ({"sequence_bias": [3]}, "has a bad sequence_bias"),
        ({"stop_strings": [""]}, "has a bad stop_strings"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused_by_name(settings, message, model_with):
    with pytest.raises(ValueError, match=f"^generation_config.json of .* {message}"):
        LLM(model_with(**settings))


def test_a_filter_that_is_lacking_refuses_only_a_random_draw(model_with, scripted):
    llm = LLM(model_with(typical_p=0.5, num_beams=1, length_penalty=2.0))
    assert answer(llm).token_ids
    with pytest.raises(ValueError, match="sets typical_p, which is not supported; set temperature to 0"):
        answer(llm, temperature=1)


def test_generate_has_the_checkpoints_settings_at_temperature_0(llm_of, model_with, capsys):
    folder = model_with(do_sample=True, temperature=5.0, repetition_penalty=3.0, max_new_tokens=30, **NEVER_ENDS)
    texts = []
    for penalty, words in ((3.0, []), (1.0, ["--repetition-penalty=1"])):
        assert run(["generate", *flags(SMALL | {"model": folder}), *words, "Hi"]) == 0
        params = SamplingParams(temperature=0, repetition_penalty=penalty, max_tokens=30, allowed_token_ids=PRINTABLE)
        texts.append(llm_of("Llama").chat(says("Hi"), params)[0].outputs[0].text)
        assert capsys.readouterr().out == texts[-1] + "\n"
    assert texts[0] != texts[1]


def test_generate_runs_to_the_contexts_end_and_says_when_it_cuts(model_with, scripted, capsys, log):
    words = ["generate", f"--model={model_with(**NEVER_ENDS)}", "--max-model-len=700", "Hi"]
    assert run(words) == 0
    length = len(capsys.readouterr().out.strip())
    assert length > 650 and log.messages[-1] == f"the answer was cut at {length} tokens; raise --max-model-len for more"
    assert run([*words, "--max-tokens=3"]) == 0
    assert log.messages[-1] == "the answer was cut at 3 tokens; raise --max-tokens for more"
    log.clear()
    assert run([*words, "--stop=a"]) == 0 and "cut" not in log.text


def test_the_server_and_a_batch_job_answer_as_the_library_does(model_with, scripted, tmp_path):
    folder = model_with(do_sample=False, max_new_tokens=40, no_repeat_ngram_size=1, **NEVER_ENDS)
    expected = LLM(folder).chat(says("Hi"))[0].outputs[0].text
    assert re.fullmatch("[!-~]{40}", expected) and len(set(expected)) == 40

    (tmp_path / "in.jsonl").write_text(row("hi", messages=says("Hi")))
    assert run(batch_words(folder, tmp_path / "in.jsonl", tmp_path / "out.jsonl")) == 0
    assert outcomes((tmp_path / "out.jsonl").read_bytes()) == {"hi": expected}
    with serving(folder, command=SCRIPTED) as server:
        reply = server.client.chat.completions.create(model=server.model, messages=says("Hi"))
    assert reply.choices[0].message.content == expected


@pytest.mark.parametrize(("limit", "expected"), [(4, 4), (40, 16)])
def test_a_text_completion_has_the_lower_of_its_own_limit_and_the_checkpoints(limit, expected):
    request = CompletionRequest.parse({"prompt": "Hi"})
    assert request.to_sampling_params({"max_tokens": limit}).max_tokens == expected
