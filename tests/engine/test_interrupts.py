"""`LLM` after Ctrl-C, in a forked child, and with many answers or much media."""

import itertools
import os
import random
import signal
import sys
import threading
import warnings

import pytest
from PIL import Image

from tests.support.asking import PHOTOS, assert_same, greedy, limited, photo
from tests.support.media_files import image_file
from tests.support.processes import descendants
from tests.support.scripted import start_runner
from tests.support.servers import FEW_OPTIONS, SPINNING_SCHEMA, until
from tpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tpu_mm.engine.input_pool import InputPool
from tpu_mm.inputs.image import ImageProcessor
from tpu_mm.request import TokenArrays

SPINNING = SamplingParams(structured_outputs=StructuredOutputsParams(json=SPINNING_SCHEMA))


def with_image(image):
    return {"prompt": "<image>What is it?", "multi_modal_data": {"image": image}}


@pytest.fixture(scope="module")
def llm(checkpoint_of):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpu_mm.engine.core.start_runner", start_runner)
        return LLM(checkpoint_of("Llava"), **FEW_OPTIONS, grammar_timeout=3)


@pytest.fixture
def ask(llm):
    prompts = ["Hi", with_image(photo("cat", (40, 40))), "Bye"]
    params = [greedy(6), greedy(4), greedy(ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="a+b"))]
    return lambda: llm.generate(prompts, params, use_tqdm=False)


def assert_clean(llm):
    scheduler = llm._engine.core.scheduler
    assert not (scheduler.running or scheduler.waiting or llm._engine.output_processor.request_states)
    assert llm._engine.input_processor.pool.held_bytes == 0


def test_an_interrupt_at_any_line_of_the_callers_thread_costs_the_next_call_nothing(llm, ask):
    expected = ask()
    for number in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, number=number, lines=lines):
            if event == "line" and "tpu_mm" in frame.f_code.co_filename and next(lines) == number:
                raise KeyboardInterrupt
            return trace if "sampling_params" not in frame.f_code.co_filename else None

        sys.settrace(trace)
        try:
            ask()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert_same(ask(), expected)
        assert_clean(llm)
    assert number > 20


def test_real_signals_one_right_after_another(llm, ask):
    expected, rng, is_armed = ask(), random.Random(0), False

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(100):
            llm.reset_prefix_cache()
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 1e-2), rng.uniform(2e-5, 1e-3))
            try:
                is_armed = True
                while True:
                    ask()
            except KeyboardInterrupt:
                is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert_same(ask(), expected)
            assert_clean(llm)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


def test_a_schema_that_never_compiles_is_refused_and_an_interrupt_need_not_wait_for_that(llm, ask):
    expected = ask()

    def workers():
        return {pid for pid, name in descendants(os.getpid()).items() if name == "grammar worker"}

    def interrupt_once_it_spins():
        spinning.update(until(lambda: workers() - idle))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    idle, spinning = workers(), set()
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt_once_it_spins).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate("Hi", SPINNING)
    signal.signal(signal.SIGUSR1, usual)
    assert_same(ask(), expected)
    until(lambda: not spinning & workers())
    with pytest.raises(ValueError, match=r"took over 3 s \(--grammar-timeout\)"):
        llm.generate("Hi", SPINNING)


def test_a_call_in_a_forked_child_is_an_error(llm, ask):
    expected = ask()
    with warnings.catch_warnings(action="ignore"):  # JAX warns of the fork
        pid = os.fork()
    if not pid:
        signal.alarm(60)
        try:
            with pytest.raises(RuntimeError, match=r"forked.*spawn"):
                ask()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert_same(ask(), expected)


def test_the_work_for_each_answer_does_not_grow_with_n(llm):
    def num_calls(n):
        calls = itertools.count()
        llm._thread.run(lambda _: sys.setprofile(lambda *_: next(calls)))
        llm.generate("Hi", SamplingParams(n=n, max_tokens=1), use_tqdm=False)
        llm._thread.run(lambda _: sys.setprofile(None))
        return next(calls)

    assert num_calls(1600) < 10.5 * num_calls(160)


def test_options_that_prompts_share_are_converted_once(llm, monkeypatch):
    converted, convert = [], TokenArrays.of
    monkeypatch.setattr(TokenArrays, "of", lambda params: converted.append(params) or convert(params))
    outputs = llm.generate(["Hi"] * 20, greedy(2, logit_bias={70: 100}), use_tqdm=False)
    assert len(converted) == 1 and all(output.outputs[0].token_ids == [70, 70] for output in outputs)


def test_processed_media_stays_within_the_budget_however_many_prompts_there_are(llm, monkeypatch):
    (item,) = llm._engine.engine_config.mm_processor.items({"image": [photo("cat", (50, 50))]})
    peaks, hold = [], InputPool.hold
    monkeypatch.setattr(InputPool, "hold", lambda pool, items: (hold(pool, items), peaks.append(pool.held_bytes))[0])
    monkeypatch.setattr("tpu_mm.engine.input_pool.MAX_WAITING_MEDIA_BYTES", 3 * item.nbytes)
    images = [photo("cat", (50, 50)).rotate(degrees) for degrees in range(0, 300, 5)]
    assert all(output.finished for output in llm.generate(list(map(with_image, images)), greedy(2), use_tqdm=False))
    assert max(peaks) <= (3 + 16) * item.nbytes
    peaks.clear()
    llm.generate([with_image(images[0])] * 60, greedy(2), use_tqdm=False)
    assert (len(peaks), max(peaks)) == (60, item.nbytes), "a shared image counts once, so none is processed again"
    assert_clean(llm)


def test_past_the_budget_a_bad_file_is_still_found_first_and_a_photo_is_processed_once(llm, monkeypatch):
    images = [image_file(photo("cat", (50, 50)).rotate(degrees), "PNG") for degrees in range(0, 300, 5)]
    expected = llm.generate(list(map(with_image, images)), greedy(2), use_tqdm=False)
    processed, process = [], ImageProcessor._process
    monkeypatch.setattr(ImageProcessor, "_process", lambda *args, **more: processed.append(1) or process(*args, **more))
    monkeypatch.setattr("tpu_mm.engine.input_pool.MAX_WAITING_MEDIA_BYTES", 1)
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    assert_same(llm.generate(list(map(with_image, images)), greedy(2), use_tqdm=False), expected)
    assert len(processed) == len(images) + 1
    with limited(llm) as steps, pytest.raises(ValueError, match="prompt 61 of 61: cannot read image 1"):
        llm.generate(list(map(with_image, [*images, images[0][:-200]])), use_tqdm=False)
    assert not steps
    assert_clean(llm)


def test_prompts_may_share_an_image_that_has_not_read_its_file_yet(llm):
    expected = llm.generate(with_image(photo("cat")), greedy(2))
    for _ in range(5):
        llm.reset_mm_cache()
        assert_same(llm.generate([with_image(Image.open(PHOTOS / "cat.jpg"))] * 4, greedy(2)), expected * 4)
