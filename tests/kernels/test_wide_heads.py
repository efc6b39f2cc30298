"""The TPU's row attention at the heads of Gemma 4's full layers."""

import numpy as np
import pytest
import torch

from tests.kernels.test_attention import metadata_of, normal, run, torch_attention
from tpu_mm.kernels.backend import INTERPRETER
from tpu_mm.kernels.paged_attention import paged_attention


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (4, 2)])
def test_heads_of_512_match_torch_for_the_layer_that_writes_and_one_that_shares(heads, kv_heads):
    q, shared_q = normal(2, 32, heads, 512) / 4
    k, v = normal(2, 32, kv_heads, 512)
    shape = INTERPRETER.page_layout.page_shape(page_size=8, num_kv_heads=kv_heads, head_dim=512, bidirectional=False)
    table = np.array([[4, 0, 5, 2]])
    metadata = metadata_of((table.T * 8 + np.arange(8)).ravel(), [32], table, [0, 32], [1])
    options = {"scale": 0.3, "window": None, "soft_cap": None, "kernel": INTERPRETER.kernel_set.paged}
    written, pages = run(paged_attention, q, k, v, np.zeros((6, *shape), np.float32), metadata, **options)
    shared, _ = run(paged_attention, shared_q, 0 * k, 0 * v, pages, metadata, write=False, **options)

    repeated = [each[None].repeat(heads // kv_heads, axis=2) for each in (k, v)]
    for ours, queries in [(written, q), (shared, shared_q)]:
        expected = torch_attention(queries[None], *repeated, torch.ones(32, 32, dtype=torch.bool).tril())[0]
        np.testing.assert_allclose(ours, expected, atol=1e-5)
