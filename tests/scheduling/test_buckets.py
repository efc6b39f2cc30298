"""Filling the buckets."""

import random
import time

import pytest

from benchmarks.padding import padding
from tpu_mm.kernels.backend import CPU, TPU
from tpu_mm.scheduling.limits import best_batch, chunk_size

TOKENS = (1, 4, 16, 32, 64, 128, 256)


@pytest.mark.parametrize(
    ("tokens", "others", "step_cost", "expected"),
    [
        (79, 0, 16, 64),  # 64 and 16 cost less than 128
        (79, 0, 256, 79),  # but not where a step costs more than the padding
        (100, 0, 16, 100),  # 64 and 64 do not
        (100, 8, 16, 64),  # the rest runs in the others' next step
        (100, 64, 16, 100),  # the others alone fill the smaller bucket
        (125, 8, 16, 125),
        (24, 15, 16, 24),  # the smaller bucket has room for one token a step
    ],
)
def test_a_chunk_is_cut_to_a_bucket_where_that_saves_work(tokens, others, step_cost, expected):
    assert others + chunk_size(TOKENS, tokens - others, num_other_tokens=others, step_cost=step_cost) == expected


def test_a_cut_runs_at_least_half_of_a_chunk():
    for others in range(33):
        for chunk in range(1, TOKENS[-1] - others + 1):
            assert chunk_size(TOKENS, chunk, num_other_tokens=others, step_cost=16) >= chunk / 2, (others, chunk)


@pytest.mark.parametrize(
    ("due", "early", "budget", "expected"),
    [
        ([16] * 13, [], 0, list(range(8))),
        ([30, 100, 32], [], 0, [0, 2]),
        ([64], [64], 999, [0]),  # a full bucket takes nothing on
        ([40], [88, 24], 0, [0, 2]),
        ([40], [88], 0, [0]),
        ([40], [88], 88, [0, 1]),
    ],
)
def test_a_batch_takes_the_units_that_fill_a_bucket(due, early, budget, expected):
    assert best_batch((64, 128), due, early, budget) == expected


def test_choosing_a_batch_is_quick_however_many_sums_the_units_can_make():
    """Listing the 16,000 sums took about 50 ms, and the bitset takes under 1."""
    rng = random.Random(0)
    sizes = [rng.randint(64, 1500) for _ in range(32)]
    buckets = (256, 512, 1024, 2048, 4096, 8192, 16384)
    seconds = []
    for _ in range(5):
        start = time.thread_time()
        chosen = best_batch(buckets, due=sizes[:16], early=sizes[16:], budget=16384)
        seconds.append(time.thread_time() - start)
    assert min(seconds) < 0.01
    assert chosen[:16] == list(range(16)) and 0.95 * 16384 <= sum(sizes[index] for index in chosen) <= 16384


@pytest.mark.parametrize("backend", [TPU, CPU], ids=["tpu", "cpu"])
def test_under_load_less_than_a_tenth_is_padding(backend):
    assert max(padding(backend.defaults, filled=True)) < 0.1
