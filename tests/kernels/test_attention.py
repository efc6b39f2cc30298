from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from tpu_mm.kernels.portable_attention import ragged_paged_attention
from tpu_mm.kernels.tower_attention import packed_attention, tile_attention


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("options", [{}, {"sliding_window": 20, "soft_cap": 2.0}])
@pytest.mark.parametrize(
    ("tokens", "page_size", "requests"),  # each request's new tokens and context
    [
        (1, 16, [(1, 130)]),
        (16, 128, [(1, 1), (1, 200), (5, 5), (1, 64), (1, 65), (2, 70)]),
        (256, 4, [(1, 9), (130, 190), (1, 33), (64, 64)]),
    ],
)
def test_portable_kernel_matches_the_pallas_kernels_reference(tokens, page_size, requests, options):
    slots, pages_each = 7, -(-200 // page_size)
    pages = normal(slots * pages_each, page_size, 4, 8)
    table = np.random.default_rng(0).permutation(len(pages)).reshape(slots, -1).astype(np.int32)
    new, contexts = np.array(requests + [(0, 0)] * (slots - len(requests)), np.int32).T
    layout = contexts, table, np.cumsum([0, *new], dtype=np.int32), np.array([len(requests)], np.int32)
    operands = normal(tokens, 6, 8), pages, *layout
    ours = jax.jit(partial(ragged_paged_attention, sm_scale=0.4, **options))(*operands)
    expected = ref_ragged_paged_attention(*operands, sm_scale=0.4, **options)
    np.testing.assert_allclose(ours[: new.sum()], expected, atol=1e-5)


def torch_attention(q, k, v, mask=None):
    heads_first = (torch.from_numpy(x).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=0.3).transpose(1, 2)


@pytest.mark.parametrize("tpu", [False, True])
def test_tile_attention_matches_torch(tpu):
    q, k, v = normal(3, 2, 37, 4, 8)
    np.testing.assert_allclose(tile_attention(q, k, v, scale=0.3, tpu=tpu), torch_attention(q, k, v), atol=1e-5)


def test_packed_attention_stays_within_segments():
    q, k, v = normal(3, 1, 1024, 2, 8)
    segments = np.repeat([4, 3, 2, 1, 0], [4, 600, 164, 100, 156])
    expected = torch_attention(q, k, v, torch.from_numpy(segments[:, None] == segments))
    np.testing.assert_allclose(jax.jit(partial(packed_attention, scale=0.3))(q, k, v, segments), expected, atol=1e-5)
