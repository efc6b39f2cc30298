"""Attention's share of the estimates, for two layers of published models, against figures worked out by hand."""

import pytest

from precompile.compile import lower_graph
from precompile.cost import work_of
from scripts.plan_families import CONFIGS
from tests.support.shallow import few_layers, planned_for

pytestmark = pytest.mark.features


@pytest.fixture
def work(tmp_path, lowering_process):
    def count(model, target, graph_name, **options):
        engine_config = planned_for(target, few_layers(CONFIGS / model, tmp_path), **options)
        (graph,) = [graph for graph in engine_config.graphs() if graph.name == graph_name]
        return work_of(lower_graph(graph, engine_config.target, lowering_process), graph.kernel_work)

    return count


def test_a_decode_step_reads_each_requests_context_as_far_as_the_cache_holds_it(work):
    """LLaVA has 32 heads of 128, so 8 on a device. The 500 pages give 16 requests 1,000 tokens each."""
    counted = work("llava-1.5-7b", "v5e-4", "decode-16", num_gpu_blocks_override=500, kv_cache_dtype="fp8")
    assert counted.attention_flops == 2 * 16 * 1000 * (4 * 8 * 128)
    assert counted.kv_bytes == 2 * 16 * 1000 * (2 * 8 * 128)


@pytest.mark.parametrize("target", ["v5e-1", "cpu"], ids=["Pallas", "XLA"])
def test_a_prefill_is_causal_and_stays_in_its_window_with_either_kernel(target, work):
    """Gemma 3 270M has 4 heads of 256 and one KV head. One layer sees 512 tokens, and the other all 2,048."""
    options = {"max_model_len": 2048, "max_num_batched_tokens": 256, "dtype": "bfloat16"}
    counted = work("gemma-3-270m", target, "decode-256", **options)
    assert counted.attention_flops == (256 * 512 + 256 * (1793 + 2048) // 2) * (4 * 4 * 256)
    assert counted.kv_bytes == (767 + 2048) * (2 * 256 * 2)
    # The twin's own products and loops are not counted a second time.
    assert counted.product_flops == 2 * 256 * 2 * 640 * (2 * 1024 + 2 * 256 + 3 * 2048)
    assert counted.loop_bytes == 0


def test_a_recurrent_layer_moves_each_requests_state_twice_whatever_the_context(work):
    """Qwen3.5-0.8B has 16 memories of 128 x 128 and 6,144 channels, and then a layer of 8 heads and 2 KV heads."""
    counted = work(
        "qwen3.5-0.8b", "v5e-1", "decode-16", max_model_len=1024, limit_mm_per_prompt={"image": 0, "video": 0}
    )
    assert counted.attention_flops == 16 * (6 * 16 * 128 * 128 + 1024 * 4 * 8 * 256)
    assert counted.kv_bytes == 16 * (2 * 4 * (16 * 128 * 128 + 3 * 6144) + 1024 * 2 * 2 * 256 * 2)
    assert counted.loop_bytes == 0


def test_a_tile_attends_within_itself(work):
    """CLIP has 577 patches in a tile, and 16 heads of 64."""
    counted = work("llava-1.5-7b", "v5e-4", "encode-image-1152")
    assert counted.attention_flops == 2 * 2 * 577 * 577 * (4 * 4 * 64)


@pytest.mark.parametrize("target", ["v6e-1", "cpu"], ids=["Pallas", "XLA"])
def test_a_windowed_layer_costs_its_windows_and_a_full_one_the_whole_bucket(target, work):
    """Qwen2.5-VL has 4 patches in a token, 64 in a window, and 16 heads of 80."""
    counted = work("qwen2.5-vl-3b", target, "encode-image-1024", max_model_len=2048)
    assert counted.attention_flops == 4096 * (64 + 4096) * (4 * 16 * 80)
