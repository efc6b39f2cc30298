"""What bench measures. Each function times both sides, in turn, on the same questions."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import torch
from PIL import Image, ImageOps

from tpu_mm.cli.files import sample_photos
from tpu_mm.cli.peers import ask, reference_for, require_reference
from tpu_mm.cli.reference import Question, Reference
from tpu_mm.config.options import Config
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.engine import Engine
from tpu_mm.engine.setup import Setup
from tpu_mm.errors import UserError

QUESTIONS = ("Describe this picture.", "What colours do you see?", "Where might this be?", "What stands out most?")
PEER_BATCHES = (16, 8, 4)


@dataclass(frozen=True)
class Result:
    workload: str
    seconds: float
    peer: str
    peer_seconds: float

    @property
    def speed_ratio(self) -> float:
        return self.peer_seconds / self.seconds


def photos(count: int) -> list[Image.Image]:
    """The sample photos, then mirrored and cropped ones. No two share a cache entry."""
    originals = sample_photos()
    views = (lambda x: x, ImageOps.mirror, partial(ImageOps.crop, border=24), partial(ImageOps.crop, border=48))
    return [view(photo) for view in views for photo in originals][:count]


class Bench:
    def __init__(self, config: Config, repeats: int) -> None:
        self.setup, self.repeats = Setup(config), repeats
        require_reference(self.setup)

    @cached_property
    def engine(self) -> Engine:
        engine = Engine(self.setup)
        self._ours(engine, [self._questions(1)], 2)
        return engine

    @cached_property
    def reference(self) -> Reference:
        reference = reference_for(self.setup)
        reference.generate(reference.inputs(self._questions(1)), 2)
        return reference

    def caption(self) -> Iterator[Result]:
        questions = self._questions(16)

        def theirs(size: int) -> float:
            return self._theirs([questions[i : i + size] for i in range(0, len(questions), size)], 64)[-1]

        best = min(PEER_BATCHES, key=theirs)
        ours, peer = self._medians(lambda: [self._ours(self.engine, [questions], 64)[-1], theirs(best)])
        yield Result("caption", ours, f"transformers, batches of {best}", peer)

    def latency(self) -> Iterator[Result]:
        rounds = [self._questions(1)]

        def measure() -> list[float]:
            sides = self._ours(self.engine, rounds, 64), self._theirs(rounds, 64)
            return [*(times[0] for times in sides), *((times[-1] - times[0]) / 63 for times in sides)]

        # A first token is one short sample, which a moment of load on the machine can double.
        first, peer_first, later, peer_later = self._medians(measure, times=3)
        yield Result("first token", first, "transformers", peer_first)
        yield Result("later token", later, "transformers", peer_later)

    def revisit(self) -> Iterator[Result]:
        """Each question waits for the answer to the one before. The four photos go together, on both sides."""
        rounds = [self._questions(4, text) for text in QUESTIONS]
        ours, peer = self._medians(lambda: [self._ours(self.engine, rounds, 16)[-1], self._theirs(rounds, 16)[-1]])
        yield Result("revisit", ours, "transformers, batches of 4", peer)

    def start(self) -> Iterator[Result]:
        """Both sides read the same folder, so the hub's response time counts for neither."""
        config, checkpoint = self.setup.config, self.setup.checkpoint
        checkpoint.fetch_weights()
        self.setup.builder().store(self.setup.graphs())
        options = asdict(replace(config, model=str(checkpoint.folder), revision=None, require_bundle=True))
        ours = partial(
            _time_process, "import json; from tpu_mm import LLM; LLM(**json.loads(argument))", json.dumps(options)
        )
        theirs = partial(
            _time_process,
            f"from {Reference.__module__} import Reference; Reference(argument)",
            str(checkpoint.folder),
        )
        seconds, peer = self._medians(lambda: [ours(), theirs()])
        yield Result("start", seconds, "transformers", peer)

    def step_cost(self) -> Iterator[Result]:
        """Decode steps of 8 short requests, against the same engine with a small cache and length limit."""
        length, size = self.setup.shapes.max_length // 4, self.setup.shapes.page_size
        pages = max(length // size, 1024 // size)
        small = replace(
            self.setup.config,
            max_model_len=length,
            num_gpu_blocks_override=pages,
            max_num_seqs=8,
            max_num_batched_tokens=16,
            limit_mm_per_prompt=dict.fromkeys(MODALITIES, 0),
            use_v1=True,
        )
        configs = {
            "16x the KV pages": replace(small, num_gpu_blocks_override=16 * pages),
            "4x the length limit": replace(small, max_model_len=4 * length, num_gpu_blocks_override=4 * pages),
        }
        rounds: list[list[Question]] = [[(f"Count up from {number}.", []) for number in range(8)]]

        def step(engine: Engine) -> float:
            times = self._ours(engine, rounds, 48)
            return statistics.median(b - a for a, b in zip(times, times[1:]))  # noqa: RUF007

        baseline = Engine(Setup(small))
        for name, config in configs.items():
            engine = Engine(Setup(config))
            seconds, peer = self._medians(lambda: [step(engine), step(baseline)])  # noqa: B023
            yield Result(f"step, {name}", seconds, f"tpu-mm, {pages} pages, limit {length}", peer)

    def _questions(self, count: int, text: str = QUESTIONS[0]) -> list[Question]:
        if "image" in self.setup.media.makers:
            return [(text, [("image", photo)]) for photo in photos(count)]
        return [(f"Think of picture number {number}. {text}", []) for number in range(count)]

    def _medians(self, measure: Callable[[], list[float]], times: int = 1) -> list[float]:
        return [statistics.median(column) for column in zip(*(measure() for _ in range(times * self.repeats)))]

    def _ours(self, engine: Engine, rounds: Sequence[Sequence[Question]], tokens: int) -> list[float]:
        """Seconds from the start, preprocessing included, to each step that gave tokens. Caches start empty."""
        engine.forget_prefixes()
        engine.forget_media()
        start, times = time.perf_counter(), []
        for questions in rounds:
            ask(engine, questions, tokens)
            while engine.busy:
                if engine.step():
                    times.append(time.perf_counter() - start)
        return times

    def _theirs(self, rounds: Sequence[Sequence[Question]], tokens: int) -> list[float]:
        reference = self.reference
        start, times = time.perf_counter(), []

        def note_time(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter() - start)
            return logits

        for questions in rounds:
            reference.generate(reference.inputs(questions), tokens, logits_processor=[note_time])
        return times


def _time_process(code: str, argument: str) -> float:
    """From the start of a new Python process to the end of `code`."""
    start = time.time()
    program = f"import sys, time; argument = sys.argv[1]; {code}; print(time.time())"
    done = subprocess.run([sys.executable, "-P", "-c", program, argument], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"a timed start failed: {done.stderr[-300:]}")
    return float(done.stdout.split()[-1]) - start
