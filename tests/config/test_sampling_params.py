"""Which values a request's options take, and how they refuse the others."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from tpu_mm import PoolingParams, SamplingParams, StructuredOutputsParams
from tpu_mm.errors import RequestError


@pytest.mark.parametrize("name", ["n", "top_k", "seed", "logprobs", "max_tokens", "min_tokens"])
def test_an_integer_may_be_numpys_or_a_whole_float_but_not_a_bool_a_string_or_a_fraction(name):
    for value in (np.int64(3), 3.0):
        assert repr(getattr(SamplingParams(**{name: value}), name)) == "3"
    for value in (True, "3", 3.5, float("inf")):
        with pytest.raises(RequestError, match=f"^{name} must be .*whole number.*, not {value!r}$") as raised:
            SamplingParams(**{name: value})
        assert raised.value.param == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {1: 10**400}}, "logit_bias must be a mapping from token ids to numbers, not "),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must be a mapping"),
        ({"allowed_token_ids": []}, "allowed_token_ids must be a list of one or more token ids, not []"),
        ({"ignore_eos": "yes"}, "ignore_eos must be True or False, not 'yes'"),
        ({"bad_words": "word"}, "bad_words must be a list of up to 1024 strings"),
        ({"bad_words": [" "]}, "bad_words must be a list"),
        ({"bad_words": ["a"] * 1025}, "bad_words must be a list"),
        ({"prompt_logprobs": 21}, "prompt_logprobs must be a whole number from 0 to 20, not 21"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be a whole number of at least 1, or -1"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs must be a StructuredOutputsParams"),
        ({"min_tokens": 17}, "min_tokens (17) is more than max_tokens (16)"),
        ({"stop": "a", "detokenize": False}, "stop strings need detokenize=True"),
    ],
)
def test_an_error_names_its_field(options, message):
    with pytest.raises(RequestError) as raised:
        SamplingParams(**options)
    assert str(raised.value).startswith(message)
    assert raised.value.param == next(iter(options))


def test_an_unknown_field_is_refused_by_name_unless_it_has_no_effect():
    assert SamplingParams(best_of=1, bad_words=[], prompt_logprobs=None) == SamplingParams()
    with pytest.raises(RequestError, match="sampling option best_of is unknown or not supported"):
        SamplingParams(best_of=2)
    with pytest.raises(RequestError, match=r"pooling option use_activations .* did you mean use_activation\?"):
        PoolingParams(use_activations=True)


def test_copies_are_equal_and_a_clone_is_checked_again():
    params = SamplingParams(logit_bias={"7": 1}, structured_outputs=StructuredOutputsParams(choice=("a", "b")))
    assert params.logit_bias == {7: 1.0}
    copies = [params.clone(), copy.deepcopy(params), dataclasses.replace(params), pickle.loads(pickle.dumps(params))]
    assert copies == [params] * 4
    params.structured_outputs.choice = "ab"
    with pytest.raises(RequestError, match=r"structured_outputs\.choice must be a list of one or more strings$"):
        params.clone()
    params.top_p = 2
    with pytest.raises(RequestError, match="top_p must be above 0 and at most 1, not 2"):
        params.clone()
