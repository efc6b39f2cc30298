"""The gated delta rule's kernel, against the rule applied a token at a time in float64."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_mm.kernels.attention_metadata import NO_STATE, RecurrentMetadata
from tpu_mm.kernels.gated_delta import CHUNK, DECODE_GROUP, Filters, States, Tokens, gated_delta

pytestmark = pytest.mark.features
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, TAPS = 2, 6, 8, 12, 4
NUM_PAGES = 40
MAX_SEGMENTS = 36
NUM_TOKENS = 200
run = jax.jit(gated_delta)


class Segment(NamedTuple):
    length: int
    source: int
    target: int


def metadata_of(segments, num_decodes=0):
    """Padding names page 0, which a live segment may use too."""
    padded = [*segments, *[Segment(0, 0, 0)] * (MAX_SEGMENTS - len(segments))]
    lengths, sources, targets = zip(*padded)
    fields = np.cumsum([0, *lengths]), sources, targets, [len(segments)], [num_decodes]
    return RecurrentMetadata(*(np.array(field, np.int32) for field in fields))


def operands_of(random, num_tokens=NUM_TOKENS, num_pages=NUM_PAGES):
    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    rates = np.geomspace(1e-3, 16, VALUE_HEADS, dtype=np.float32)  # from a long memory to almost none
    tokens = Tokens(
        q=normal(num_tokens, KEY_HEADS, KEY_DIM),
        k=normal(num_tokens, KEY_HEADS, KEY_DIM),
        v=normal(num_tokens, VALUE_HEADS, VALUE_DIM),
        log_decay=-rates * np.abs(normal(num_tokens, VALUE_HEADS)),
        beta=random.random((num_tokens, VALUE_HEADS), np.float32),
    )
    key_width, value_width = KEY_HEADS * KEY_DIM, VALUE_HEADS * VALUE_DIM
    filters = Filters(normal(key_width, TAPS), normal(key_width, TAPS), normal(value_width, TAPS))
    states = States(
        qk_history=normal(num_pages, (TAPS - 1) * 2 * key_width),
        v_history=normal(num_pages, (TAPS - 1) * value_width),
        memory=normal(num_pages, VALUE_HEADS, KEY_DIM, VALUE_DIM),
    )
    return tokens, filters, states


def token_by_token(tokens, filters, states, segments):
    states = States(*(pool.astype(np.float64) for pool in states))
    output = np.zeros(tokens.v.shape)
    key_width = KEY_HEADS * KEY_DIM
    row = 0
    for length, source, target in segments:
        *histories, memory = (np.zeros_like(pool[0]) if source == NO_STATE else pool[source] for pool in states)
        history = np.hstack([each.reshape(TAPS - 1, -1) for each in histories])
        for q, k, v, log_decay, beta in zip(*(field[row : row + length] for field in tokens)):
            window = np.vstack([history, np.concatenate([q.ravel(), k.ravel(), v.ravel()])])
            history = window[1:]
            mixed = (window * np.concatenate(filters).T).sum(0)
            q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [key_width, 2 * key_width])
            q, k = (each.reshape(KEY_HEADS, -1).repeat(VALUE_HEADS // KEY_HEADS, 0) for each in (q, k))
            q, k = (each / np.sqrt((each**2).sum(1, keepdims=True) + 1e-6) for each in (q, k))
            memory = memory * np.exp(log_decay.astype(np.float64))[:, None, None]
            error = v.reshape(VALUE_HEADS, -1) - np.einsum("hk,hkv->hv", k, memory)
            memory = memory + np.einsum("h,hk,hv->hkv", beta, k, error)
            output[row] = np.einsum("hk,hkv->hv", q, memory) / KEY_DIM**0.5
            row += 1
        states.qk_history[target] = history[:, : 2 * key_width].ravel()
        states.v_history[target] = history[:, 2 * key_width :].ravel()
        states.memory[target] = memory
    return output, states


def assert_follows_the_rule(operands, segments, num_decodes=0):
    ours = run(*operands, metadata_of(segments, num_decodes))
    for array, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(token_by_token(*operands, segments))):
        np.testing.assert_allclose(array, expected, atol=2e-5, rtol=2e-5)


def random_step(random, num_tokens):
    """Decodes, and then segments that share a few pages, so that they read and overwrite each other's."""
    pages = random.permutation(NUM_PAGES)
    num_decodes = min(random.choice([0, 1, 3, DECODE_GROUP, DECODE_GROUP + 5]), num_tokens)
    segments = [Segment(1, page, page) for page in pages[:num_decodes]]
    shared = pages[-4:]
    num_left = num_tokens - num_decodes - random.choice([0, 0, 3])
    while num_left > 0 and len(segments) < MAX_SEGMENTS:
        length = min(random.choice([1, 2, 3, 4, 17, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 2]), num_left)
        segments.append(Segment(length, random.choice([NO_STATE, *shared]), random.choice(shared)))
        num_left -= length
    return segments, num_decodes


@pytest.mark.parametrize("num_tokens", [1, 12, NUM_TOKENS])
def test_follows_the_rule_however_a_step_is_cut(num_tokens):
    for seed in range(20):
        random = np.random.default_rng(seed)
        assert_follows_the_rule(operands_of(random, num_tokens), *random_step(random, num_tokens))


def test_a_step_with_no_segments_touches_nothing():
    tokens, filters, states = operands_of(np.random.default_rng(0))
    output, new_states = run(tokens, filters, states, metadata_of([]))
    assert not output.any()
    assert all(map(np.array_equal, new_states, states))


def test_keys_that_repeat_lose_no_precision():
    """As a plain part of an image gives them. It is the worst case for the triangular system."""
    tokens, filters, states = operands_of(np.random.default_rng(0))
    tokens.k[:] = tokens.k[0]
    tokens.beta[:] = 0.999
    tokens.log_decay[:] = 0
    assert_follows_the_rule((tokens, filters, states), [Segment(NUM_TOKENS, NO_STATE, 1)])


def test_small_decays_after_a_huge_one_are_kept():
    tokens, filters, states = operands_of(np.random.default_rng(0))
    tokens.log_decay[2] = -1e5
    assert_follows_the_rule((tokens, filters, states), [Segment(CHUNK, 0, 0)])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("victim", range(5))
def test_a_nan_reaches_no_other_segment(victim, poison):
    """Nor does one in the padding's rows, in a page that is not read, or in one that a new request takes over."""
    segments = [Segment(1, 3, 3), Segment(1, 0, 0), Segment(70, NO_STATE, 5), Segment(2, 6, 7), Segment(9, 8, 8)]
    metadata = metadata_of(segments, num_decodes=2)
    tokens, filters, states = operands_of(np.random.default_rng(0))
    clean_output, clean_states = jax.tree.map(np.array, run(tokens, filters, states, metadata))

    starts = metadata.segment_start_loc
    rows = slice(starts[victim], starts[victim + 1])
    for field in tokens:
        field[rows] = field[starts[-1] :] = poison
    for pool in states:
        pool[np.setdiff1d(range(NUM_PAGES), [segment.source for segment in segments])] = poison
    output, new_states = jax.tree.map(np.array, run(tokens, filters, states, metadata))

    assert np.isnan(output[rows]).all()
    output[rows] = clean_output[rows]
    np.testing.assert_array_equal(output, clean_output)
    other_pages = [segment.target for segment in segments if segment != segments[victim]]
    for pool, clean_pool in zip(new_states, clean_states):
        np.testing.assert_array_equal(pool[other_pages], clean_pool[other_pages])


@pytest.mark.parametrize("num_tokens", [1, 64])
def test_no_pool_is_copied(num_tokens):
    """In bfloat16, where XLA's CPU device would widen a whole pool of that type to write one page."""
    tokens, filters, states = operands_of(np.random.default_rng(0), num_tokens, num_pages=1)
    narrow = partial(jnp.asarray, dtype=jnp.bfloat16)
    tokens = tokens._replace(q=narrow(tokens.q), k=narrow(tokens.k), v=narrow(tokens.v))
    pools = States(*(jax.ShapeDtypeStruct((50_000, *pool.shape[1:]), pool.dtype) for pool in states))
    lowered = jax.jit(gated_delta, donate_argnums=2).lower(
        tokens, Filters(*map(narrow, filters)), pools, metadata_of([])
    )
    smallest_pool = min(pool.size * pool.dtype.itemsize for pool in pools)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < smallest_pool / 4
