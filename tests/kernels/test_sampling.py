"""The sampler's draws against the distribution that transformers' own warpers give."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from tpu_mm.kernels.sampler import SlotState, sample
from tpu_mm.runner.input_batch import all_allowed, empty_settings

pytestmark = pytest.mark.features

ROWS, VOCAB = 20000, 40
LOGITS = np.random.default_rng(0).standard_normal(VOCAB, np.float32) * 1.5


def draw(**options):
    settings = empty_settings(ROWS, 1)
    settings.seed[:, 1], settings.drawn[:] = np.divmod(np.arange(ROWS), 100)
    for name, value in options.items():
        getattr(settings, name)[:] = value
    state = SlotState(np.zeros(1, np.int32), np.zeros((1, VOCAB), np.int32), np.zeros((1, VOCAB), np.float32))
    return np.asarray(jax.jit(sample)(np.tile(LOGITS, (ROWS, 1)), state, settings, all_allowed(ROWS, VOCAB))[0].token)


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
def test_draws_follow_the_filtered_distribution(options):
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
    }
    scores = torch.from_numpy(LOGITS)[None]
    for name, value in options.items():  # in vLLM's order
        scores = warpers[name](value)(None, scores)
    expected, found = scores[0].softmax(-1).numpy(), np.bincount(draw(**options), minlength=VOCAB) / ROWS
    np.testing.assert_array_equal(found > 0, expected > 0)
    assert (abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / ROWS)).all()


def test_a_greedy_row_stays_greedy_among_random_ones():
    tokens = draw(temperature=np.arange(ROWS) % 2, top_p=0.9)
    assert set(tokens[0::2]) == {LOGITS.argmax()}
    assert len(set(tokens[1::2])) > 5
