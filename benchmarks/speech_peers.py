"""Transcription speed beside transformers' and faster-whisper's batched pipelines, in float32.

It needs the dev extra, faster-whisper and espeak-ng. All three decode greedily, in English, with segment times.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.long_speech import SENTENCES_PER_MINUTE, read_wav, serving, write_wav
from tests.support.speech import RATE, sentences, speak, word_error_rate
from tpu_mm.cli.bench import cpu_name

LONG_MINUTES = 10
NUM_CLIPS = 32
SENTENCES_PER_CLIP = 2
PEER_BATCH_SIZE = 8

Transcribe = Callable[[list[Path]], list[str]]


class Workload(NamedTuple):
    files: list[Path]
    spoken: str


def long_file(folder: Path, seed: int) -> Workload:
    texts: list[str] = []
    pieces = []
    while sum(map(len, pieces)) < LONG_MINUTES * 60 * RATE:
        texts.append(sentences(SENTENCES_PER_MINUTE // 3, 1000 * seed + len(texts)))
        pieces.append(speak(texts[-1]))
    return Workload([write_wav(folder / "long.wav", iter(pieces))], " ".join(texts))


def short_clips(folder: Path, seed: int, count: int = NUM_CLIPS) -> Workload:
    texts = [sentences(SENTENCES_PER_CLIP, 1000 * seed + number) for number in range(count)]
    files = [write_wav(folder / f"{number}.wav", iter([speak(text)])) for number, text in enumerate(texts)]
    return Workload(files, " ".join(texts))


@cache
def _transformers_pipeline(model: str) -> Any:
    os.environ["USE_TORCH_XLA"] = "0"
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.pipeline("automatic-speech-recognition", model, dtype="float32")


def with_transformers(model: str, files: list[Path]) -> list[str]:
    results = _transformers_pipeline(model)(
        [read_wav(file) for file in files],
        chunk_length_s=30,
        batch_size=PEER_BATCH_SIZE,
        return_timestamps=True,
        generate_kwargs={"language": "en", "num_beams": 1},
    )
    return [result["text"] for result in results]


@cache
def _faster_whisper_pipeline(model: str) -> Any:
    os.environ["USE_TORCH_XLA"] = "0"
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(model, copy_files=["tokenizer.json"]).convert(folder, force=True)
        num_cores = len(os.sched_getaffinity(0))
        return BatchedInferencePipeline(WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=num_cores))


def with_faster_whisper(model: str, files: list[Path]) -> list[str]:
    """Its pipeline takes one file at a time, and batches that file's windows."""
    texts = []
    for file in files:
        segments, _ = _faster_whisper_pipeline(model).transcribe(
            read_wav(file), language="en", beam_size=1, batch_size=PEER_BATCH_SIZE, without_timestamps=False
        )
        texts.append("".join(segment.text for segment in segments))
    return texts


@contextmanager
def peer(transcribe: Callable[[str, list[Path]], list[str]], model: str) -> Iterator[Transcribe]:
    """In a process of its own, since each peer brings its own OpenMP."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda files: process.submit(transcribe, model, files).result()


@contextmanager
def ours(model: str, folder: Path) -> Iterator[Transcribe]:
    """Through the server, with every file sent at once."""
    with serving(model, folder) as server, ThreadPoolExecutor(NUM_CLIPS) as clients:
        client = server.client.with_options(timeout=None)

        def transcribe(file: Path) -> str:
            return client.audio.transcriptions.create(model=model, file=file, language="en").text

        yield lambda files: list(clients.map(transcribe, files))


def compare(name: str, workloads: Iterator[Workload], contenders: dict[str, Transcribe]) -> None:
    seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
    error_rates: dict[str, list[float]] = {contender: [] for contender in contenders}
    for workload in workloads:
        for contender, transcribe in contenders.items():
            start = time.monotonic()
            texts = transcribe(workload.files)
            seconds[contender].append(time.monotonic() - start)
            error_rates[contender].append(word_error_rate(workload.spoken, " ".join(texts)))
    for contender, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["tpu-mm"])
        runs = ", ".join(f"{each:.1f}" for each in times)
        error_rate = statistics.mean(error_rates[contender])
        print(f"{name}, {contender}: {runs} s, {ratio:.2f}x ours; word error rate {error_rate:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{arguments.model} on {len(os.sched_getaffinity(0))} cores of {cpu_name()}", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ours(arguments.model, Path(scratch)) as with_tpu_mm,
        peer(with_transformers, arguments.model) as with_pipeline,
        peer(with_faster_whisper, arguments.model) as with_ctranslate2,
    ):
        folder = Path(scratch)
        contenders = {"tpu-mm": with_tpu_mm, "transformers": with_pipeline, "faster-whisper": with_ctranslate2}
        warm_up = short_clips(folder, seed=0, count=2)
        for transcribe in contenders.values():
            transcribe(warm_up.files)
        seeds = range(1, arguments.repeats + 1)  # new speech for each run, so that no cache of ours helps
        compare(f"{LONG_MINUTES} minutes", (long_file(folder, seed) for seed in seeds), contenders)
        compare(f"{NUM_CLIPS} clips", (short_clips(folder, seed) for seed in seeds), contenders)


if __name__ == "__main__":
    main()
