"""Full-width graphs as they go into the TPU's compiler. Lowering needs no libtpu, and shows nothing of its result."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from benchmarks.roofline import MODELS, described, inspect, own_flops
from precompile.tracing import LoweringProcess
from tests.runner.test_shapes import stand_in
from tests.runner.test_tpu_graphs import LAYERS, shallow
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.runner.memory_plan import plan_memory

SMALLER = {"quantization": "int8", "kv_cache_dtype": "fp8"}


def engine_config_of(target, **options):
    return EngineConfig(load_config(options), stand_in(target))


def print_facts(model):
    """In a process of its own, as `described` needs."""
    with closing(LoweringProcess()) as lowering:
        for options in ({}, SMALLER):
            engine_config = EngineConfig(load_config({"model": model, **options}), described("v5e-4"))
            graphs = [
                graph for graph in engine_config.graphs() if graph.name in ("decode-16", "sample-8", "encode-image-576")
            ]
            facts = {
                x.name: inspect(x, engine_config, lowering) | {"own": own_flops(engine_config, x.name)} for x in graphs
            }
            print(json.dumps([facts, engine_config.layout.bytes_per_token("bfloat16")]))


@pytest.mark.slow
def test_each_weight_is_multiplied_once_and_int8_halves_the_traffic(tmp_path):
    model = shallow("llava-1.5-7b", tmp_path / "model")["model"]
    program = f"from tests.runner.test_lowered_for_tpu import print_facts; print_facts({model!r})"
    variables, traffic = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, []
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=MODELS.parents[1], env=variables
    )
    assert done.returncode == 0, done.stderr
    for facts, held in map(json.loads, done.stdout.splitlines()):
        assert [4 * each["work"][0] / each["own"] for each in facts.values()] == pytest.approx([1, 1, 1], rel=1e-3)
        assert all(each["sorts"] == 0 and each["largest_upcast"] < 4096 * 4096 / 4 for each in facts.values())
        assert facts["decode-16"]["collectives"] == 2 * LAYERS
        traffic.append(facts["decode-16"]["work"][1] + facts["sample-8"]["work"][1])
        assert traffic[-1] == pytest.approx(held, rel=0.01)
    assert traffic[0] == 2 * traffic[1]


@pytest.mark.parametrize("model", ["llava-1.5-7b", "qwen2.5-vl-7b", "qwen2-audio-7b"])
def test_a_7b_model_fits_one_v5e_chip_in_int8(model):
    def plan(target, **options):
        engine_config = engine_config_of(target, model=MODELS / model, max_model_len=4096, **options)
        planned = plan_memory(engine_config.model, engine_config.layout, engine_config.shapes)
        return planned.weights, planned.kv_pages // engine_config.shapes.num_kv_pages

    with pytest.raises(ValueError, match=r"does not fit v5e-1.*--quantization int8"):
        plan("v5e-1")
    (weights, page), (fewer, smaller) = plan("v6e-1"), plan("v5e-1", **SMALLER)
    assert fewer < 0.55 * weights and 2 * smaller == page


def test_fp8_is_refused_where_padding_would_undo_it():
    with pytest.raises(ValueError, match="fp8 would save nothing here: each device holds 1 of the KV heads"):
        engine_config_of("v5e-4", model=MODELS / "qwen2.5-vl-7b", kv_cache_dtype="fp8")
