"""How tpu-mm batch scales with the rows, and what it costs beside LLM.generate. It needs the dev extra."""

import argparse
import contextlib
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.checkpoints import BUILDERS
from tests.support.jobs import batch_words, row
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.bench.workloads import photos
from tpu_mm.cli.main import run

ROOT = Path(__file__).parents[1]
QUESTION = "Describe this picture."
PHOTOS = 16
TOKENS = 32
REPEATS = 3


def rows_seconds(summary: str) -> float:
    """The time that a job reports for its rows, which leaves out the engine's start."""
    return float(re.findall(r"in ([\d.]+) s", summary)[-1])


def scaling(folder: Path) -> None:
    model = folder / "model"
    model.mkdir()
    BUILDERS["SmolVLM2"](model)
    for count in (1, 2000, 20000):  # the first fills the bundle
        source = folder / f"{count}.jsonl"
        rows = [row(str(number), prompt=f"{number:05}", max_tokens=8, ignore_eos=True) for number in range(count)]
        source.write_text("\n".join(rows) + "\n")
        command = [sys.executable, "-m", "tpu_mm", *batch_words(model, source, folder / f"{count}.out")]
        start = time.monotonic()
        job = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        summary = job.stdout.read()
        peak = peak_memory_mib(job.pid)
        if count > 1:
            times = f"{time.monotonic() - start:.1f} s, {rows_seconds(summary)} s of it for the rows"
            print(f"{count} rows: {times}; peak memory {peak:.0f} MiB", flush=True)


def peak_memory_mib(pid: int) -> float:
    """Waits for the process to end."""
    _, _, usage = os.wait4(pid, 0)
    return usage.ru_maxrss / 1024


def overhead(folder: Path) -> None:
    images = photos(PHOTOS)
    config = str(ROOT / "configs/smolvlm-fast.yaml")
    media = folder / "media"
    media.mkdir()
    for number, image in enumerate(images):
        image.save(media / f"{number}.png")
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}} for image in images]
    words = ["batch", "-i", str(media), "--prompt", QUESTION, f"--max-tokens={TOKENS}", "--ignore-eos"]
    words += ["--config", config, f"--max-num-seqs={PHOTOS}", "--max-num-batched-tokens=128"]
    library = []
    job = []
    for repeat in range(REPEATS):
        llm = LLM(config=config, max_num_seqs=PHOTOS, max_num_batched_tokens=128)  # new, as the job's engine is
        start = time.monotonic()
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True), use_tqdm=False)
        library.append(round(time.monotonic() - start, 1))
        del llm
        summary = io.StringIO()
        with contextlib.redirect_stdout(summary):
            run([*words, "-o", str(folder / f"{repeat}.out")])
        job.append(rows_seconds(summary.getvalue()))
    ratio = statistics.median(job) / statistics.median(library)
    print(f"LLM.generate {library} s, batch {job} s: {ratio:.2f}x as long, by the medians")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = {"scaling": scaling, "overhead": overhead}
    parser.add_argument("workload", choices=workloads)
    with tempfile.TemporaryDirectory() as scratch:
        workloads[parser.parse_args().workload](Path(scratch))
