"""Prompts to ask, and ways to compare the answers."""

import os
import re
import subprocess
import sys
import wave
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import soxr
from PIL import Image

import tpu_mm
from tpu_mm import SamplingParams
from tpu_mm.scheduling.scheduler import Scheduler

PHOTOS = Path(tpu_mm.__file__).parent / "photos"
SPEECH = PHOTOS.parent / "sounds" / "speech.wav"
EXAMPLES = Path(__file__).parents[2] / "examples"
NOISE = 1e-4  # float32, between two orders of the same sums


def photo(name, size=None):
    image = Image.open(PHOTOS / f"{name}.jpg")
    return image.resize(size) if size else image


def film(name, frames, size, fps=2):
    """vLLM's (frames, metadata): a photo that slides sideways."""
    still = np.asarray(photo(name, size))
    return np.stack([np.roll(still, 7 * n, axis=1) for n in range(frames)]), {"fps": fps}


def sound(seconds, start=0.0):
    """vLLM's (samples, rate): a stretch of the sample of speech, over and over."""
    with wave.open(str(SPEECH)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)
        samples = soxr.resample(samples, file.getframerate(), 16000)
    return np.resize(np.roll(samples, -int(start * 16000)), round(seconds * 16000)), 16000


def modality_of(media):
    if isinstance(media, Image.Image):
        return "image"
    return "video" if isinstance(media[1], dict) else "audio"


def chat(*content):
    """One user message. Both transformers and we read this form."""
    kinds = ["text" if isinstance(each, str) else modality_of(each) for each in content]
    return [{"role": "user", "content": [{"type": kind, kind: each} for kind, each in zip(kinds, content)]}]


def greedy(tokens=8, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 3} | more)


def chosen_logprobs(output):
    answer = output.outputs[0]
    return np.array([top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)])


def all_logprobs(output):
    """Those of the prompt's text, with `prompt_logprobs=0`, and then those of the answer."""
    of_prompt = [logprob.logprob for entry in output.prompt_logprobs if entry for logprob in entry.values()]
    return of_prompt + chosen_logprobs(output).tolist()


def assert_same(outputs, expected):
    for output, other in zip(outputs, expected, strict=True):
        assert output.prompt_token_ids == other.prompt_token_ids
        assert output.outputs[0].token_ids == other.outputs[0].token_ids
        np.testing.assert_allclose(chosen_logprobs(output), chosen_logprobs(other), atol=NOISE, rtol=0)


@contextmanager
def limited(llm, **limits):
    """Tighter limits on the same graphs, with empty caches. Yields the scheduler outputs that were run."""
    core = llm._engine.core
    own_limits = core.scheduler.limits
    execute_model = core.executor.execute_model
    scheduler_outputs = []

    def record_and_execute(scheduler_output):
        scheduler_outputs.append(scheduler_output)
        return execute_model(scheduler_output)

    core.scheduler = Scheduler(replace(own_limits, **limits))
    core.executor.execute_model = record_and_execute
    try:
        yield scheduler_outputs
        assert core.scheduler.kv_cache_manager.usage == 0
    finally:
        del core.executor.execute_model
        core.scheduler = Scheduler(own_limits)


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
