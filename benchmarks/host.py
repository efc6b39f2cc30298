"""The host's time for a decode step of 256 requests, and how long a device with a TPU's step time would wait for it.

All is real but the device. Its graphs take the arrays that a 32-layer model's take on a TPU, through JAX's CPU client,
and do next to no work. A clock then says when each step would have ended.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp

from precompile.graph import Graph
from precompile.target import CHIPS, Target, attached
from tpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tpu_mm.cli.bench import cpu_name
from tpu_mm.cli.bench.served import Server
from tpu_mm.cli.bench.workloads import TEXT_MODEL
from tpu_mm.cli.table import print_table
from tpu_mm.engine.core import EngineCore
from tpu_mm.runner.input_batch import sampling_packing
from tpu_mm.sampling_params import MAX_LOGPROBS

NUM_REQUESTS = 256
NUM_TOKENS = 400  # of each answer
NUM_LAYERS = 32
NUM_GRAMMARS = 32
CLIENT = """
import json, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor
url, key, bodies = json.load(sys.stdin)
def ask(body):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
    assert b'"length"' in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
with ThreadPoolExecutor(len(bodies)) as threads:
    list(threads.map(ask, bodies))
"""


def narrow_model(folder: str) -> None:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(TEXT_MODEL)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, **heads)
    config.num_hidden_layers = NUM_LAYERS
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def hollow(graph: Graph) -> Any:
    """An executable with the graph's arguments and results."""

    def decode(weights: Any, pages: Any, pool: Any, last_token: jax.Array, *_: Any) -> Any:
        return jnp.zeros((len(last_token), 8), jnp.bfloat16), pages

    def sample(weights: Any, slots: Any, hidden: Any, settings: jax.Array, allowed: jax.Array) -> Any:
        """An allowed token, which varies with the slot and the step."""
        given = sampling_packing(len(allowed), 0).unpack(settings)
        word = 10 + (given.slot * 37 + given.num_output_tokens * 101) % 256
        bits = jnp.take_along_axis(allowed, word[:, None], axis=1)
        token = 32 * word[:, None] + 31 - jax.lax.clz(bits).astype(jnp.int32)
        return jnp.pad(token, ((0, 0), (0, 2 + 2 * MAX_LOGPROBS))), slots

    def emptied(array: Any) -> Any:
        """The KV pages alone have four axes, and this machine has no room for them."""
        return jax.ShapeDtypeStruct((1,), array.dtype) if len(array.shape) == 4 else array

    def allocate() -> Any:
        return jax.tree.map(lambda each: jnp.zeros_like(emptied(each)), graph.function(None))

    def unchanged(*values: Any) -> Any:
        return graph.function(None, *values)

    kind = graph.name.partition("-")[0]
    args = jax.tree.map(emptied, graph.args)
    if graph.weighted:  # sampling reads only the head's weights, and decoding reads all the others
        weights = {name: weight for name, weight in args[0].items() if ("lm_head" in name) == (kind == "sample")}
        args = (weights, *args[1:])
    function = {"decode": decode, "sample": sample, "allocate": allocate}.get(kind, unchanged)
    return jax.jit(function, donate_argnums=graph.donate, keep_unused=True).lower(*args).compile()


class StepTimes(NamedTuple):
    host_seconds: float
    jax_seconds: float  # the part of them that is spent calling executables
    idle_seconds: float  # of the stand-in device


class Clock:
    """Makes each step take its time, and records the steps in which every request runs or could."""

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

    def row(self, case: str) -> dict[str, object]:
        """Sums up the steps since the last row."""
        steps = self._steps[2:]  # the first two hold the last prefills
        self._steps = []
        idle_seconds = sum(step.idle_seconds for step in steps)
        return {
            "case": case,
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

    def _recorded_step(self) -> Any:
        core = self._core
        self._idle_seconds = 0.0
        self._jax_seconds = 0.0
        was_full = len(core.scheduler.running) == NUM_REQUESTS
        earlier_host_seconds = core.step_stats.host_seconds
        outputs = self._step()
        if was_full and len(core.scheduler.running) == NUM_REQUESTS:
            host_seconds = core.step_stats.host_seconds - earlier_host_seconds
            self._steps.append(StepTimes(host_seconds, self._jax_seconds, self._idle_seconds))
        return outputs


def prompts(context: int) -> list[list[int]]:
    """Their lengths vary by a page, as under load. They share a prefix, which keeps the prefill short."""
    return [[*range(100, 83 + context + number % 32), 5000 + number] for number in range(NUM_REQUESTS)]


def measure(llm: LLM, step_seconds: float) -> Sequence[dict[str, object]]:
    engine = llm._engine
    clock = Clock(engine.core, step_seconds)
    options: dict[str, Any] = {"max_tokens": NUM_TOKENS, "temperature": 0}
    plain = SamplingParams(**options)
    with_stop = SamplingParams(**options, stop=["THE END"])
    with_grammar = SamplingParams(**options, structured_outputs=StructuredOutputsParams(regex="[a-z ]*"))
    mixed = [with_grammar] * NUM_GRAMMARS + [plain] * (NUM_REQUESTS - NUM_GRAMMARS)

    def offline(case: str, context: int, params: Any) -> dict[str, object]:
        llm.generate(prompts(context), params, use_tqdm=False)
        return clock.row(case)

    rows = [
        offline("100 tokens of context", 100, plain),
        offline("4,000 tokens of context", 4000, plain),
        offline("each with a stop string", 100, with_stop),
        offline(f"{NUM_GRAMMARS} with a grammar", 100, mixed),
    ]
    server = Server(engine.engine_config.config)
    bodies = [options | {"prompt": prompt, "stream": True, "max_tokens": 5 * NUM_TOKENS} for prompt in prompts(100)]
    with server.serving(engine):
        client_input = json.dumps([server.url, server.key, bodies])
        subprocess.run([sys.executable, "-c", CLIENT], input=client_input, text=True, check=True)
    rows.append(clock.row("each streamed over HTTP"))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5, help="the stand-in device's step (default: 5)")
    step_seconds = parser.parse_args().step_ms / 1e3
    target = Target("v5e-1", attached().devices, CHIPS["v5e"])
    builder = SimpleNamespace(load=lambda graphs: {graph.name: hollow(graph) for graph in graphs})
    with tempfile.TemporaryDirectory() as folder, patch("tpu_mm.engine.config.attached", lambda _: target):
        narrow_model(folder)
        with patch("tpu_mm.engine.config.EngineConfig.builder", lambda *_: builder):
            llm = LLM(folder, max_num_seqs=NUM_REQUESTS, num_gpu_blocks_override=100 * NUM_REQUESTS)
        print_table(measure(llm, step_seconds))
    print(f"a step of {step_seconds * 1e3:g} ms on a stand-in device; {cpu_name()}")


if __name__ == "__main__":
    main()
