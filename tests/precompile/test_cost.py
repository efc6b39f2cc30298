"""The count of a lowered graph's work, against figures that are worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from precompile.cost import work_of
from precompile.target import CHIPS
from precompile.work import Work

X, W = jnp.ones((4, 8), jnp.float32), jnp.ones((8, 8), jnp.float32)
PRODUCT = Work(product_flops=2 * 4 * 8 * 8, weight_bytes=8 * 8 * 4)
PASS_OVER_X = Work(loop_bytes=4 * 8 * 4)


def work(function, *args):
    return work_of(jax.jit(function).lower(*args), {})


def repeated(times, step, start):
    return lax.fori_loop(0, times, lambda _, value: step(value), start)


def test_a_loop_counts_once_for_each_trip():
    assert work(lambda x, w: repeated(7, lambda x: x @ w, x), X, W) == (PRODUCT + PASS_OVER_X) * 7


def test_nested_loops_multiply():
    def nested(x, w):
        return repeated(3, lambda x: repeated(5, lambda x: x @ w, x), x)

    assert work(nested, X, W) == (PRODUCT + PASS_OVER_X) * 15


def test_a_loop_whose_length_is_data_counts_once():
    assert work(lambda x, w, times: repeated(times, lambda x: x @ w, x), X, W, 7) == PRODUCT + PASS_OVER_X


def test_a_loop_does_not_read_all_of_an_array_that_it_indexes():
    assert work(lambda xs, w: lax.map(lambda x: x @ w, xs), jnp.stack([X] * 6), W) == PRODUCT * 6


def test_a_search_reads_its_array_on_each_trip_and_no_array_of_ones():
    def search(x):
        ones = jnp.ones_like(x)
        return repeated(30, lambda cutoff: jnp.where(x > cutoff, ones, 0).mean(), jnp.float32(0))

    assert work(search, X) == PASS_OVER_X * 30


@pytest.mark.parametrize("order", [1, -1])
def test_the_costliest_branch_counts(order):
    def branching(x, w, flag):
        return lax.cond(flag, *[lambda: x @ w, lambda: x @ w @ w][::order])

    assert work(branching, X, W, True) == PRODUCT * 2


@pytest.mark.parametrize(("layout", "filter_shape"), [("OIHW", (5, 3, 2, 2)), ("HWIO", (2, 2, 3, 5))])
def test_a_convolution_takes_one_filter_for_each_output(layout, filter_shape):
    def convolve(image, filters):
        return lax.conv_general_dilated(image, filters, (2, 2), "VALID", dimension_numbers=("NCHW", layout, "NCHW"))

    expected = Work(product_flops=2 * (5 * 4 * 4) * (3 * 2 * 2), weight_bytes=60 * 4)
    assert work(convolve, jnp.ones((1, 3, 8, 8)), jnp.ones(filter_shape)) == expected


def test_the_roofline_adds_the_products_attention_and_the_loops():
    """A v5e does 197 TFLOP and reads 820 GB in a second."""
    flop_ms, byte_ms = 197 * 10**9, 820 * 10**6
    each_part = Work(
        product_flops=flop_ms,
        weight_bytes=2 * byte_ms,
        attention_flops=8 * flop_ms,
        kv_bytes=byte_ms,
        loop_bytes=byte_ms,
    )
    assert each_part.roofline_seconds(CHIPS["v5e"]) == pytest.approx((2 + 8 + 1) / 1000)
