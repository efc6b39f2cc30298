"""What the TPU's attention kernels cost, counted from their traced calls and in the interpreter."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import TUNED_BLOCK_SIZES

from precompile.tracing import Shape
from tpu_mm.kernels.backend import INTERPRETER, pallas_kernels
from tpu_mm.kernels.block_sizes import Workload, tuned_blocks
from tpu_mm.kernels.twins import PagedCase, TowerCase


def pallas_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation.params
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from pallas_calls(inner)


def only_call(case, chip):
    (call,) = pallas_calls(jax.make_jaxpr(case.function(pallas_kernels(chip)))(*case.operands()).jaxpr)
    return call


def test_windows_cost_twice_their_own_blocks():
    """Qwen2.5-VL's largest batch. The blocks on the diagonal are the fewest that any windows need."""
    patches, heads = 8320, 2
    call = only_call(TowerCase(Shape((1, patches, heads, 80), "bfloat16"), True, scale=0.1, window=64), "v5e")
    bands, _, queries, _ = call["jaxpr"].invars[0].aval.shape
    _, _, keys, _ = call["jaxpr"].invars[1].aval.shape
    num_scores = math.prod(call["grid_mapping"].grid) * bands * queries * keys
    assert num_scores == 2 * heads * patches * 128


@pytest.mark.slow
def test_packed_images_cost_only_their_own_blocks():
    """A masked value is still multiplied, so NaN in a block of keys shows in each block of queries that reads it."""
    block, num_blocks = 512, 4
    segments = np.repeat(np.int32([3, 2, 1, 0]), [512, 700, 324, 512])
    own = np.array([[1, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]], bool)
    q = k = np.ones((1, block * num_blocks, 1, 8), np.float32)
    v = np.ones_like(q)
    for index in range(num_blocks):  # each block has a column of its own
        v[0, index * block, 0, index] = np.nan
    output = np.asarray(jax.jit(partial(INTERPRETER.kernel_set.tower, scale=0.1))(q, k, v, segments))
    read = np.isnan(output[0, :, 0, :num_blocks]).reshape(num_blocks, block, num_blocks).any(1)
    np.testing.assert_array_equal(read, own)


@pytest.mark.parametrize(("chip", "tokens", "most"), [("v5e", 512, 4096), ("v6e", 512, 4096), ("v6e", 128, 1024)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "page"),  # on a device: Qwen2-7B on one and on four, Llama-8B, LLaVA-7B, Gemma 3
    [(28, 4, (8, 128)), (7, 1, (2, 128)), (32, 8, (16, 128)), (32, 32, (64, 128)), (8, 4, (2048,))],
)
def test_paged_attention_takes_1024_to_4096_keys_a_block(chip, tokens, most, heads, kv_heads, page):
    dim = math.prod(page) // (2 * kv_heads)
    case = PagedCase(
        Shape((tokens, heads, dim), "bfloat16"), kv_heads, Shape((32, *page), "bfloat16"), (2, 256), False, 0.1
    )
    call = only_call(case, chip)
    buffers = call["grid_mapping"].scratch_avals[0]  # [2, pages, page size, ...]
    assert 1024 <= buffers.shape[1] * buffers.shape[2] <= most
    assert 4 * 2 * math.prod(buffers.shape) <= call["compiler_params"].vmem_limit_bytes


@pytest.mark.parametrize(("chip", "table"), [("v5e", "TPU v5"), ("v6e", "TPU v6")])
def test_where_jaxs_table_has_an_entry_it_is_taken_as_it_is(chip, table):
    for (_, _, *workload), (num_pages, num_queries) in list(TUNED_BLOCK_SIZES[table].items())[::7]:
        workload = Workload(*workload)
        blocks = tuned_blocks(chip, workload, itemsize=2)
        assert blocks[:2] == (min(num_pages, workload.max_model_len // workload.page_size), num_queries)
