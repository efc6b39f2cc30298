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
from typing import Any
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
from tpu_mm.engine.core import LLMEngine
from tpu_mm.runner.input_batch import settings_packing
from tpu_mm.sampling_params import MAX_LOGPROBS

REQUESTS, TOKENS, LAYERS, GRAMMARS = 256, 400, 32, 32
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
    config.num_hidden_layers = LAYERS
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def hollow(graph: Graph) -> Any:
    """An executable with the graph's arguments and results."""

    def decode(weights: Any, pages: Any, pool: Any, last_token: jax.Array, *_: Any) -> Any:
        return jnp.zeros((len(last_token), 8), jnp.bfloat16), pages

    def sample(weights: Any, slots: Any, hidden: Any, settings: jax.Array, allowed: jax.Array) -> Any:
        """An allowed token, which varies with the slot and the step."""
        given = settings_packing(len(allowed), 0).fields(settings)
        word = 10 + (given.slot * 37 + given.drawn * 101) % 256
        bits = jnp.take_along_axis(allowed, word[:, None], axis=1)
        token = 32 * word[:, None] + 31 - jax.lax.clz(bits).astype(jnp.int32)
        return jnp.pad(token, ((0, 0), (0, 2 + 2 * MAX_LOGPROBS))), slots

    def emptied(array: Any) -> Any:
        """The KV pages alone have four axes, and this machine has no room for them."""
        return jax.ShapeDtypeStruct((1,), array.dtype) if len(array.shape) == 4 else array

    def allocate() -> Any:
        return jax.tree.map(lambda each: jnp.zeros_like(emptied(each)), graph.function(None))

    kind, args = graph.name.partition("-")[0], jax.tree.map(emptied, graph.args)
    if graph.weighted:
        args = {name: each for name, each in args[0].items() if ("lm_head" in name) == (kind == "sample")}, *args[1:]
    function = {"decode": decode, "sample": sample, "allocate": allocate}.get(
        kind, lambda *values: graph.function(None, *values)
    )
    return jax.jit(function, donate_argnums=graph.donate, keep_unused=True).lower(*args).compile()


class Clock:
    """Makes each step take its time, and records the steps in which every request runs or could."""

    def __init__(self, engine: LLMEngine, step_seconds: float) -> None:
        self.host, self.idle = list[float](), list[float]()
        self._engine, self._seconds, self._free, self._gap = engine, step_seconds, 0.0, 0.0
        runner: Any = engine.executor
        runner.execute_model, runner.sample_tokens = (
            self._timed(runner.execute_model, step_seconds),
            self._timed(runner.sample_tokens, 0),
        )
        self.calls, self._calling = list[float](), 0.0
        runner.executables = {name: self._counted(each) for name, each in runner.executables.items()}
        self._advance, engine.advance = engine.advance, self._recorded  # type: ignore[method-assign]

    def _counted(self, executable: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            start, result = time.monotonic(), executable(*args)
            self._calling += time.monotonic() - start
            return result

        return counted

    def _timed(self, queue: Callable[[Any], Any], seconds: float) -> Callable[[Any], Any]:
        def timed(argument: Any) -> Any:
            step, now = queue(argument), time.monotonic()
            self._gap += max(now - self._free, 0)
            self._free = end = max(now, self._free) + seconds

            def result() -> Any:
                if (left := end - time.monotonic()) > 0:
                    time.sleep(left)
                return step.result()

            return SimpleNamespace(done=lambda: time.monotonic() >= end, result=result)

        return timed

    def _recorded(self) -> None:
        engine, self._gap, self._calling = self._engine, 0, 0
        full, host = len(engine.scheduler.running) == REQUESTS, engine.step_stats.host_seconds
        self._advance()
        if full and len(engine.scheduler.running) == REQUESTS:
            self.host.append(engine.step_stats.host_seconds - host)
            self.calls.append(self._calling)
            self.idle.append(self._gap)

    def row(self, case: str) -> dict[str, object]:
        host, idle = self.host[2:], sum(self.idle[2:])  # the first hold the last prefills
        calls, self.host, self.idle, self.calls = self.calls[2:], [], [], []
        return {
            "case": case,
            "steps": len(host),
            "host, median ms": f"{statistics.median(host) * 1e3:.2f}",
            "in JAX's two calls": f"{statistics.median(calls) * 1e3:.2f}",
            "device idle": f"{idle / (idle + len(host) * self._seconds):.1%}",
        }


def prompts(context: int) -> list[list[int]]:
    """Their lengths vary by a page, as under load. They share a prefix, which keeps the prefill short."""
    return [[*range(100, 83 + context + number % 32), 5000 + number] for number in range(REQUESTS)]


def measure(llm: LLM, step_seconds: float) -> Sequence[dict[str, object]]:
    engine, rows = llm._engine, []
    clock, usual = Clock(engine, step_seconds), {"max_tokens": TOKENS, "temperature": 0}
    plain, stops = SamplingParams(**usual), SamplingParams(**usual, stop=["THE END"])
    formed = SamplingParams(**usual, structured_outputs=StructuredOutputsParams(regex="[a-z ]*"))
    cases = {
        "100 tokens of context": (100, plain),
        "4,000 tokens of context": (4000, plain),
        "each with a stop string": (100, stops),
        f"{GRAMMARS} with a grammar": (100, [formed] * GRAMMARS + [plain] * (REQUESTS - GRAMMARS)),
    }
    for case, (context, params) in cases.items():
        llm.generate(prompts(context), params, use_tqdm=False)
        rows.append(clock.row(case))
    server = Server(engine.engine_config.config)
    bodies = [usual | {"prompt": prompt, "stream": True, "max_tokens": 5 * TOKENS} for prompt in prompts(100)]
    with server.serving(engine):
        subprocess.run(
            [sys.executable, "-c", CLIENT], input=json.dumps([server.url, server.key, bodies]), text=True, check=True
        )
    return [*rows, clock.row("each streamed over HTTP")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5, help="the stand-in device's step (default: 5)")
    step_seconds = parser.parse_args().step_ms / 1e3
    target = Target("v5e-1", attached().devices, CHIPS["v5e"])
    builder = SimpleNamespace(load=lambda graphs: {graph.name: hollow(graph) for graph in graphs})
    with tempfile.TemporaryDirectory() as folder, patch("tpu_mm.engine.config.attached", lambda _: target):
        narrow_model(folder)
        with patch("tpu_mm.engine.config.EngineConfig.builder", lambda *_: builder):
            llm = LLM(folder, max_num_seqs=REQUESTS, num_gpu_blocks_override=100 * REQUESTS)
        print_table(measure(llm, step_seconds))
    print(f"a step of {step_seconds * 1e3:g} ms on a stand-in device; {cpu_name()}")


if __name__ == "__main__":
    main()
