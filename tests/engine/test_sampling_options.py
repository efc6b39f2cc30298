"""Sampling options through LLM.generate."""

import numpy as np
import pytest
import torch

from tests.support.asking import greedy, limited
from tpu_mm import SamplingParams

PROMPT = "the rain in the hills"


@pytest.fixture
def llm(llm_of):
    return llm_of("Llama")


def answer(llm, params):
    return llm.generate(PROMPT, params)[0].outputs[0]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"logit_bias": {5: 4.0, 70: 3.5}, "repetition_penalty": 0.8, "frequency_penalty": 2, "presence_penalty": -1},
    ],
)
def test_penalties_and_bias_follow_vllms_formulas(llm, transformers_of, options):
    params = greedy(24, **options)
    (output,) = llm.generate(PROMPT, params)
    expected, prompt = [], output.prompt_token_ids
    for _ in range(24):
        logits = transformers_of("Llama").model(torch.tensor([prompt + expected])).logits[0, -1].detach().numpy()
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        for token in set(prompt + expected):
            logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
        for token in set(expected):
            logits[token] -= params.presence_penalty + params.frequency_penalty * expected.count(token)
        expected.append(int(logits.argmax()))
    assert output.outputs[0].token_ids == expected
    assert expected != answer(llm, greedy(24)).token_ids


def test_a_slot_keeps_nothing_of_its_last_request(llm):
    with limited(llm, max_num_seqs=1):
        before = answer(llm, greedy()).token_ids
        answer(llm, greedy(logit_bias={5: 100}, repetition_penalty=2, allowed_token_ids=[5, 6], min_tokens=4))
        assert answer(llm, greedy()).token_ids == before


def test_a_seeded_request_draws_the_same_whatever_shares_its_batch(llm):
    seeded = SamplingParams(seed=7, top_p=0.95, max_tokens=20, ignore_eos=True)
    others = [greedy(3), SamplingParams(top_k=3), SamplingParams(seed=8, top_p=0.95, max_tokens=20, ignore_eos=True)]
    by_itself = answer(llm, seeded).token_ids
    outputs = llm.generate([PROMPT] * 10, [*others * 3, seeded])
    assert outputs[-1].outputs[0].token_ids == by_itself
    assert outputs[2].outputs[0].token_ids != by_itself


@pytest.mark.parametrize("seed", [None, -1])
def test_unseeded_requests_differ(llm, seed):
    assert (
        len(
            {
                tuple(o.outputs[0].token_ids)
                for o in llm.generate([PROMPT] * 4, SamplingParams(seed=seed, ignore_eos=True))
            }
        )
        == 4
    )


def test_n_answers_are_those_of_consecutive_seeds(llm):
    (output,) = llm.generate(PROMPT, SamplingParams(n=11, seed=3))  # more than there are slots
    assert [each.index for each in output.outputs] == list(range(11)) and output.finished
    for each in output.outputs:
        assert each.token_ids == answer(llm, SamplingParams(seed=each.index + 3)).token_ids


def test_logprobs_are_the_models_own_with_ranks(llm, transformers_of):
    (output,) = llm.generate(PROMPT, greedy(1, logprobs=4, logit_bias={9: 100}))
    expected = transformers_of("Llama").greedy({"input_ids": torch.tensor([output.prompt_token_ids])}, 1)[1][0]
    order, found = np.argsort(-expected).tolist(), output.outputs[0].logprobs[0]
    assert list(found) == [9, *order[:4]]
    assert [each.rank for each in found.values()] == [order.index(9) + 1, 1, 2, 3, 4]
    assert [each.logprob for each in found.values()] == pytest.approx(expected[list(found)], abs=1e-4)
    assert found[9].decoded_token == "*"
    assert output.outputs[0].cumulative_logprob == found[9].logprob
    assert [len(top) for top in answer(llm, greedy(2, logprobs=0)).logprobs] == [1, 1]
    assert answer(llm, greedy(logprobs=None)).logprobs is None


def test_eos_stops_unless_ignored_or_too_early(llm):
    eos = llm.get_tokenizer().eos_token_id
    eager = {"temperature": 0, "logit_bias": {eos: 100}, "max_tokens": 6}
    stopped = answer(llm, SamplingParams(**eager))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason, stopped.stop_reason) == ([eos], "", "stop", None)
    ignored = answer(llm, SamplingParams(**eager, ignore_eos=True))
    assert (ignored.token_ids, ignored.finish_reason) == ([eos] * 6, "length")
    late = answer(llm, SamplingParams(**eager, min_tokens=3))
    assert [token == eos for token in late.token_ids] == [False, False, False, True]


def test_stop_ids_and_strings(llm):
    tokenizer = llm.get_tokenizer()
    letters = {"allowed_token_ids": tokenizer.encode("abcdefg"), "temperature": 2, "seed": 1}
    full = answer(llm, greedy(20, **letters))
    assert len(full.text) == 20 and set(full.text) <= set("abcdefg")

    place = full.token_ids.index(token := full.token_ids[5])
    by_id = answer(llm, greedy(20, **letters, stop_token_ids=[token]))
    assert (by_id.token_ids, by_id.text, by_id.stop_reason) == (full.token_ids[: place + 1], full.text[:place], token)

    place = full.text.index(stop := full.text[9:12])
    by_text = answer(llm, greedy(20, **letters, stop=["zz", stop]))
    assert (by_text.text, by_text.finish_reason, by_text.stop_reason) == (full.text[:place], "stop", stop)
    assert by_text.token_ids == full.token_ids[: place + 3]
    assert answer(llm, greedy(20, **letters, stop=stop, include_stop_str_in_output=True)).text == full.text[: place + 3]
    assert len(answer(llm, greedy(20, **letters, stop=stop, min_tokens=15)).token_ids) > 15


def test_an_answer_ends_at_max_model_len(llm):
    (output,) = llm.generate({"prompt_token_ids": [5] * 250}, greedy(None))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (6, "length")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"logprobs": 21},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": ["", "a"]},
        {"logit_bias": {-1: 1}},
        {"repetition_penalty": 0},
        {"prompt_logprobs": -1},
        {"temprature": 1},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SamplingParams(**options)
