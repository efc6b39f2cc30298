"""vLLM's `AsyncLLM`, with its engine in a real process."""

import asyncio
import os
import signal
from contextlib import closing

import pytest
from PIL import Image

from tests.support.asking import PHOTOS, assert_same, greedy, photo
from tests.support.media_files import image_file
from tests.support.processes import descendants, is_alive
from tests.support.servers import FEW_OPTIONS, until
from tpu_mm import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineDeadError,
    RequestOutputKind,
    StructuredOutputsParams,
)
from tpu_mm.engine.input_pool import InputPool, Work

LONG = greedy(2000)


@pytest.fixture(scope="module")
def engine(checkpoint_of):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpu_mm.engine.core_client.ENGINE_MODULE", "tests.support.scripted")
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=checkpoint_of("Llava"), **FEW_OPTIONS))
    yield engine
    engine.shutdown()


def outputs_of(engine, prompt, params):
    """Each call has an event loop of its own."""

    async def collect():
        return [output async for output in engine.generate(prompt, params, "mine")]

    return asyncio.run(collect())


def assert_idle(engine):
    until(lambda: not (engine.core.stats.num_running or engine.core.stats.kv_cache_usage))
    assert engine.input_processor.pool.held_bytes == 0 and not engine._open_prompts and not engine._aborters


def test_the_answers_are_those_of_llm(engine, checkpoint_of, scripted):
    images = [photo("cat"), PHOTOS / "coffee.jpg", (PHOTOS / "rocket.jpg").read_bytes()]
    prompts = ["Hi", [5, 6, 7], *({"prompt": "<image>?", "multi_modal_data": {"image": image}} for image in images)]
    llm = LLM(checkpoint_of("Llava"), **FEW_OPTIONS)
    for params in greedy(), greedy(ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="[a-z]{5}")):
        assert_same([outputs_of(engine, prompt, params)[-1] for prompt in prompts], llm.generate(prompts, params))
    assert_idle(engine)


def test_each_kind_of_output_adds_up_to_the_same_answers(engine):
    cumulative, deltas, (final,) = (
        outputs_of(engine, "Hi", greedy(300, n=2, temperature=1, seed=0, output_kind=kind))
        for kind in RequestOutputKind
    )
    for outputs in cumulative, deltas:
        assert len(outputs) > 1 and [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert {output.request_id for output in outputs} == {final.request_id} == {"mine"}
    assert cumulative[-1].outputs == final.outputs
    assert len(cumulative[0].outputs[0].token_ids) < 300, "an earlier output stays as it was"
    for whole in final.outputs:
        parts = [answer for output in deltas for answer in output.outputs if answer.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert (parts[-1].finish_reason, parts[-1].cumulative_logprob) == ("length", whole.cumulative_logprob)


def test_abort_ends_a_request_with_what_it_has_and_leaves_the_others(engine):
    async def last_output(request_id, params, abort=False):
        async for output in engine.generate("Hi", params, request_id):
            last = output
            if abort:
                await engine.abort(request_id)
        return last

    async def run():
        early = asyncio.create_task(last_output("early", LONG))
        await asyncio.sleep(0)
        await engine.abort(["early", "unknown"])
        return await asyncio.gather(early, last_output("a", LONG, abort=True), last_output("b", greedy(200)))

    early, aborted, other = (output.outputs[0] for output in asyncio.run(run()))
    assert (early.finish_reason, aborted.finish_reason, other.finish_reason) == ("abort", "abort", "length")
    assert not early.token_ids and 0 < len(aborted.token_ids) < 2000
    assert_idle(engine)


def test_a_cancelled_task_frees_its_pages(engine):
    async def run():
        started = asyncio.Event()

        async def consume():
            async for _ in engine.generate("Hi", LONG, "r"):
                started.set()

        task = asyncio.create_task(consume())
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    before = engine.core.stats.steps.num_steps
    asyncio.run(run())
    assert_idle(engine)
    assert engine.core.stats.steps.num_steps - before < 2000


def test_a_small_file_of_many_pixels_moves_among_the_large_media(engine, monkeypatch):
    kinds, submit = [], InputPool.submit
    monkeypatch.setattr(InputPool, "submit", lambda pool, kind, work: kinds.append(kind) or submit(pool, kind, work))
    for size, expected in [(99, [Work.MEDIA]), (8200, [Work.MEDIA, Work.LARGE_MEDIA])]:
        kinds.clear()
        prompt = {"prompt": "<image>", "multi_modal_data": {"image": image_file(Image.new("L", (size, size)), "PNG")}}
        assert outputs_of(engine, prompt, greedy(2))[-1].finished
        assert [kind for kind in kinds if kind.makes_media] == expected
    assert_idle(engine)


def test_options_are_read_when_a_request_starts(engine):
    async def length(params):
        return len([output async for output in engine.generate("Hi", params, "r")][-1].outputs[0].token_ids)

    async def run():
        params, tasks = greedy(), []
        for params.max_tokens in (3, 6, 9):
            tasks.append(asyncio.create_task(length(params)))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    assert asyncio.run(run()) == [3, 6, 9]


def test_a_request_goes_on_when_its_event_loop_comes_back(engine):
    async def rest(outputs):
        return [output async for output in outputs]

    with closing(asyncio.new_event_loop()) as event_loop:
        outputs = engine.generate("Hi", greedy(1000), "r")
        assert not event_loop.run_until_complete(anext(outputs)).finished
        outputs_of(engine, "Ho", greedy(1))
        assert event_loop.run_until_complete(asyncio.wait_for(rest(outputs), 60))[-1].finished


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error(engine):
    if not (pid := os.fork()):
        try:
            asyncio.run(asyncio.wait_for(anext(engine.generate("Hi", greedy(), "r")), 20))
        except EngineDeadError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def test_what_is_not_honoured_is_refused_by_name(engine):
    with pytest.raises(ValueError, match="cannot read image 1"):
        outputs_of(engine, {"prompt": "<image>", "multi_modal_data": {"image": b"no image"}}, greedy())
    for name in ("priority", "lora_request"):
        with pytest.raises(ValueError, match=name):
            asyncio.run(anext(engine.generate("Hi", greedy(), "r", **{name: "high"})))
    with pytest.raises(ValueError, match="max_modl_len"):
        AsyncEngineArgs(max_modl_len=9)
    assert AsyncEngineArgs(max_model_len="4k").max_num_seqs is None and AsyncLLM is AsyncLLMEngine
    assert_idle(engine)


def test_when_the_engines_process_dies_open_and_later_requests_get_an_error(engine):
    """It comes last, as it ends the module's engine."""
    processes = descendants(os.getpid())
    (pid,) = (pid for pid, name in processes.items() if name == "tpu-mm engine" and pid == engine.core._process.pid)
    own = [pid, *descendants(pid)]

    async def run():
        async for _ in engine.generate("Hi", LONG, "r"):
            if is_alive(pid):
                os.kill(pid, signal.SIGKILL)

    with pytest.raises(EngineDeadError, match="killed by SIGKILL"):
        asyncio.run(run())
    with pytest.raises(EngineDeadError):
        outputs_of(engine, "Hi", greedy())
    assert engine.errored
    until(lambda: not any(map(is_alive, own)))
