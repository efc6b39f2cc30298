"""The experts' kernels against a sum in NumPy, token by token."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from precompile.cost import work_of
from precompile.tracing import Shape
from tpu_mm.kernels import experts_pallas
from tpu_mm.kernels.backend import INTERPRETER, XLA_KERNELS
from tpu_mm.kernels.experts import ExpertWeights, experts_xla, mix_experts, top_k
from tpu_mm.kernels.interpreter import run_alone
from tpu_mm.kernels.twins import ExpertsCase

KERNELS = {"xla": XLA_KERNELS.experts, "pallas": INTERPRETER.kernel_set.experts}
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_dtype = pytest.mark.parametrize("stored_as", ["float32", "int8"])


def operands(stored_as, num_tokens=70, stack=(4, 40, 24)):
    """140 rows are more than a tile of either kernel."""
    return ExpertsCase(Shape((num_tokens, stack[2]), "float32"), 2, Shape(stack, stored_as), "silu").operands()


@cache
def jitted(kernel):
    return jax.jit(partial(mix_experts, kernel=KERNELS[kernel], act="silu"))


def mixed(kernel, *arrays):
    return np.asarray(run_alone(jitted(kernel), *arrays))


def expected_sum(hidden, ids, routing_weights, weights):
    gate, up, down = (stack.astype(np.float64) for stack in weights[:3])
    if weights.gate_scales is not None:
        gate = gate * weights.gate_scales[:, :, None]
        up = up * weights.up_scales[:, :, None]
        down = down * weights.down_scales[:, None, :]
    output = np.zeros(hidden.shape)
    for (token, choice), expert in np.ndenumerate(ids):
        if 0 <= expert < len(gate):
            gates = gate[expert] @ hidden[token]
            gated = gates / (1 + np.exp(-gates)) * (up[expert] @ hidden[token])
            output[token] += routing_weights[token, choice] * gated @ down[expert]
    return output


@each_kernel
@each_dtype
def test_no_token_is_dropped_and_a_nan_stays_with_its_token(kernel, stored_as):
    hidden, spread, routing_weights, weights = operands(stored_as)
    hidden[5] = np.nan
    spread[5] = [1, 2]
    crowded = np.tile(np.int32([3, 0]), (len(hidden), 1))
    elsewhere = np.tile(np.int32([-1, 4]), (len(hidden), 1))
    for ids in (spread, crowded, elsewhere):
        arrays = hidden, ids, routing_weights, weights
        np.testing.assert_allclose(mixed(kernel, *arrays), expected_sum(*arrays), atol=1e-5, equal_nan=True)


def test_one_token_takes_tiles_of_one_row():
    arrays = operands("int8", num_tokens=1)
    np.testing.assert_allclose(mixed("xla", *arrays), expected_sum(*arrays), atol=1e-5)


@pytest.mark.slow
@each_dtype
def test_the_outputs_may_span_several_blocks_and_end_within_one(stored_as, monkeypatch):
    monkeypatch.setattr(experts_pallas, "MAX_BLOCK_OUTPUTS", 128)
    arrays = operands(stored_as, num_tokens=3, stack=(3, 160, 192))
    np.testing.assert_allclose(mixed("pallas", *arrays), expected_sum(*arrays), atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "stored_as", "num_tokens"),
    [("float32", "float32", 4), ("bfloat16", "bfloat16", 1), ("bfloat16", "bfloat16", 4), ("bfloat16", "int8", 1)],
)
def test_the_twins_work_and_memory_do_not_grow_with_the_experts(dtype, stored_as, num_tokens):
    """A loop's body counts once. A product over all the experts would show, as would a wider copy of them."""

    def lowered(num_experts):
        stack = jax.ShapeDtypeStruct((num_experts, 128, 128), stored_as)
        scales = jax.ShapeDtypeStruct((num_experts, 128), "float32") if stored_as == "int8" else None
        weights = ExpertWeights(stack, stack, stack, scales, scales, scales)
        rows = jax.ShapeDtypeStruct((2 * num_tokens, 128), dtype)
        sizes = jax.ShapeDtypeStruct((num_experts,), "int32")
        return jax.jit(partial(experts_xla, act="silu", num_tokens=num_tokens)).lower(rows, sizes, weights)

    few, many = lowered(8), lowered(64)
    assert work_of(many, {}).product_flops == work_of(few, {}).product_flops > 0
    few_bytes, many_bytes = (each.compile().memory_analysis().temp_size_in_bytes for each in (few, many))
    assert many_bytes < 1.05 * few_bytes


def test_top_k_takes_each_expert_once_even_from_ties_and_nan():
    scores = jnp.array([[0.1, 0.5, 0.0, 0.4], [0.0, 1.0, 0.0, 0.0], [np.nan] * 4])
    ids, values = jax.jit(partial(top_k, k=3))(scores)
    assert ids.tolist() == [[1, 3, 0], [1, 0, 2], [0, 1, 2]]
    np.testing.assert_allclose(values[:2], [[0.5, 0.4, 0.1], [1, 0, 0]])
