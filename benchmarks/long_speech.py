"""The word error rate of long recordings against transformers', and memory at two lengths.

It needs the dev extra and espeak-ng, whose speech is synthetic.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai

from tests.support.processes import Host, free_port, memory_mib
from tests.support.servers import Server
from tests.support.speech import RATE, sentences, speak, word_error_rate, words

ROOT = Path(__file__).parents[1]
SENTENCES_PER_MINUTE = 15
LICENSE_WORDS = 900
SAMPLE_SECONDS = 0.5
# Those of OpenAI's reference. transformers measures compression on token ids, for which it documents 1.35.
FALLBACK = {
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 1.35,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}


def texts() -> dict[str, str]:
    """Short, plain sentences, and the long ones of the Apache License."""
    terms = (ROOT / "LICENSE").read_text().partition("1. Definitions.")[2]
    spoken_terms = re.sub(r'\(\w+\)|\b\d+\.|["()]', "", terms).replace("-", " ").split()[:LICENSE_WORDS]
    return {"sentences": sentences(6 * SENTENCES_PER_MINUTE), "license": " ".join(spoken_terms)}


def write_wav(path: Path, pieces: Iterator[np.ndarray]) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for samples in pieces:
            file.writeframes(np.round(samples.clip(-1, 1) * (2**15 - 1)).astype("<i2").tobytes())
    return path


def read_wav(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15


def sequential_text(model: str, samples: np.ndarray) -> str:
    os.environ["USE_TORCH_XLA"] = "0"
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(model)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    inputs = processor(
        samples,
        sampling_rate=RATE,
        truncation=False,
        padding="longest",
        return_attention_mask=True,
        return_tensors="pt",
    )
    token_ids = reference.generate(**inputs, language="en", return_timestamps=True, **FALLBACK)
    return processor.decode(token_ids[0], skip_special_tokens=True)


def accuracy(model: str, folder: Path) -> None:
    spoken = texts()
    files = [write_wav(folder / f"{name}.wav", iter([speak(text)])) for name, text in spoken.items()]
    command = [sys.executable, "-m", "tpu_mm", "transcribe", *files, "-o", folder, "--model", model, "--language=en"]
    subprocess.run(command, check=True)
    for file, text in zip(files, spoken.values()):
        samples = read_wav(file)
        ours = word_error_rate(text, file.with_suffix(".txt").read_text())
        theirs = word_error_rate(text, sequential_text(model, samples))
        size = f"{len(samples) / RATE:.0f} s, {len(words(text))} words"
        print(f"{file.stem} ({size}): word error rate {ours:.1%}, and transformers' {theirs:.1%}", flush=True)


@contextmanager
def peak_memory(pid: int) -> Iterator[list[float]]:
    """Yields a list of samples in MiB, of a process and all below it, which grows until the block ends."""
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(memory_mib(pid))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


@contextmanager
def serving(model: str, folder: Path) -> Iterator[Server]:
    """With every option at its default."""
    port = free_port()
    host = Host(["-m", "tpu_mm", "serve", model, f"--port={port}"], {}, folder)
    try:
        yield Server(host, port).ready()
    finally:
        host.process.terminate()
        host.process.communicate()


def memory(model: str, folder: Path) -> None:
    """Through the server, so that the upload counts. Each length has a server of its own, and no minute comes twice."""
    for minutes in (6, 60):
        spoken = [sentences(SENTENCES_PER_MINUTE, seed) for seed in range(minutes)]
        file = write_wav(folder / "long.wav", map(speak, spoken))
        with serving(model, folder) as server:
            pid = server.host.process.pid
            idle = memory_mib(pid)
            client: openai.OpenAI = server.client.with_options(timeout=None)
            start = time.monotonic()
            with peak_memory(pid) as samples, file.open("rb") as upload:
                reply = client.audio.transcriptions.create(model=model, file=upload)
            seconds = time.monotonic() - start
        error_rate = word_error_rate(" ".join(spoken), reply.text)
        print(
            f"{reply.usage.seconds:.0f} s of audio in {seconds:.0f} s: {idle:.0f} MiB idle, {max(samples):.0f} MiB at "
            f"the peak; word error rate {error_rate:.1%}",
            flush=True,
        )


def main() -> None:
    parts = {"accuracy": accuracy, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="openai/whisper-base")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.model, Path(folder))


if __name__ == "__main__":
    main()
