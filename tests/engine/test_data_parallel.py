"""`AsyncLLM` with two scripted replicas, each in a real process, on a host that seems to have eight chips."""

import asyncio
import json
import os
import signal

import pytest
from jax._src import hardware_utils

from tests.engine.test_async_llm import LONG, outputs_of
from tests.support.asking import assert_same, greedy, photo
from tests.support.eight_chips import eight_chips
from tests.support.processes import is_alive
from tests.support.servers import FEW_OPTIONS, until
from tpu_mm import LLM, AsyncEngineArgs, AsyncLLM, EngineDeadError, StructuredOutputsParams
from tpu_mm.cli.main import run


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return tmp_path_factory.mktemp("variables")


@pytest.fixture(scope="module")
def engine(checkpoint_of, variables):
    arguments = AsyncEngineArgs(model=checkpoint_of("Llava"), data_parallel_size=2, **FEW_OPTIONS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpu_mm.engine.core_client.ENGINE_MODULE", "tests.support.eight_chips")
        patch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", eight_chips)
        patch.delenv("JAX_PLATFORMS")
        patch.setenv("VARIABLES", str(variables))
        engine = AsyncLLM.from_engine_args(arguments)
    yield engine
    engine.shutdown()


def assert_idle(engine):
    until(lambda: not any(each.stats.num_running or each.stats.kv_cache_usage for each in engine.core.engines))
    assert [replica.num_open_answers for replica in engine._router.replicas] == [0, 0]
    assert engine.input_processor.pool.held_bytes == 0 and not engine._open_prompts


def steps(engine):
    assert_idle(engine)
    return [each.stats.steps.num_steps for each in engine.core.engines]


def on_each_replica(engine, prompt, params):
    """The prompt is under a page long, so no replica has a claim to it, and they take turns."""
    before = steps(engine)
    outputs = [outputs_of(engine, prompt, params)[-1] for _ in before]
    until(lambda: all(now > then for now, then in zip(steps(engine), before)))
    return outputs


@pytest.mark.slow
def test_each_replica_has_its_chips_and_its_port_before_jax_starts(engine, variables):
    seen = [json.loads((variables / str(each._process.pid)).read_text()) for each in engine.core.engines]
    assert [(each["TPU_VISIBLE_CHIPS"], each["TPU_PROCESS_ADDRESSES"]) for each in seen] == [
        ("0,1,2,3", "localhost:8476"),
        ("4,5,6,7", "localhost:8480"),
    ]
    for each in seen:
        assert (each["TPU_PROCESS_BOUNDS"], each["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", "2,2,1")
        assert each["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"


def test_every_replica_gives_the_answers_of_llm(engine, checkpoint_of, scripted):
    llm = LLM(checkpoint_of("Llava"), **FEW_OPTIONS)
    grammar = StructuredOutputsParams(regex="[a-z]{5}")
    for params in greedy(n=3, temperature=1, seed=7), greedy(ignore_eos=False, structured_outputs=grammar):
        (expected,) = llm.generate("Hi", params)
        outputs = on_each_replica(engine, "Hi", params)
        assert_same(outputs, [expected] * 2)
        for output in outputs:
            assert [each.token_ids for each in output.outputs] == [each.token_ids for each in expected.outputs]


def test_unseeded_draws_differ_between_replicas(engine):
    first, second = on_each_replica(engine, "Hi", greedy(32, temperature=1))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_a_repeated_prefix_or_image_finds_the_replica_that_has_it(engine):
    for _ in range(2):
        cached = [outputs_of(engine, [token] * 65, greedy(1))[-1].num_cached_tokens for token in (5, 6, 7)]
    assert cached == [64] * 3

    def encoded():
        assert_idle(engine)
        return sum(each.stats.encoder_cache.queries - each.stats.encoder_cache.hits for each in engine.core.engines)

    for text in "abc":
        outputs_of(engine, {"prompt": f"{text}<image>", "multi_modal_data": {"image": photo("cat")}}, greedy(1))
    until(lambda: sum(each.stats.encoder_cache.queries for each in engine.core.engines) == 3)
    assert encoded() == 1


def test_an_abort_reaches_the_replica_that_has_the_request(engine):
    async def abort_both():
        streams = [engine.generate("Hi", LONG, name) for name in "ab"]
        await asyncio.gather(*map(anext, streams))
        await engine.abort(["a", "b"])
        return [[output async for output in stream][-1].outputs[0].finish_reason for stream in streams]

    before = steps(engine)
    assert asyncio.run(abort_both()) == ["abort", "abort"]
    assert all(0 < now - then < 2000 for now, then in zip(steps(engine), before))


def test_what_runs_one_engine_refuses_the_option_and_says_what_to_use(capsys, tmp_path):
    with pytest.raises(ValueError, match="no data_parallel_size; use AsyncLLM or tpu-mm serve"):
        LLM(data_parallel_size=2)
    with pytest.raises(ValueError, match="--data-parallel-size needs VLLM_ENABLE_V1_MULTIPROCESSING=1"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(data_parallel_size=2, enable_v1_multiprocessing=False))
    assert run(["batch", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "-dp", "2"]) == 2
    assert "no --data-parallel-size; use --replicas 2" in capsys.readouterr().err
    assert run(["bench", "-dp", "2", "-tp", "4"]) == 2
    assert "for --data-parallel-size, run a load test" in capsys.readouterr().err


def test_when_one_replica_dies_the_requests_of_both_get_an_error(engine):
    """It comes last, as it ends the module's engine."""
    pids = [each._process.pid for each in engine.core.engines]

    async def finish(stream):
        async for _ in stream:
            pass

    async def kill_one():
        streams = [engine.generate("Hi", greedy(2000, n=16, temperature=1), name) for name in "ab"]
        await asyncio.gather(*map(anext, streams))
        os.kill(pids[1], signal.SIGKILL)
        return await asyncio.gather(*map(finish, streams), return_exceptions=True)

    for error in asyncio.run(kill_one()):
        assert isinstance(error, EngineDeadError)
        assert str(error).startswith("replica 1: the engine's process was killed by SIGKILL")
    with pytest.raises(EngineDeadError, match="replica 1"):
        outputs_of(engine, "Hi", greedy())
    engine.shutdown()
    assert not any(map(is_alive, pids))
