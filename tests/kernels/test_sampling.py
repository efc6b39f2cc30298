"""The sampler's tokens against the distribution that transformers' own warpers give."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from tpu_mm.kernels.backend import CPU
from tpu_mm.kernels.sampler import SlotState, sample
from tpu_mm.runner.input_batch import all_allowed, empty_sampling_metadata
from tpu_mm.scheduling.output import NON_FINITE

pytestmark = pytest.mark.features

ROWS, VOCAB = 20000, 40
LOGITS = np.random.default_rng(0).standard_normal(VOCAB, np.float32) * 1.5


def sample_tokens(**options):
    metadata = empty_sampling_metadata(ROWS, 1)
    metadata.seed[:, 1], metadata.num_output_tokens[:] = np.divmod(np.arange(ROWS), 100)
    for name, value in options.items():
        getattr(metadata, name)[:] = value
    state = SlotState(np.zeros(1, np.int32), np.zeros((1, VOCAB), np.int32), np.zeros((1, VOCAB), np.float32))
    return np.asarray(
        jax.jit(partial(sample, radix=CPU.sampler_radix))(
            np.tile(LOGITS, (ROWS, 1)), state, metadata, all_allowed(ROWS, VOCAB)
        )[0].token
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 1.0, "top_p": 1e-9},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "min_p": 0.05, "top_k": 12, "top_p": 0.7},
    ],
)
def test_samples_follow_the_filtered_distribution(options):
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None]
    for name, value in options.items():  # in vLLM's order
        scores = warpers[name](value)(None, scores)
    expected, found = scores[0].softmax(-1).numpy(), np.bincount(sample_tokens(**options), minlength=VOCAB) / ROWS
    np.testing.assert_array_equal(found > 0, expected > 0)
    assert (abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / ROWS)).all()


def test_a_greedy_row_stays_greedy_among_random_ones():
    tokens = sample_tokens(temperature=np.arange(ROWS) % 2, top_p=0.9)
    assert set(tokens[0::2]) == {LOGITS.argmax()}
    assert len(set(tokens[1::2])) > 5


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_whose_logits_are_not_finite_is_marked_and_leaves_a_valid_token(temperature):
    logits = np.tile(LOGITS, (5, 1))
    logits[1] = np.nan
    logits[2, 7] = np.nan
    logits[3, 7] = np.inf
    logits[4, 7] = -np.inf  # this only rules the token out
    metadata = empty_sampling_metadata(5, 5)
    metadata.slot[:] = range(5)
    metadata.temperature[:] = temperature
    metadata.top_k[:] = 1
    metadata.logprobs[:] = 2
    state = SlotState(np.zeros(5, np.int32), np.zeros((5, VOCAB), np.int32), np.zeros((5, VOCAB), np.float32))
    output, state = jax.jit(partial(sample, radix=CPU.sampler_radix))(logits, state, metadata, all_allowed(5, VOCAB))
    assert output.token.tolist() == [LOGITS.argmax(), NON_FINITE, NON_FINITE, NON_FINITE, logits[4].argmax()]
    assert np.isfinite(output.logprob).all() and np.isfinite(output.top_logprobs).all()
    assert all(0 <= token < VOCAB for token in state.last_token.tolist())
