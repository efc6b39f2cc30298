"""The default length, the encoder's buckets and the memory plan, for published models that take any size."""

import pytest

from precompile.described import described
from precompile.target import attached
from scripts.plan_families import CONFIGS
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.runner.memory_plan import plan_memory


def engine_config_of(model, target, **options):
    return EngineConfig(load_config({"model": CONFIGS / model, **options}), described(target))


@pytest.mark.parametrize(
    ("model", "target", "rows", "length"),
    [
        ("qwen2-vl-2b", "v5e-1", 16384, 18432),
        ("qwen2.5-vl-3b", "v5e-1", 16384, 18432),
        ("qwen2.5-vl-7b", "v5e-4", 16384, 18432),
        ("qwen3-vl-2b", "v5e-1", 16384, 18432),
        ("glm-4.1v-9b", "v5e-4", 6144, 8192),
        ("pixtral-12b", "v5e-4", 4096, 8192),
    ],
)
def test_the_defaults_hold_the_largest_published_image(model, target, rows, length):
    engine_config = engine_config_of(model, target)
    buckets = engine_config.shapes.encoder_buckets["image"]
    assert (buckets[-1], engine_config.shapes.max_model_len) == (rows, length) and len(buckets) <= 10
    assert engine_config.limits.max_num_encoder_embeds == 2048
    assert (
        plan_memory(engine_config.model, engine_config.layout, engine_config.shapes).total
        <= engine_config.target.chip.memory
    )


def test_the_cpu_takes_the_published_size_too():
    engine_config = EngineConfig(load_config({"model": CONFIGS / "qwen2-vl-2b", "dtype": "bfloat16"}), attached())
    assert (
        engine_config.summary()["image-size"]["longest_edge"] == 12845056
        and engine_config.shapes.max_model_len == 18432
    )


@pytest.mark.parametrize(
    ("options", "rows", "length"),
    [
        ({"max_model_len": 4096}, 4096, 4096),
        ({"num_gpu_blocks_override": 100}, 3200, 3200),
    ],
)
def test_the_buckets_follow_the_users_options(options, rows, length):
    shapes = engine_config_of("qwen2-vl-2b", "v5e-1", **options).shapes
    assert (shapes.encoder_buckets["image"][-1], shapes.max_model_len) == (rows, length)


def test_images_follow_a_default_length_that_memory_has_cut():
    """At 18,432 tokens, the largest image's temporaries would leave nothing for the KV cache."""
    engine_config = engine_config_of("qwen2-vl-2b", "v5e-1", dtype="float32", max_num_seqs=512, block_size=256)
    length = engine_config.shapes.max_model_len
    assert 8192 < length < 18432 and engine_config.mm_processor.processors["image"].budget.prompt == length
    assert engine_config.shapes.encoder_buckets["image"][-1] < length + 64
    assert (
        plan_memory(engine_config.model, engine_config.layout, engine_config.shapes).total
        <= engine_config.target.chip.memory
    )


def test_a_refusal_offers_smaller_images():
    options = {"quantization": "int8", "max_model_len": 65536}
    with pytest.raises(ValueError, match=r"a size in --mm-processor-kwargs that gives .* at most 4096 tokens"):
        engine_config_of("qwen2.5-vl-7b", "v5e-1", **options)
