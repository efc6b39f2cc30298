"""tpu-mm precompile for TPUs that are not here, in real processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.asking import flags, run_command
from tests.support.fixtures import SMALL
from tpu_mm.cli.main import run
from tpu_mm.models.registry import FAMILIES

ROOT = Path(__file__).parents[2]
COMMAND = sys.executable, "-m", "tpu_mm", "precompile"
FEW_BUCKETS = SMALL | {"max_num_batched_tokens": 16}
GIB = 2**30
ONLY_CONFIGS = shutil.ignore_patterns("*.safetensors", "tokenizer*", "*.jinja")


def report_of(*options):
    done = run_command("precompile", "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def resident_bytes(pid):
    """Of a process and its children. Pages that they share count for each."""
    try:
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split()
    except OSError:  # it has just ended
        return 0
    return own + sum(map(resident_bytes, children))


@pytest.mark.libtpu
def test_an_interrupted_run_for_a_slice_resumes_and_reports(checkpoint_of, tmp_path):
    model, bundle = shutil.copytree(checkpoint_of("Qwen2VL"), tmp_path / "model", ignore=ONLY_CONFIGS), tmp_path / "b"
    options = ["--target", "v5litepod-16", *flags(FEW_BUCKETS | {"model": model, "bundle_dir": bundle})]
    with subprocess.Popen([*COMMAND, *options], stderr=subprocess.PIPE, text=True) as first:
        while first.poll() is None and not list(bundle.glob("*/*.graph")):
            time.sleep(0.02)
        first.send_signal(signal.SIGTERM)
        assert "SIGTERM" not in first.communicate()[1], "libtpu's crash report"
    kept = {path.parent.name for path in bundle.glob("*/*.graph")}

    report = report_of(*options)
    assert [report[name] for name in ("target", "devices", "hosts")] == ["v5e-16", 16, 4]
    graphs, memory = {each["graph"]: each for each in report["graphs"]}, report["bytes_per_device"]
    assert {name for name in graphs if not graphs[name]["compiled"]} == kept < graphs.keys() and kept
    assert graphs.keys() == {path.name for path in bundle.iterdir()} > {"decode-16", "sample-8", "connect"}
    assert all(each["compile_seconds"] > 0 and 0 < each["estimated_step_seconds"] < 0.1 for each in graphs.values())
    assert memory["temporaries"] == max(each["temporary_bytes"] for each in graphs.values())
    assert memory["kv_pages"] == report["options"]["kv-pages"] * 32 * (2 * 2 * 128) * 2  # 2 layers, 1 KV head a chip
    assert memory.pop("capacity") == 15.75 * GIB and memory.pop("total") == sum(memory.values())

    table = run_command("precompile", *options, "--require-bundle").stdout
    assert re.search(r"compile, s +temporaries, MiB \(estimate\) +step, ms \(estimate\)", table)
    assert re.search(r"decode-16 +in bundle( +[\d.]+){5}( +[\d.-]+){4}\n", table) and re.search(
        r"memory +15.75 +100%", table
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", [pytest.param([], marks=pytest.mark.libtpu), ["--plan-only"]], ids=["compile", "plan"])
def test_a_model_that_does_not_fit_is_refused_before_any_compile(mode, tmp_path):
    model = ROOT / "configs/models/llama-3.3-70b"
    done = run_command("precompile", "--model", model, "--target=v5e-8", "--bundle-dir", tmp_path, *mode)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert re.search(r"not fit v5e-8: .* has 15.75 \(weights 16.\d\d, ", done.stderr)
    assert done.stderr.endswith("It would fit with --target v5e-16; or --quantization int8\n")


@pytest.mark.slow
def test_a_plan_has_a_real_reports_keys_and_needs_no_compiler_weights_or_bundle(checkpoint_of, tmp_path, capsys):
    def printed(*options):
        assert run(["precompile", *flags(FEW_BUCKETS), *map(str, options)]) == 0
        return capsys.readouterr().out

    real = json.loads(
        printed(
            "--json",
            "--target=cpu",
            "--max-num-batched-tokens=1",
            "--max-num-seqs=1",
            "--model",
            checkpoint_of("Llama"),
        )
    )
    model = shutil.copytree(checkpoint_of("Llama"), tmp_path / "model", ignore=ONLY_CONFIGS)
    options = "--plan-only", "--target=v5litepod-16", "--model", model, "--bundle-dir", tmp_path / "bundle"
    plan = json.loads(printed("--json", *options))
    assert list(tmp_path.iterdir()) == [model]
    assert list(plan) == list(real) and list(plan["bytes_per_device"]) == list(real["bytes_per_device"])
    assert [plan[name] for name in ("target", "devices", "hosts", "bundle")] == ["v5e-16", 16, 4, None]

    graphs = {each["graph"]: each for each in plan["graphs"]}
    assert graphs.keys() > {"decode-16", "sample-8", "connect"}
    for graph in graphs.values():
        assert list(graph) == list(real["graphs"][0]) and not graph["compiled"]
        unknown = [name for name, value in graph.items() if value is None]
        assert unknown == ["compile_seconds", "temporary_bytes", "code_bytes", "estimated_step_seconds"]
    assert 0 < graphs["decode-16"]["attention_flops"] < graphs["decode-16"]["flops"]
    memory = plan["bytes_per_device"]
    assert memory["code"] and memory["temporaries"]
    assert memory.pop("capacity") == 15.75 * GIB and memory.pop("total") == sum(memory.values())

    table = printed(*options)
    assert re.match(r"graph +roofline, ms \(estimate\)", table) and "none is compiled" in table


@pytest.mark.libtpu
@pytest.mark.slow
def test_every_family_compiles_for_v5e_at_its_published_width(tmp_path):
    command = [sys.executable, "-m", "tests.runner.families_for_tpu", tmp_path]
    variables = {"TPU_MM_BUNDLE_DIR": str(tmp_path), "JAX_EXEC_TIME_OPTIMIZATION_EFFORT": "-1"}  # compiles faster
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    families = done.stdout.split()
    assert set(families) == {family.__name__ for family in FAMILIES}
    assert len(list(tmp_path.glob("decode-16/*.graph"))) == len(families)


@pytest.mark.libtpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target", "dtype"), [("Llama", "v4-16", "float32"), ("Ultravox", "tpu7x-2", "bfloat16")]
)
def test_whole_bundles_compile_for_other_generations(family, target, dtype, checkpoint_of, tmp_path):
    options = FEW_BUCKETS | {"model": checkpoint_of(family), "dtype": dtype, "bundle_dir": tmp_path}
    report = report_of("--target", target, *flags(options))
    assert report["target"] == target and all(graph["compiled"] for graph in report["graphs"])


@pytest.mark.libtpu
@pytest.mark.slow
def test_all_80_layers_of_llama_70b_compile_in_under_4_gib(tmp_path):
    """Two decode buckets are as many as compile at a time."""
    options = flags({"max_num_batched_tokens": 32, "max_num_seqs": 8, "bundle_dir": tmp_path})
    command, peak = [*COMMAND, "--config=configs/llama-70b.yaml", "--target=v5e-16", *options], 0
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.2)
    assert process.returncode == 0 and GIB < peak < 4 * GIB
