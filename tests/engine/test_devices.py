"""Which of a host's devices an engine takes."""

import jax
import pytest

from precompile.bundle import Bundle, Entry
from precompile.graph import key_of
from precompile.target import CHIPS, Target
from tests.support.asking import assert_same, greedy, questions
from tests.support.fixtures import SMALL
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig, create_engine_config


@pytest.mark.parametrize("number", [1, 3])
def test_a_one_device_bundle_runs_on_any_device(number, checkpoint_of, llm_of, request):
    expected = llm_of("Llava").chat(questions(), greedy())
    compiles, device = request.getfixturevalue("compiles"), jax.devices()[number]
    with jax.default_device(device):
        llm = LLM(checkpoint_of("Llava"), **SMALL, require_bundle=True)
    assert_same(llm.chat(questions(), greedy()), expected)
    runner = llm._engine.core.executor
    assert {
        each
        for array in jax.tree.leaves((runner.executables["decode-16"].args, runner._pages))
        for each in array.devices()
    } == {device}
    assert compiles == []


@pytest.mark.usefixtures("libtpu_version")
def test_a_tpu_host_takes_all_its_chips_unless_the_required_bundle_is_for_one(checkpoint_of, tmp_path, monkeypatch):
    def four_chips(tp_size):
        return Target(f"v5e-{tp_size or 4}", tuple(jax.devices()[:tp_size]), CHIPS["v5e"])

    def config(**more):
        return load_config({"model": checkpoint_of("Llama"), "bundle_dir": tmp_path, **more})

    monkeypatch.setattr("tpu_mm.engine.config.attached", four_chips)
    assert create_engine_config(config(require_bundle=True)).layout.tp_size == 4
    single = EngineConfig(config(tensor_parallel_size=1))
    graph = single.graphs()[0]
    Bundle(str(tmp_path)).write(graph.name, key_of(graph, single.target), Entry({}, b""))
    assert [create_engine_config(config(require_bundle=required)).layout.tp_size for required in (True, False)] == [
        1,
        4,
    ]


def test_more_devices_than_there_are_is_refused(checkpoint_of):
    with pytest.raises(ValueError, match="--tensor-parallel-size is 8, but cpu has 4 devices"):
        LLM(checkpoint_of("Llama"), tensor_parallel_size=8)
