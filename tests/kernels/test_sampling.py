"""The sampler's tokens against the distribution that transformers' own warpers give."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf

from precompile.cost import operations
from tpu_mm.kernels.backend import CPU, TPU
from tpu_mm.kernels.sampler import ARGMAX_BLOCK, find_cutoff, sample
from tpu_mm.runner.input_batch import all_allowed, empty_sampling_metadata
from tpu_mm.runner.shapes import slot_state_shapes
from tpu_mm.scheduling.output import NON_FINITE

pytestmark = pytest.mark.features

ROWS, VOCAB = 20000, 40
LOGITS = np.random.default_rng(0).standard_normal(VOCAB, np.float32) * 1.5


jitted_sample = jax.jit(sample, static_argnames="radix")
on_each_backend = pytest.mark.parametrize("radix", [CPU.sampler_radix, TPU.sampler_radix])


def empty_state(num_slots, vocab_size):
    shapes = slot_state_shapes(num_slots=num_slots, vocab_size=vocab_size, max_length=256)
    return jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), shapes)


def sample_tokens(**options):
    metadata = empty_sampling_metadata(ROWS, 1)
    metadata.seed[:, 1], metadata.num_output_tokens[:] = np.divmod(np.arange(ROWS), 100)
    for name, value in options.items():
        getattr(metadata, name)[:] = value
    logits = np.tile(LOGITS, (ROWS, 1))
    output, _ = jitted_sample(
        logits, empty_state(1, VOCAB), metadata, all_allowed(ROWS, VOCAB), radix=CPU.sampler_radix
    )
    return np.asarray(output.token)


def test_greedy_sampling_takes_the_first_best_token_in_any_block():
    vocab_size = 2 * ARGMAX_BLOCK + 7
    best_tokens = [[0], [ARGMAX_BLOCK - 1, ARGMAX_BLOCK], [ARGMAX_BLOCK + 3, ARGMAX_BLOCK + 4], [vocab_size - 1]]
    logits = np.full((len(best_tokens), vocab_size), -9, np.float32)
    for row, tokens in zip(logits, best_tokens):
        row[tokens] = -1
    metadata = empty_sampling_metadata(len(logits), 1)
    allowed = all_allowed(len(logits), vocab_size)
    output, _ = jitted_sample(logits, empty_state(1, vocab_size), metadata, allowed, radix=CPU.sampler_radix)
    assert output.token.tolist() == [tokens[0] for tokens in best_tokens]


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
    output, state = jitted_sample(
        logits, empty_state(5, VOCAB), metadata, all_allowed(5, VOCAB), radix=CPU.sampler_radix
    )
    assert output.token.tolist() == [LOGITS.argmax(), NON_FINITE, NON_FINITE, NON_FINITE, logits[4].argmax()]
    assert np.isfinite(output.logprob).all() and np.isfinite(output.top_logprobs).all()
    assert all(0 <= token < VOCAB for token in state.last_token.tolist())


@on_each_backend
def test_the_cutoff_is_the_kth_largest_weight_to_the_last_bit(radix):
    rng = np.random.default_rng(0)
    # Each row's weights lie within a few bits of each other, within many, or anywhere among the normal numbers.
    lowest, highest = np.float32([np.finfo(np.float32).tiny, 1]).view(np.int32)
    centres = rng.integers(lowest, highest, (300, 1))
    spreads = 2 ** rng.integers(0, 31, (300, 1))
    bits = np.clip(centres + rng.integers(-spreads, spreads, (300, 50)), lowest, highest)
    weights = bits.astype(np.int32).view(np.float32)
    top_k = rng.integers(1, 51, 300)
    cutoffs = jax.jit(partial(find_cutoff, mass_of=jnp.ones_like, radix=radix))(weights, min_mass=top_k)
    np.testing.assert_array_equal(cutoffs, np.sort(weights)[np.arange(300), -top_k])


def kept_by_sorting(logits, temperature, min_p, top_k, top_p):
    """In float64. Tokens that tie stay or go together."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    ordered = np.sort(weights[weights >= min_p])[::-1]
    if top_k:
        ordered = ordered[ordered >= ordered[:top_k][-1]]
    masses = ordered.cumsum()
    return weights >= ordered[np.searchsorted(masses, top_p * masses[-1])]


@on_each_backend
def test_a_seed_draws_the_token_that_it_would_after_sorting(radix):
    rows = 2000
    rng = np.random.default_rng(1)
    steps = rng.choice([1e-6, 0.5, 2], (rows, 1))  # the coarse ones make ties
    logits = (np.round(rng.normal(0, 2, (rows, VOCAB)) / steps) * steps).astype(np.float32)
    metadata = empty_sampling_metadata(rows, 1)
    metadata.seed[:, 1] = range(rows)
    metadata.temperature[:] = rng.uniform(0.5, 4, rows)
    metadata.min_p[:] = rng.choice([0, 1], rows) * rng.uniform(0, 0.3, rows)
    metadata.top_k[:] = rng.choice([0, 1], rows) * rng.integers(1, VOCAB, rows)
    metadata.top_p[:] = np.minimum(rng.uniform(0, 1.3, rows), 1)
    output, _ = jitted_sample(logits, empty_state(1, VOCAB), metadata, all_allowed(rows, VOCAB), radix=radix)

    options = metadata.temperature, metadata.min_p, metadata.top_k, metadata.top_p
    is_kept = np.array([kept_by_sorting(*row) for row in zip(logits, *options)])
    noise = jax.vmap(lambda seed: jax.random.gumbel(jax.random.fold_in(seed, 0), (VOCAB,)))(metadata.seed)
    noisy = logits / metadata.temperature[:, None] + noise
    expected = np.where(is_kept, noisy, -np.inf).argmax(-1)
    np.testing.assert_array_equal(output.token, expected)
    assert (expected != noisy.argmax(-1)).mean() > 0.3


def operations_of(region):
    return [op.operation for op in region.blocks[0]]


def trips_of(loop):
    """A loop whose length is data, as that of the logprobs is, counts once."""
    limits = [op for op in operations_of(loop.regions[0]) if op.name == "stablehlo.constant"]
    return int(np.array(limits[0].attributes["value"])) if limits else 1


def passes_over(shape, region, functions):
    """The reductions of arrays of this shape, times the trips of the loops around them, down the longest branches.

    A reduction counts once for each array of the shape that it depends on, since XLA fuses in what is elementwise.
    """
    sources = {}
    passes = 0
    for op in operations_of(region):
        operands = [operand for operand in op.operands if tuple(operand.type.shape) == shape]
        read = set().union(*(sources.get(operand, {operand}) for operand in operands))
        if op.name == "stablehlo.reduce":
            passes += max(len(read), 1) if operands else 0
        elif op.name == "stablehlo.while":
            passes += trips_of(op) * passes_over(shape, op.regions[1], functions)
        elif op.name == "stablehlo.case":
            passes += max(passes_over(shape, branch, functions) for branch in op.regions)
        else:
            sources |= dict.fromkeys(op.results, read)
            if op.name == "func.call":
                passes += passes_over(shape, functions[op.attributes["callee"].value], functions)
    return passes


def test_top_k_with_top_p_takes_a_quarter_of_a_binary_searchs_passes_on_a_tpu():
    """At Gemma 3's size."""
    shape = rows, vocab_size = 128, 262208
    state = slot_state_shapes(num_slots=rows, vocab_size=vocab_size, max_length=131072)
    logits = jax.ShapeDtypeStruct(shape, np.float32)
    arguments = logits, state, empty_sampling_metadata(rows, rows), all_allowed(rows, vocab_size)

    def passes(radix):
        lowered = jitted_sample.trace(*arguments, radix=radix).lower(lowering_platforms=("tpu",))
        for op in operations(lowered):
            assert "sort" not in op.name and "top_k" not in op.name and op.name != "stablehlo.custom_call"
            assert all(math.prod(result.type.shape) <= math.prod(shape) for result in op.results)
        functions = {op.attributes["sym_name"].value: op.regions[0] for op in lowered.compiler_ir().body.operations}
        return passes_over(shape, functions["main"], functions)

    others = 8  # two for a draw, five for logprobs and one to find NaN
    assert passes(radix=2) - others == 61  # 30 for each cutoff, and one for the mass that top-k leaves
    assert passes(TPU.sampler_radix) - others <= 60 / 4


def test_a_pass_of_the_tpus_search_writes_no_array_of_the_weights_size():
    """By the account of the CPU's compiler."""
    weights = jax.ShapeDtypeStruct((8, 49152), np.float32)
    search = jax.jit(partial(find_cutoff, mass_of=jnp.asarray, radix=TPU.sampler_radix))
    memory = search.lower(weights, min_mass=np.ones(8, np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 10
