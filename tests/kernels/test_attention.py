from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from tests.support.tiers import slow_unless
from tpu_mm.kernels import paged_attention
from tpu_mm.kernels.attention_pallas import flash_attention, row_attention
from tpu_mm.kernels.attention_xla import packed_attention, ragged_paged_attention, tile_attention
from tpu_mm.kernels.page_types import page_dtype

pytestmark = pytest.mark.features


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def interpreted(function, *operands, **options):
    """As one call, and waited for. The interpreter runs JAX operations, which deadlock behind any that we queue."""
    with pallas_tpu.force_tpu_interpret_mode():
        return jax.block_until_ready(jax.jit(partial(function, **options))(*operands))


@pytest.mark.parametrize("options", [{}, {"sliding_window": 20, "soft_cap": 2.0}])
@pytest.mark.parametrize(
    ("tokens", "page_size", "requests"),  # each request's new tokens and context
    [
        (1, 16, [(1, 130)]),
        (16, 128, [(1, 1), (1, 200), (5, 5), (1, 64), (1, 65), (2, 70)]),
        (256, 4, [(1, 9), (130, 190), (1, 33), (64, 64)]),
    ],
)
@pytest.mark.parametrize("kernel", slow_unless(["portable"], ["portable", "row, in interpret mode"]))
def test_our_paged_kernels_match_the_reference_of_jaxs(kernel, tokens, page_size, requests, options):
    slots, pages_each = 7, -(-200 // page_size)
    pages = normal(slots * pages_each, page_size, 4, 8)
    table = np.random.default_rng(0).permutation(len(pages)).reshape(slots, -1).astype(np.int32)
    new, contexts = np.array(requests + [(0, 0)] * (slots - len(requests)), np.int32).T
    layout = contexts, table, np.cumsum([0, *new], dtype=np.int32), np.array([len(requests)], np.int32)
    operands = normal(tokens, 6, 8), pages, *layout
    if kernel == "portable":
        ours = jax.jit(partial(ragged_paged_attention, sm_scale=0.4, **options))(*operands)
    else:
        settings = {"sliding_window": None, "soft_cap": None, "num_kv_pages_per_block": max(48 // page_size, 1)}
        rows = pages.reshape(len(pages), page_size, -1)
        ours = interpreted(row_attention, operands[0], rows, *layout, sm_scale=0.4, **settings | options)
    expected = ref_ragged_paged_attention(*operands, sm_scale=0.4, **options)
    np.testing.assert_allclose(ours[: new.sum()], expected, atol=1e-5)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("tpu", slow_unless([False], [False, True]), ids=["portable", "row, in interpret mode"])
def test_spans_see_ahead_and_nothing_else_does(tpu, window):
    """Three requests' chunks: one crosses a block of the step, and one has causal tokens inside its span."""
    counts, tokens, page = [7, 150, 23], 192, 8
    spans = np.repeat([0, 1, 0, 2, 3, 0, 4, 0, 4, 0], [2, 5, 3, 130, 9, 8, 6, 4, 11, 14])
    ends = {span: place + 1 for place, span in enumerate(spans)} | {0: 0}
    request, starts = np.repeat([0, 1, 2, 3], [*counts, 12]), np.cumsum([0, *counts])
    place, table = np.arange(tokens) - starts[request], np.arange(60).reshape(20, 3).T
    slots = np.where(request < 3, table[request % 3, place // page] * page + place % page, 60 * page)
    layout = [np.array(each, np.int32) for each in (slots, counts, table, starts, [3], [ends[x] for x in spans])]
    q, (k, v) = normal(tokens, 4, 8), normal(2, tokens, 2, 8)
    pages = np.zeros((60, *paged_attention.page_shape(page, 2, 8, tpu, bidirectional=True)), np.float32)
    options = {"scale": 0.3, "window": window, "soft_cap": None, "tpu": tpu}
    ours, _ = interpreted(paged_attention.paged_attention, q, k, v, pages, *layout, **options)

    behind = place[:, None] - place
    seen = (request[:, None] == request) & ((behind >= 0) | ((spans[:, None] == spans) & (spans > 0)))
    mask = torch.from_numpy(seen & (behind < (window or tokens)))
    expected = torch_attention(q[None], k[None].repeat(2, axis=2), v[None].repeat(2, axis=2), mask)[0]
    np.testing.assert_allclose(ours[:180], expected[:180], atol=1e-5)


def torch_attention(q, k, v, mask=None):
    heads_first = (torch.from_numpy(x).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=0.3).transpose(1, 2)


def test_tile_attention_matches_torch():
    q, k, v = normal(3, 2, 37, 4, 8)
    np.testing.assert_allclose(tile_attention(q, k, v, scale=0.3), torch_attention(q, k, v), atol=1e-5)


def test_packed_attention_stays_within_segments():
    q, k, v = normal(3, 1, 1024, 2, 8)
    segments = np.repeat([4, 3, 2, 1, 0], [4, 600, 164, 100, 156])
    expected = torch_attention(q, k, v, torch.from_numpy(segments[:, None] == segments))
    np.testing.assert_allclose(jax.jit(partial(packed_attention, scale=0.3))(q, k, v, segments), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "lengths"),  # tiles, patches, heads and head size; the segments
    [((2, 37, 2, 72), None), ((1, 128, 1, 160), None), ((1, 700, 1, 80), [4, 400, 196, 100])],
)
def test_the_pallas_flash_kernel_matches_torch_in_interpret_mode(shape, lengths):
    q, k, v = normal(3, *shape)
    segments = lengths and np.repeat(np.arange(len(lengths), dtype=np.int32)[::-1], lengths)
    ours = interpreted(flash_attention, q, k, v, segments, scale=0.3)
    expected = torch_attention(q, k, v, lengths and torch.from_numpy(segments[:, None] == segments))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 64), (14, 2, 80), (4, 2, 160)])
def test_the_pallas_paged_wrapper_matches_torch_through_the_kernels_reference(heads, kv_heads, dim, monkeypatch):
    """One request in two chunks, on scattered pages, ending in padding. The widest head takes our own kernel."""

    def reference(*operands, num_kv_pages_per_block, num_queries_per_block, **options):
        return ref_ragged_paged_attention(*operands, **options)

    monkeypatch.setattr(paged_attention, "pallas_attention", reference)
    q, (k, v) = normal(32, heads, dim), normal(2, 32, kv_heads, dim)
    pages = jax.numpy.zeros((6, *paged_attention.page_shape(8, kv_heads, dim, tpu=True)))
    table, chunks = np.array([[4, 0, 5, 2]]), []
    slots = np.where(np.arange(32) < 27, (table.T * 8 + np.arange(8)).ravel(), 6 * 8)
    for start, end in [(0, 16), (16, 27)]:
        step = [x[start : start + 16] for x in (q, k, v)] + [pages, slots[start : start + 16]]
        layout = np.array([end]), table, np.array([0, end - start]), np.array([1])
        layout = [each.astype(np.int32) for each in layout]
        attend = partial(paged_attention.paged_attention, scale=0.3, window=None, soft_cap=None, tpu=True)
        mixed, pages = interpreted(attend, *step, *layout) if dim > 128 else attend(*step, *layout)
        chunks.append(mixed[: end - start])
    shared = [x[None, :27].repeat(heads // x.shape[1], axis=2) for x in (q, k, v)]
    expected = torch_attention(*shared, torch.ones(27, 27, dtype=torch.bool).tril())[0]
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-5)


@pytest.mark.parametrize("tpu", slow_unless([False], [False, True]), ids=["portable", "row, in interpret mode"])
def test_an_fp8_cache_holds_the_nearest_values_and_saturates(tpu):
    q, (k, v) = normal(16, 4, 8), normal(2, 16, 2, 8)
    v[3, 0, 0] = 1000
    pages = np.zeros(
        (2, *paged_attention.page_shape(8, 2, 8, tpu, bidirectional=True)), page_dtype("float32", True, tpu)
    )
    layout = [np.array(each, np.int32) for each in (range(16), [16], [[0, 1]], [0, 16], [1], [0] * 16)]
    options = {"scale": 0.3, "window": None, "soft_cap": None, "tpu": tpu}
    ours, _ = interpreted(paged_attention.paged_attention, q, k, v, pages, *layout, **options)
    near = (torch.from_numpy(x).clamp(max=448).to(torch.float8_e4m3fn).float().numpy() for x in (k, v))
    mask = torch.ones(16, 16, dtype=torch.bool).tril()
    expected = torch_attention(q[None], *(x[None].repeat(2, axis=2) for x in near), mask)[0]
    np.testing.assert_allclose(ours, expected, atol=1e-5, rtol=1e-5)
