"""Filling the buckets."""

import pytest

from benchmarks.padding import padding
from tpu_mm.runner.shapes import CPU, TPU
from tpu_mm.scheduling.limits import best_batch, tokens_to_run

TOKENS = (1, 4, 16, 32, 64, 128, 256)


@pytest.mark.parametrize(
    ("tokens", "others", "step_cost", "expected"),
    [
        (79, 0, 16, 64),  # 64 and 16 cost less than 128
        (79, 0, 256, 79),  # but not where a step costs more than the padding
        (100, 0, 16, 100),  # 64 and 64 do not
        (100, 8, 16, 64),  # the rest joins the others' next step
        (100, 64, 16, 100),  # the others alone fill the smaller bucket
        (125, 8, 16, 125),
        (24, 15, 16, 24),  # the smaller bucket has room for one token a step
    ],
)
def test_a_chunk_is_cut_to_a_bucket_where_that_saves_work(tokens, others, step_cost, expected):
    assert tokens_to_run(TOKENS, tokens, others, step_cost, not others) == expected


def test_a_cut_runs_at_least_half_of_a_chunk():
    for others in range(33):
        for chunk in range(1, TOKENS[-1] - others + 1):
            assert tokens_to_run(TOKENS, others + chunk, others, 16, not others) - others >= chunk / 2, (others, chunk)


@pytest.mark.parametrize(
    ("due", "early", "spare", "expected"),
    [
        ([16] * 13, [], 0, list(range(8))),
        ([30, 100, 32], [], 0, [0, 2]),
        ([64], [64], 999, [0]),  # a full bucket takes nothing on
        ([40], [88, 24], 0, [0, 2]),
        ([40], [88], 0, [0]),
        ([40], [88], 88, [0, 1]),
    ],
)
def test_a_batch_takes_the_pieces_that_fill_a_bucket(due, early, spare, expected):
    assert best_batch((64, 128), due, early, spare) == expected


@pytest.mark.parametrize("usual", [TPU, CPU], ids=["tpu", "cpu"])
def test_under_load_less_than_a_tenth_is_padding(usual):
    assert max(padding(usual, filled=True)) < 0.1
