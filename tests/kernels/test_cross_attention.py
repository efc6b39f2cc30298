"""Cross-attention over pages, against attention written out token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_mm.kernels.attention_metadata import CrossAttentionMetadata
from tpu_mm.kernels.cross_attention import CrossPages, cross_attention, cross_page_shape, write_cross_pages

pytestmark = pytest.mark.features
PAGE_SIZE, KV_HEADS, HEADS, DIM = 1100, 2, 4, 8  # three blocks, of which the last is not full
NUM_PAGES = 5
POISONED = 0  # the page that the table's padding names
# Each request's pages, their real keys, and runs of tokens: how many, their first item, their end item, and whether
# they see padding. There is a prefill of several tiles, a prefill and a decode with no item, and two decodes.
REQUESTS = [
    ([3, 1, 3], [385, 1100, 385], [(5, 0, 3, 1), (62, 0, 1, 0), (1, 1, 2, 0), (70, 1, 3, 0), (2, 0, 0, 0)]),
    ([], [], [(3, 0, 0, 0)]),
    ([4], [384], [(1, 0, 1, 0)]),
    ([], [], [(1, 0, 0, 0)]),
    ([1, 4], [7, 384], [(1, 0, 2, 1)]),
]
# With one item at most for each request, a sweep serves a decode on each page, and the loop the others.
SINGLE_ITEMS = [
    ([4], [384], [(1, 0, 1, 0)]),
    ([], [], [(1, 0, 0, 0)]),
    ([3], [385], [(4, 0, 1, 1)]),
    ([1], [7], [(1, 0, 1, 1)]),
    ([4], [384], [(1, 0, 1, 1)]),
    ([3], [385], [(1, 0, 0, 0)]),
]
STEPS = {
    "mixed": (REQUESTS, 160),
    "one token": (REQUESTS[2:3], 1),
    "swept": (SINGLE_ITEMS, 16),
    "too few to sweep": (SINGLE_ITEMS[:3], 16),
}


def metadata_of(requests, num_tokens):
    max_items = max(len(pages) for pages, _, _ in requests)
    table = np.zeros((2, len(requests) + 1, max_items), np.int32)
    seen, starts = [], [0]
    for index, (pages, num_real_keys, runs) in enumerate(requests):
        table[:, index, : len(pages)] = pages, num_real_keys
        seen += [run for count, *run in runs for _ in range(count)]
        starts.append(len(seen))
    by_token = np.array(seen + [(0, 0, 0)] * (num_tokens - len(seen)), np.int32).T
    return CrossAttentionMetadata(*table, np.array([PAGE_SIZE]), np.array([*starts, len(seen)]), *by_token)


def written_out(q, kv_by_page, metadata):
    output = np.zeros_like(q)
    for token in np.flatnonzero(metadata.first_item < metadata.end_item):
        request = np.searchsorted(metadata.query_start_loc, token, side="right") - 1
        parts = []
        for item in range(metadata.first_item[token], metadata.end_item[token]):
            num_keys = PAGE_SIZE if metadata.sees_padding[token] else metadata.num_real_keys[request, item]
            parts.append(kv_by_page[metadata.page_table[request, item]][:, :num_keys])
        k, v = np.concatenate(parts, axis=1).repeat(HEADS // KV_HEADS, axis=2)
        weights = np.exp(np.einsum("hd,khd->hk", q[token], k))
        output[token] = np.einsum("hk,khd->hd", weights / weights.sum(-1, keepdims=True), v)
    return output


@pytest.mark.parametrize(("requests", "num_tokens"), STEPS.values(), ids=STEPS)
def test_each_token_sees_its_own_keys_and_no_nan_of_another_item(requests, num_tokens):
    random = np.random.default_rng(0)
    page_numbers = np.array([3, 1, NUM_PAGES, 4])  # one item is padding
    kv = random.standard_normal((2, len(page_numbers), PAGE_SIZE, KV_HEADS, DIM), np.float32)
    page_shape = cross_page_shape(page_size=PAGE_SIZE, num_kv_heads=KV_HEADS, head_dim=DIM)
    stale = jnp.full((NUM_PAGES, *page_shape), jnp.nan)
    pages = jax.jit(write_cross_pages)(CrossPages(stale, stale), *kv.reshape(2, -1, KV_HEADS, DIM), page_numbers)
    assert np.isnan(np.asarray(pages)[:, [POISONED, 2]]).all()

    q = random.standard_normal((num_tokens, HEADS, DIM), np.float32)
    metadata = metadata_of(requests, num_tokens)
    output = jax.jit(cross_attention, static_argnames="scale")(q, pages, metadata, scale=1.0)
    expected = written_out(q, dict(zip(page_numbers, kv.swapaxes(0, 1))), metadata)
    np.testing.assert_allclose(output, expected, atol=1e-5, rtol=0)
