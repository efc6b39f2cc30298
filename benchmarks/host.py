"""The host's time for a decode step of 256 requests, and how long a device with a TPU's step time would wait for it.

All is real but the device. Its graphs take the arrays that a 32-layer model's take on a TPU, through JAX's CPU client,
and do next to no work. A clock then says when each step would have ended.

The server's cases run `tpu-mm serve` with this file as its engine's process.
"""

import argparse
import base64
import io
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import urllib3

from precompile.graph import Graph
from precompile.target import CHIPS, Target, attached
from tpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tpu_mm.cli.bench import cpu_name
from tpu_mm.cli.questions import sample_photos
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import DEFAULT_MODEL
from tpu_mm.engine import core_process
from tpu_mm.engine.core import EngineCore
from tpu_mm.process import Priority, lower_priority
from tpu_mm.runner.input_batch import sampling_packing
from tpu_mm.sampling_params import MAX_LOGPROBS

NUM_REQUESTS = 256
NUM_PHOTO_SLOTS = 8  # in the case with photos, these are left for them
NUM_TOKENS = 400  # of each answer
NUM_LAYERS = 32
NUM_GRAMMARS = 32
REGEX = "[a-z ]*"
PHOTO_SIZE = (4000, 3000)
PHOTO_INTERVAL_SECONDS = 1
OPTIONS = {"max_num_seqs": NUM_REQUESTS, "num_gpu_blocks_override": 100 * NUM_REQUESTS}
SETTINGS_VARIABLE = "HOST_BENCHMARK"  # for the engine's process: the step's time, and the file for its rows
SERVE = "from tpu_mm.engine import core_client as c; c.ENGINE_MODULE = 'host'; from tpu_mm.cli.main import main; main()"


def narrow_model(folder: str) -> None:
    """The default model's processor and tokenizer, with layers that are 8 wide."""
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(DEFAULT_MODEL)
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config.text_config.update(narrow | {"num_key_value_heads": 1, "head_dim": 8, "num_hidden_layers": NUM_LAYERS})
    config.vision_config.update(narrow)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    hf.AutoProcessor.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


def graph_that_reads(weight_name: str) -> str:
    if "lm_head" in weight_name:
        return "sample"
    return "decode" if weight_name.startswith("decoder.") else "encode"


def hollow(graph: Graph) -> Any:
    """An executable with the graph's arguments and results."""

    def decode(weights: Any, pages: Any, pool: Any, last_token: jax.Array, hidden: jax.Array, *_: Any) -> Any:
        return jnp.zeros_like(hidden), pages

    def encode(weights: Any, pool: Any, *_: Any) -> Any:
        return pool

    def sample(weights: Any, slots: Any, hidden: Any, settings: jax.Array, allowed: jax.Array) -> Any:
        """An allowed token, which varies with the slot and the step."""
        given = sampling_packing(len(allowed), 0).unpack(settings)
        word = 10 + (given.slot * 37 + given.num_output_tokens * 101) % 256
        bits = jnp.take_along_axis(allowed, word[:, None], axis=1)
        token = 32 * word[:, None] + 31 - jax.lax.clz(bits).astype(jnp.int32)
        return jnp.pad(token, ((0, 0), (0, 2 + 2 * MAX_LOGPROBS))), slots

    def emptied(array: Any) -> Any:
        """This machine has no room for the KV pages."""
        is_pages = array.shape[:1] == (OPTIONS["num_gpu_blocks_override"],)
        return jax.ShapeDtypeStruct((1,), array.dtype) if is_pages else array

    def allocate() -> Any:
        return jax.tree.map(lambda each: jnp.zeros_like(emptied(each)), graph.function(None))

    def unchanged(*values: Any) -> Any:
        return graph.function(None, *values)

    kind = graph.name.partition("-")[0]
    args = jax.tree.map(emptied, graph.args)
    if graph.weighted:
        weights = {name: weight for name, weight in args[0].items() if graph_that_reads(name) == kind}
        args = (weights, *args[1:])
    function = {"encode": encode, "decode": decode, "sample": sample, "allocate": allocate}.get(kind, unchanged)
    return jax.jit(function, donate_argnums=graph.donate, keep_unused=True).lower(*args).compile()


@contextmanager
def stand_in_device() -> Iterator[None]:
    target = Target("v5e-1", attached().devices, CHIPS["v5e"])
    builder = SimpleNamespace(load=lambda graphs: {graph.name: hollow(graph) for graph in graphs})
    with (
        patch("tpu_mm.engine.config.attached", lambda _: target),
        patch("tpu_mm.engine.config.EngineConfig.builder", lambda *_: builder),
    ):
        yield


class StepTimes(NamedTuple):
    host_seconds: float
    jax_seconds: float  # the part of them that is spent calling executables
    idle_seconds: float  # of the stand-in device


class Clock:
    """Makes each step take its time, and records the steps in which the requests are all running."""

    def __init__(self, core: EngineCore, step_seconds: float) -> None:
        self._core = core
        self._step_seconds = step_seconds
        self._steps: list[StepTimes] = []
        self._device_free_time = 0.0  # when the stand-in device ends the work that it has
        self._idle_seconds = 0.0  # in this step
        self._jax_seconds = 0.0  # in this step

        runner: Any = core.executor
        runner.execute_model = self._slowed(runner.execute_model, step_seconds)
        runner.sample_tokens = self._slowed(runner.sample_tokens, 0)
        runner.executables = {name: self._timed(executable) for name, executable in runner.executables.items()}
        self._step = core.step
        core.step = self._recorded_step  # type: ignore[method-assign]

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def row(self) -> dict[str, object]:
        """Sums up the steps since the last row."""
        steps = self._steps[2:]  # the first two hold the last prefills
        self._steps = []
        idle_seconds = sum(step.idle_seconds for step in steps)
        return {
            "steps": len(steps),
            "host, median ms": f"{statistics.median(step.host_seconds for step in steps) * 1e3:.2f}",
            "in JAX's two calls": f"{statistics.median(step.jax_seconds for step in steps) * 1e3:.2f}",
            "device idle": f"{idle_seconds / (idle_seconds + len(steps) * self._step_seconds):.1%}",
        }

    def _timed(self, executable: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.monotonic()
            result = executable(*args)
            self._jax_seconds += time.monotonic() - start
            return result

        return timed

    def _slowed(self, start_step: Callable[[Any], Any], seconds: float) -> Callable[[Any], Any]:
        """The step ends `seconds` after the device is free for it."""

        def slowed(argument: Any) -> Any:
            step = start_step(argument)
            now = time.monotonic()
            self._idle_seconds += max(now - self._device_free_time, 0)
            end = max(now, self._device_free_time) + seconds
            self._device_free_time = end

            def result() -> Any:
                seconds_left = end - time.monotonic()
                if seconds_left > 0:
                    time.sleep(seconds_left)
                return step.result()

            return SimpleNamespace(done=lambda: time.monotonic() >= end, result=result)

        return slowed

    def _is_full(self) -> bool:
        return len(self._core.scheduler.running) >= NUM_REQUESTS - NUM_PHOTO_SLOTS

    def _recorded_step(self) -> Any:
        core = self._core
        self._idle_seconds = 0.0
        self._jax_seconds = 0.0
        was_full = self._is_full()
        earlier_host_seconds = core.step_stats.host_seconds
        outputs = self._step()
        if was_full and self._is_full():
            host_seconds = core.step_stats.host_seconds - earlier_host_seconds
            self._steps.append(StepTimes(host_seconds, self._jax_seconds, self._idle_seconds))
        return outputs


def prompts(context: int) -> list[list[int]]:
    """Their lengths vary by a page, as under load. They share a prefix, which keeps the prefill short."""
    return [[*range(100, 83 + context + number % 32), 5000 + number] for number in range(NUM_REQUESTS)]


def measure_offline(folder: str, step_seconds: float) -> Iterator[dict[str, object]]:
    with stand_in_device():
        llm = LLM(folder, **OPTIONS)
    clock = Clock(llm._engine.core, step_seconds)
    options: dict[str, Any] = {"max_tokens": NUM_TOKENS, "temperature": 0}
    plain = SamplingParams(**options)
    with_grammar = SamplingParams(**options, structured_outputs=StructuredOutputsParams(regex=REGEX))
    cases = {
        "100 tokens of context": (100, plain),
        "4,000 tokens of context": (4000, plain),
        "each with a stop string": (100, SamplingParams(**options, stop=["THE END"])),
        f"{NUM_GRAMMARS} with a grammar": (
            100,
            [with_grammar] * NUM_GRAMMARS + [plain] * (NUM_REQUESTS - NUM_GRAMMARS),
        ),
    }
    for case, (context, params) in cases.items():
        llm.generate(prompts(context), params, use_tqdm=False)
        yield {"case": f"LLM, {case}"} | clock.row()


def measure_served(folder: str, step_seconds: float) -> Iterator[dict[str, object]]:
    options = {"max_tokens": 5 * NUM_TOKENS, "temperature": 0, "stream": True}
    plain = [options | {"prompt": prompt} for prompt in prompts(100)]
    with_grammars = [body | {"structured_outputs": {"regex": REGEX}} for body in plain[:NUM_GRAMMARS]]
    mixed = with_grammars + plain[NUM_GRAMMARS:]
    photo_bodies = photo_requests()
    rows_file = Path(folder, "rows")
    os.mkfifo(rows_file)
    with server(folder, step_seconds, rows_file) as url:
        lower_priority(Priority.IDLE)  # real clients are on other machines
        stream_all(url, plain)
        yield {"case": "server, each streamed"} | json.loads(rows_file.read_text())
        stream_all(url, mixed)
        yield {"case": f"and {NUM_GRAMMARS} with a grammar"} | json.loads(rows_file.read_text())
        with photos_arriving(url, photo_bodies):
            stream_all(url, mixed[:-NUM_PHOTO_SLOTS])
        yield {"case": "and a photo each second"} | json.loads(rows_file.read_text())


@contextmanager
def server(folder: str, step_seconds: float, rows_file: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in (OPTIONS | {"port": port}).items()]
    variables = {SETTINGS_VARIABLE: json.dumps([step_seconds, str(rows_file)]), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SERVE, "serve", folder, "--disable-log-requests", "--disable-log-stats", *flags]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    sys.exit("the server has failed")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def is_healthy(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200
    return False


def post(url: str, body: bytes) -> None:
    """It reads the response as raw bytes, since this client shares the machine's cores with the server."""
    address = urllib3.util.parse_url(url)
    head = (
        f"POST {address.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(head.encode() + body)
        response = b"".join(iter(lambda: connection.recv(2**16, socket.MSG_WAITALL), b""))
    if b'"length"' not in response:
        raise RuntimeError(f"a request has failed: {response[-300:]!r}")


def stream_all(url: str, bodies: Sequence[dict[str, Any]]) -> None:
    with ThreadPoolExecutor(len(bodies)) as threads:
        list(threads.map(lambda body: post(f"{url}/v1/completions", json.dumps(body).encode()), bodies))


def photo_requests() -> Iterator[bytes]:
    """Each is a 12-megapixel JPEG with other bytes after its end, so that no cache has it."""
    file = io.BytesIO()
    sample_photos()[0].resize(PHOTO_SIZE).save(file, "JPEG", quality=95)

    def body(number: int) -> bytes:
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue() + bytes(number)).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 16}).encode()

    return map(body, itertools.count())


@contextmanager
def photos_arriving(url: str, bodies: Iterator[bytes]) -> Iterator[None]:
    stop = threading.Event()
    with ThreadPoolExecutor(1 + NUM_PHOTO_SLOTS) as threads:

        def send_all() -> None:
            answers = []
            while not stop.wait(PHOTO_INTERVAL_SECONDS):
                answers.append(threads.submit(post, f"{url}/v1/chat/completions", next(bodies)))
            print(f"{sum(answer.done() for answer in answers)} of {len(answers)} photos were answered meanwhile")
            for answer in answers:
                answer.result()

        sender = threads.submit(send_all)
        try:
            yield
        finally:
            stop.set()
        sender.result()


def run_engine_process() -> None:
    """It writes a row each time that it has run out of requests."""
    step_seconds, rows_file = json.loads(os.environ[SETTINGS_VARIABLE])
    run = EngineCore.run

    def timed_run(core: EngineCore, commands: Any, emit: Callable[[Any], None]) -> None:
        clock = Clock(core, step_seconds)

        def emit_and_report(outputs: Any) -> None:
            emit(outputs)
            if clock.has_steps and not core.has_unfinished_requests:
                threading.Thread(target=Path(rows_file).write_text, args=[json.dumps(clock.row())]).start()

        run(core, commands, emit_and_report)

    with stand_in_device(), patch.object(EngineCore, "run", timed_run):
        core_process.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5, help="the stand-in device's step (default: 5)")
    step_seconds = parser.parse_args().step_ms / 1e3
    with tempfile.TemporaryDirectory() as folder:
        narrow_model(folder)
        print_table([*measure_offline(folder, step_seconds), *measure_served(folder, step_seconds)])
    print(f"a step of {step_seconds * 1e3:g} ms on a stand-in device; {cpu_name()}")


if __name__ == "__main__":
    if SETTINGS_VARIABLE in os.environ:
        run_engine_process()
    main()
