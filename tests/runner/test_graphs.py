"""What the graphs' keys and costs depend on."""

import json
import shutil

import pytest

from precompile.graph import key_of
from tests.support.fixtures import SMALL
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig


def keys(model, **options):
    engine_config = EngineConfig(load_config({"model": model, **SMALL, **options}))
    return {graph.name: key_of(graph, engine_config.target) for graph in engine_config.graphs()}


def test_keys_ignore_paths_names_and_seeds(checkpoint_of, tmp_path):
    copy = shutil.copytree(checkpoint_of("Qwen2VL"), tmp_path / "another-name")
    config = json.loads((copy / "config.json").read_text()) | {"_name_or_path": "x/y", "transformers_version": "4.0"}
    (copy / "config.json").write_text(json.dumps(config, indent=8, sort_keys=True))
    assert keys(copy, seed=9, bundle_dir=tmp_path, enable_prefix_caching=False) == keys(checkpoint_of("Qwen2VL"))


def test_keys_follow_the_config_and_each_graphs_own_shapes(checkpoint_of, tmp_path):
    usual, more_pages = keys(checkpoint_of("Qwen2VL")), keys(checkpoint_of("Qwen2VL"), num_gpu_blocks_override=99)
    assert {name.split("-")[0] for name in usual if usual[name] != more_pages[name]} == {"decode", "allocate"}
    copy = shutil.copytree(checkpoint_of("Qwen2VL"), tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | {"rope_theta": 5.0}))
    assert keys(copy)["decode-1"] != usual["decode-1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "more"), [(1, {}), (16, {}), (4, {"dtype": "bfloat16"}), (4, {"kv_cache_dtype": "fp8"})]
)
def test_a_steps_work_does_not_grow_with_the_cache_or_the_length_limit(tokens, more, checkpoint_of):
    """The compiler's account. `tpu-mm bench --workload step-cost` has the clock's."""

    def account(**options):
        engine_config = EngineConfig(
            load_config({"model": checkpoint_of("Llama"), "max_num_batched_tokens": tokens, **more, **options})
        )
        (executable,) = engine_config.builder().load(engine_config.graphs()[:1]).values()
        return executable.memory_analysis().temp_size_in_bytes, executable.cost_analysis()["flops"]

    small = account(max_model_len=512, num_gpu_blocks_override=32)
    assert account(max_model_len=2048, num_gpu_blocks_override=512) == pytest.approx(small, rel=0.05)


@pytest.mark.features
@pytest.mark.parametrize("family", ["Qwen25VL", "Glm4v"])
def test_a_towers_memory_grows_linearly_with_the_patches(family, checkpoint_of):
    """By the compiler's account. Whole scores would take 4 times as much for twice the patches."""
    options = {"max_model_len": 2048, "mm_processor_kwargs": {"max_pixels": 2048 * 28 * 28}}
    engine_config = EngineConfig(load_config({"model": checkpoint_of(family), **options}))
    graphs = [graph for graph in engine_config.graphs() if graph.name in ("encode-image-1024", "encode-image-2048")]
    large, small = (report.temporary_bytes for report in engine_config.builder().store(graphs))
    assert small < large < 2.1 * small
