"""What the real TPU compiler makes of the full-width models in configs/. Nothing here runs on a TPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE, CONFIGS = Path(__file__).parent, Path(__file__).parents[2] / "configs"
LAYERS = 3
MODELS = {"v5e-4": "llava-1.5-7b", "v6e-1": "llava-1.5-7b", "v5e-16": "llama-3.3-70b"}

pytestmark = pytest.mark.libtpu


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, HERE / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shallow(name, folder):
    """The tower has one layer more, since LLaVA leaves out its last."""
    file = shutil.copytree(CONFIGS / "models" / name, folder) / "config.json"
    config = json.loads(file.read_text())
    config.get("text_config", config)["num_hidden_layers"] = LAYERS
    config.get("vision_config", {})["num_hidden_layers"] = LAYERS + 1
    file.write_text(json.dumps(config))
    return {"model": str(folder)}


def compiled(graphs, folder):
    jobs = [[target, shallow(MODELS[target], folder / target), names] for target, names in graphs.items()]
    return json.loads(output_of("compiled_for_tpu.py", json.dumps(jobs)))


def assert_sound(name, facts):
    plan, kind, split = facts["plan"], name.split()[1].split("-")[0], not name.startswith("v6e-1")
    kernels = {"decode": {"ragged_paged_attention_kernel": LAYERS}, "encode": {"flash_attention": LAYERS}, "sample": {}}
    assert facts["kernels"] == kernels[kind], name
    assert facts["copies"] == [], name
    state = plan[{"decode": "kv_pages", "encode": "embedding_pool", "sample": "sampler"}[kind]]
    assert facts["in_place_bytes"] == pytest.approx(state, rel=0.01), name  # tiles round a few arrays up
    assert facts["temporary_bytes"] < plan["temporaries"], f"{name}: the plan's allowance must cover the compiler's"
    assert 1e-5 < facts["estimated_step_seconds"] < 0.1, name

    # Beside the layers': the embedding table's; the projector's and the patches'; the logits'.
    collectives = {
        "decode": {"all-reduce": 2 * LAYERS + 1},
        "encode": {"all-reduce": 2 * LAYERS + 1, "all-gather": 1},
        "sample": {"all-gather": 1},
    }
    assert facts["collectives"] == (collectives[kind] if split else {}), name


def test_graphs_have_the_kernels_work_in_place_and_reduce_twice_a_layer(tmp_path):
    graphs = compiled({"v5e-4": ["encode-image-576", "decode-16"], "v5e-16": ["decode-16", "spoiled"]}, tmp_path)
    spoiled = graphs.pop("v5e-16 spoiled")
    for name, facts in graphs.items():
        assert_sound(name, facts)
    assert len(spoiled["copies"]) == LAYERS + 1, "the search must find the cache's copies and the weight's"


@pytest.mark.slow
def test_so_do_the_largest_buckets_the_sampler_and_a_single_chip(tmp_path):
    graphs = {"v5e-16": ["decode-2048", "sample-128"], "v6e-1": ["decode-16", "encode-image-576", "sample-8"]}
    for name, facts in compiled(graphs, tmp_path).items():
        assert_sound(name, facts)


@pytest.mark.slow
def test_a_deep_towers_layers_share_their_code_and_their_temporaries():
    job = "v5e-1", {"model": str(CONFIGS / "models" / "gemma-3-4b")}, ["encode-image-512"]
    (facts,) = json.loads(output_of("compiled_for_tpu.py", json.dumps([job]))).values()
    assert facts["temporary_bytes"] < 2**28 and facts["code_bytes"] < 2**25  # 27 layers' own would take 5 times that


@pytest.mark.slow
def test_the_kernels_compile_for_any_heads_on_every_generation():
    """After each target come the dtype, and the stride through the shapes."""
    targets = "v5e-1:bfloat16:1", "v6e-1:float32:4", "v4-2:bfloat16:4", "v5p-2:bfloat16:4", "tpu7x-2:bfloat16:4"
    assert output_of("kernels_for_tpu.py", *targets) == "29 of 29\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"quantization": "int8", "kv_cache_dtype": "fp8"}], ids=["bfloat16", "int8, fp8"]
)
def test_decode_copies_no_weight_and_its_temporaries_are_a_twentieth_of_them(options, tmp_path):
    job = "v5e-1", shallow("llava-1.5-7b", tmp_path / "model") | options, ["decode-16"]
    ((name, facts),) = json.loads(output_of("compiled_for_tpu.py", json.dumps([job]))).items()
    assert facts["copies"] == [], name
    assert facts["temporary_bytes"] < 0.05 * facts["weight_bytes"]
