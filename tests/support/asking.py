"""Prompts to ask, and ways to compare the answers."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import tpu_mm
from tpu_mm import SamplingParams
from tpu_mm.scheduling.scheduler import Scheduler

PHOTOS = Path(tpu_mm.__file__).parent / "photos"
NOISE = 1e-4  # float32, between two orders of the same sums


def photo(name, size=None):
    image = Image.open(PHOTOS / f"{name}.jpg")
    return image.resize(size) if size else image


def chat(*content):
    """One user message. Both transformers and we read this form."""
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content]
    return [{"role": "user", "content": parts}]


def greedy(tokens=8, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 3} | more)


def chosen_logprobs(output):
    answer = output.outputs[0]
    return np.array([top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)])


def assert_same(outputs, expected):
    for output, other in zip(outputs, expected, strict=True):
        assert output.prompt_token_ids == other.prompt_token_ids
        assert output.outputs[0].token_ids == other.outputs[0].token_ids
        np.testing.assert_allclose(chosen_logprobs(output), chosen_logprobs(other), atol=NOISE, rtol=0)


@contextmanager
def limited(llm, **limits):
    """Tighter limits on the same graphs, with empty caches. Yields the plans that were run."""
    engine, usual, plans = llm._engine, llm._engine.scheduler.limits, []
    engine.scheduler = Scheduler(replace(usual, **limits))
    start = engine.runner.start
    engine.runner.start = lambda plan: plans.append(plan) or start(plan)
    try:
        yield plans
        assert engine.scheduler.kv.free == engine.scheduler.limits.kv_pages
    finally:
        del engine.runner.start
        engine.scheduler = Scheduler(usual)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def run_command(*words, python_flags=(), **variables):
    command = [sys.executable, *python_flags, "-m", "tpu_mm", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=1500)


def imported(done):
    """The top-level packages of a command that ran with -X importtime."""
    return set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE))


def questions():
    return [chat(photo("cat"), "What is in this picture?"), chat(photo("coffee"), photo("rocket"), "Compare them.")]
