"""What the compilers make of the graphs, and what their keys depend on."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from precompile.key import key_of
from tests.support.asking import flags, run_command
from tests.support.checkpoints import BUILDERS
from tests.support.fixtures import SMALL
from tpu_mm.config.sources import load_config
from tpu_mm.engine.setup import Setup


def keys(model, **options):
    setup = Setup(load_config({"model": model, **SMALL, **options}))
    return {graph.name: key_of(graph, setup.target) for graph in setup.graphs()}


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


def test_a_steps_work_does_not_grow_with_the_cache_or_the_length_limit(checkpoint_of):
    """The compiler's account. `tpu-mm bench --workload step-cost` has the clock's."""

    def account(**options):
        setup = Setup(load_config({"model": checkpoint_of("Llama"), "max_num_batched_tokens": 16, **options}))
        (executable,) = setup.builder().load(setup.graphs()[:1]).values()
        return executable.memory_analysis().temp_size_in_bytes, executable.cost_analysis()["flops"]

    small = account(max_model_len=512, num_gpu_blocks_override=32)
    assert account(max_model_len=2048, num_gpu_blocks_override=512) == pytest.approx(small, rel=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_tpu_decode_graph_has_the_pallas_kernel_and_updates_kv_in_place(dtype, checkpoint_of):
    options = SMALL | {"model": str(checkpoint_of("Idefics3")), "dtype": dtype, "num_gpu_blocks_override": 8192}
    script = Path(__file__).with_name("compiled_for_tpu.py")
    done = subprocess.run([sys.executable, script, json.dumps(options)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["attention_kernels"] == 2  # one a layer
    assert facts["in_place_bytes"] == facts["kv_bytes"]
    assert facts["temporary_bytes"] < facts["kv_bytes"] / 20


def precompile_for_tpu(*options):
    done = run_command("precompile", "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "family", [name if name == "Qwen2VL" else pytest.param(name, marks=pytest.mark.slow) for name in BUILDERS]
)
def test_every_graph_compiles_for_v5e(family, checkpoint_of, tmp_path):
    options = SMALL | {"model": checkpoint_of(family), "max_num_batched_tokens": 32, "bundle_dir": tmp_path}
    report = precompile_for_tpu("--target", "v5e-1", *flags(options))
    assert (report["target"], report["options"]["dtype"]) == ("v5e-1", "bfloat16")
    assert {graph["graph"] for graph in report["graphs"] if graph["compiled"]} == {
        path.name for path in tmp_path.iterdir()
    }
    assert {"decode-16", "decode-32", "sample-8"} < {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_smolvlm_compiles_for_v5e_with_no_other_option(tmp_path):
    report = precompile_for_tpu("--target", "v5e-1", "--bundle-dir", tmp_path)
    assert "decode-2048" in [graph["graph"] for graph in report["graphs"]]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v5e-1", "v6e-1"])
def test_layers_of_llava_7bs_size_compile(target, checkpoint_of, tmp_path):
    """transformers' default config is LLaVA-1.5-7B's: 32 KV heads, which is the most that the kernel must hold."""
    folder = shutil.copytree(checkpoint_of("Llava"), tmp_path / "model")
    config = hf.LlavaConfig(architectures=["LlavaForConditionalGeneration"])
    config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers = 2, 3
    config.save_pretrained(folder)
    report = precompile_for_tpu("--target", target, "--model", folder, "--bundle-dir", tmp_path / "bundle")
    assert "encode-image-576" in [graph["graph"] for graph in report["graphs"]]
