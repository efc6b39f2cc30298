"""How the memory plan divides the cache between the kinds of layer."""

import pytest
import transformers as hf

from scripts.plan_families import CONFIGS
from tests.support.shallow import planned_for
from tpu_mm.errors import CheckpointError
from tpu_mm.models.families.text import LanguageModel
from tpu_mm.runner.memory_plan import cache_shares, plan_memory


def test_gemma_3_at_16k_tokens_holds_under_a_quarter_of_what_full_attention_would():
    engine_config = planned_for("v5e-4", CONFIGS / "gemma-3-27b", max_model_len=16384)
    full, sliding = cache_shares(engine_config.shapes, tp_size=4)
    assert (full.group, full.layers) == ("full attention", 10)
    assert (sliding.group, sliding.layers) == ("sliding window of 1024", 52)
    bytes_per_token = 2 * 4 * 128 * 2  # keys and values of a device's 4 heads, in bfloat16
    assert full.bytes_per_request == 10 * 16384 * bytes_per_token
    assert sliding.bytes_per_request == 52 * (1024 + 32) * bytes_per_token
    assert full.bytes_per_request + sliding.bytes_per_request <= 62 * 16384 * bytes_per_token / 4


@pytest.mark.parametrize("max_model_len", [2048, 32768])
def test_the_groups_fill_together_and_take_what_the_plan_leaves(max_model_len):
    engine_config = planned_for("v6e-4", CONFIGS / "gemma-3-27b", max_model_len=max_model_len)
    shapes = engine_config.shapes
    full, sliding = cache_shares(shapes, tp_size=4)
    num_requests = full.bytes / full.bytes_per_request
    assert 0 <= sliding.bytes / sliding.bytes_per_request - num_requests < 2  # and the pages of one step's prefill
    plan = plan_memory(engine_config.model, engine_config.layout, shapes)
    assert plan.kv_pages == full.bytes + sliding.bytes
    unused = 0.9 * engine_config.target.chip.memory - plan.resident
    assert 0 <= unused < full.bytes / full.pages + sliding.bytes / sliding.pages


@pytest.mark.parametrize(("max_model_len", "warns"), [(262144, True), (8192, False)])
def test_a_length_that_leaves_a_window_room_for_few_requests_gets_a_warning(max_model_len, warns, log):
    planned_for("v6e-4", CONFIGS / "gemma-4-31b", max_model_len=max_model_len).announce()
    assert ("holds only 3 that fill the window at once; to run more, lower --max-model-len" in log.text) == warns
    assert ("to run more" in log.text) == warns


def test_a_refusal_names_the_group_that_does_not_fit():
    with pytest.raises(ValueError, match=r"\[full attention 0\.00, cross-attention 50\.\d\d\].*--encoder-cache-size"):
        planned_for("v5e-4", CONFIGS / "llama-3.2-11b-vision", encoder_cache_size=999 * 6404)


@pytest.mark.parametrize(
    ("layer_type", "cause"),
    [
        ("chunked_attention", "layer 1 has the type chunked_attention, which is not supported"),
        ("sliding_attention", "has no sliding window in use"),
    ],
)
def test_a_layer_never_falls_back_to_full_attention(layer_type, cause):
    with pytest.raises(CheckpointError, match=cause):
        LanguageModel(hf.Qwen2Config(num_hidden_layers=2, layer_types=["full_attention", layer_type]))
