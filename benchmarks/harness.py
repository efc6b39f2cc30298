"""lm-eval's `local-completions` against a real server, beside its `hf` backend, on a multiple-choice task.

It needs the dev extra, and lm-eval with its `api` and `hf` extras. The task is written to a local file: sums and
comparisons of small numbers, each after three solved examples.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.support.processes import Host, free_port
from tests.support.servers import Server
from tpu_mm.cli.bench import cpu_name

TASK = "small_numbers"
NUM_SOLVED = 3
NUM_EXAMPLES = 50  # from which the solved ones are drawn
BATCH_SIZE = 8
TOLERANCE = 1e-3
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


class Scores(NamedTuple):
    accuracy: float
    normalised_accuracy: float
    loglikelihoods: np.ndarray  # [questions, choices]
    are_greedy: np.ndarray
    seconds: float


def question(generator: random.Random) -> dict[str, Any]:
    first, second = generator.sample(range(7), 2)
    text, answer = generator.choice(
        [
            (f"What is {NUMBERS[first]} plus {NUMBERS[second]}?", first + second),
            (f"Which is larger, {NUMBERS[first]} or {NUMBERS[second]}?", max(first, second)),
            (f"Which number comes after {NUMBERS[first]}?", first + 1),
        ]
    )
    options = [answer, *generator.sample([number for number in range(len(NUMBERS)) if number != answer], 3)]
    generator.shuffle(options)
    choices = [f"It is {NUMBERS[number]}." for number in options]
    return {"question": text, "choices": choices, "label": options.index(answer)}


def write_task(folder: Path, num_questions: int) -> None:
    generator = random.Random(0)
    files = {}
    for split, count in {"train": NUM_EXAMPLES, "test": num_questions}.items():
        path = folder / f"{split}.jsonl"
        path.write_text("".join(json.dumps(question(generator)) + "\n" for _ in range(count)))
        files[split] = str(path)
    task = {
        "task": TASK,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "training_split": "train",
        "test_split": "test",
        "num_fewshot": NUM_SOLVED,
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))  # JSON is YAML


def evaluate(folder: Path, backend: str, **arguments: Any) -> Scores:
    from lm_eval import simple_evaluate
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    model = get_model(backend)(batch_size=BATCH_SIZE, **arguments)
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    start = time.monotonic()
    results = simple_evaluate(model=model, tasks=[TASK], task_manager=tasks, bootstrap_iters=0, log_samples=True)
    seconds = time.monotonic() - start
    metrics = results["results"][TASK]
    responses = np.array([sample["filtered_resps"] for sample in results["samples"][TASK]], float)
    return Scores(metrics["acc,none"], metrics["acc_norm,none"], responses[..., 0], responses[..., 1], seconds)


def through_server(model: str, folder: Path) -> Scores:
    port = free_port()
    host = Host(["-m", "tpu_mm", "serve", model, f"--port={port}", "--dtype=float32"], {}, folder)
    try:
        server = Server(host, port).ready()
        scores = evaluate(folder, "local-completions", model=model, base_url=f"{server.url}/v1/completions")
        server.assert_idle()  # and it has compiled nothing since its start
        return scores
    finally:
        host.process.terminate()
        host.process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--questions", type=int, default=20)
    arguments = parser.parse_args()
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder, arguments.questions)
        ours = through_server(arguments.model, folder)
        theirs = evaluate(folder, "hf", pretrained=arguments.model, dtype="float32", device="cpu")

    print(f"{arguments.model}, {arguments.questions} questions, on {cpu_name()}")
    for backend, scores in {"local-completions": ours, "hf": theirs}.items():
        print(
            f"{backend}: acc {scores.accuracy:.3f}, acc_norm {scores.normalised_accuracy:.3f}, {scores.seconds:.0f} s"
        )
    difference = np.abs(ours.loglikelihoods - theirs.loglikelihoods).max()
    num_differing = int((ours.are_greedy != theirs.are_greedy).sum())
    print(f"of {ours.loglikelihoods.size} log-likelihoods, the largest difference is {difference:.1e}")
    print(f"{int(theirs.are_greedy.sum())} choices are the greedy answer, and the backends differ on {num_differing}")
    if difference > TOLERANCE or num_differing or ours.accuracy != theirs.accuracy:
        raise SystemExit("the backends disagree")


if __name__ == "__main__":
    main()
