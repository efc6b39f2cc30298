"""How weights are padded, split and read. That the answers stay the same is in tests/models/test_layouts.py."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk

from tests.support.asking import greedy
from tests.support.fixtures import SMALL
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.kernels.backend import CPU, TPU
from tpu_mm.layers.linear import ZERO, Heads
from tpu_mm.runner.weight_layout import arrange_heads


@given(st.integers(1, 40), st.integers(1, 16), st.sampled_from([1, 2, 3, 4, 8, 16, 64]), st.booleans())
def test_each_query_head_lies_once_and_beside_its_kv_head(kv, group, tp_size, tpu):
    arranged = arrange_heads(Heads(kv * group, kv, 64, paged=True), tp_size, (TPU if tpu else CPU).page_layout)
    keys = arranged["kv_heads"].reshape(tp_size, -1)
    queries = arranged["query_heads"].reshape(*keys.shape, -1)
    real = queries != ZERO
    assert sorted(queries[real]) == list(range(kv * group))
    assert (queries // group == keys[..., None])[real].all()
    for dtype in (np.float32, jax.numpy.bfloat16) * tpu:
        get_min_heads_per_blk(queries[0].size, 2 * keys.shape[1], dtype, dtype)  # raises for heads it cannot tile


def test_kv_heads_are_replicated_where_there_are_fewer_than_devices():
    arranged = arrange_heads(Heads(64, 8, 128, paged=True), 16, TPU.page_layout)
    assert arranged["kv_heads"].tolist() == np.arange(8).repeat(2).tolist()
    assert arranged["query_heads"].tolist() == list(range(64))


@pytest.mark.slow
def test_the_vocabularys_padding_is_never_sampled_or_counted(checkpoint_of, llm_of):
    """Its logits are 0, and the bias puts every real one far below that."""
    options = SMALL | {"max_num_batched_tokens": 4, "max_num_seqs": 4}
    llm = LLM(checkpoint_of("Llama"), **options, tensor_parallel_size=4)
    engine_config = llm._engine.engine_config
    vocab = engine_config.model.decoder.vocab_size
    assert engine_config.layout.param_sources["decoder.embed_tokens.weight"].shape[0] > vocab
    params = greedy(20, temperature=1, seed=1, logit_bias=dict.fromkeys(range(vocab), -50))
    split, whole = (each.generate("Hi", params)[0].outputs[0] for each in (llm, llm_of("Llama")))
    assert split.token_ids == whole.token_ids
    assert split.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-3)


@pytest.mark.features
@pytest.mark.parametrize("family", ["Llava", "Qwen2VL"])
def test_the_encoders_work_is_split_over_the_devices(family, checkpoint_of):
    def flops(tp_size):
        engine_config = EngineConfig(
            load_config({"model": checkpoint_of(family), **SMALL, "tensor_parallel_size": tp_size})
        )
        graph = next(graph for graph in engine_config.graphs() if graph.name.startswith("encode"))
        return engine_config.builder().load([graph])[graph.name].cost_analysis()["flops"]

    assert flops(2) < 0.6 * flops(1)
