"""What bench measures. Each function times both sides, in turn, on the same questions."""

import gc
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import jax.profiler
import torch
from PIL import Image, ImageOps

from tpu_mm.cli.bench.limits import DeviceLimits, encoder_flops, measure_limits
from tpu_mm.cli.bench.report import WorkloadResult, medians, tallied
from tpu_mm.cli.bench.served import Server
from tpu_mm.cli.files import sample_photos
from tpu_mm.cli.reference import Question, Reference, as_prompt, ask, reference_for
from tpu_mm.config.options import DEFAULT_MODEL, Config
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.core import LLMEngine
from tpu_mm.request import EngineCoreRequest
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.output import SchedulerOutput
from tpu_mm.scheduling.scheduler import Scheduler

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # stands in for the default model where there are no images
QUESTIONS = ("Describe this picture.", "What colours do you see?", "Where might this be?", "What stands out most?")
WORDS = " ".join(QUESTIONS).lower().replace("?", "").replace(".", "").split()
PEER_BATCHES, PEER_TEXT_BATCHES = (16, 8, 4), (64, 32, 16)


def photos(count: int) -> list[Image.Image]:
    """The sample photos, then mirrored and cropped ones. No two share a cache entry."""
    originals = sample_photos()
    views = (lambda x: x, ImageOps.mirror, partial(ImageOps.crop, border=24), partial(ImageOps.crop, border=48))
    return [view(photo) for view in views for photo in originals][:count]


class Bench:
    def __init__(self, config: Config, repeats: int) -> None:
        self.engine_config, self.repeats = EngineConfig(config), repeats

    @cached_property
    def limits(self) -> DeviceLimits:
        return measure_limits(self.engine_config.target, self.engine_config.shapes.dtype)

    @cached_property
    def engine(self) -> LLMEngine:
        engine = LLMEngine(self.engine_config)
        self._ours(engine, [self._questions(1)], 2)
        return engine

    @cached_property
    def reference(self) -> Reference:
        reference = reference_for(self.engine_config)
        reference.generate(reference.inputs(self._questions(1)), 2)
        return reference

    def caption(self) -> Iterator[WorkloadResult]:
        questions = self._questions(16)

        def theirs(size: int) -> float:
            return self._theirs([questions[i : i + size] for i in range(0, len(questions), size)], 64)[-1]

        def measure() -> list[float]:
            with tallied(self.engine, details):
                ours = self._ours(self.engine, [questions], 64)[-1]
            return [ours, server.seconds(_emptied(self.engine), questions, 64), theirs(best)]

        best, server, details = min(PEER_BATCHES, key=theirs), Server(self.engine_config.config), dict[str, float]()
        ours, served, peer = medians(measure, self.repeats)
        yield WorkloadResult("caption", ours, f"transformers, batches of {best}", peer, details)
        yield WorkloadResult("caption, by the server", served, "tpu-mm, in process", ours)

    def latency(self) -> Iterator[WorkloadResult]:
        rounds = [self._questions(1)]

        def measure() -> list[float]:
            sides = self._ours(self.engine, rounds, 64), self._theirs(rounds, 64)
            return [*(times[0] for times in sides), *((times[-1] - times[0]) / 63 for times in sides), self._encoding()]

        # A first token is one short sample, which a moment of load on the machine can double.
        first, peer_first, later, peer_later, encoding = medians(measure, 3 * self.repeats)
        details = {}
        if encoding and (flops := encoder_flops(self.reference, rounds[0][0])):
            share = flops / encoding / max(self.limits.flops_per_second.values())
            details = {"encoder_seconds": encoding, "encoder_flops": flops, "share_of_matrix_rate": share}
        yield WorkloadResult("first token", first, "transformers", peer_first, details)
        size = self.engine_config.layout.tp_size * self.engine_config.layout.bytes_per_token(
            self.engine_config.shapes.dtype
        )
        details = {
            "weight_bytes": size,
            "share_of_bandwidth": size / later / max(self.limits.bytes_per_second.values()),
        }
        yield WorkloadResult("later token", later, "transformers", peer_later, details)

    def revisit(self) -> Iterator[WorkloadResult]:
        """Each question waits for the answer to the one before. The four photos go together, on both sides."""
        rounds = [self._questions(4, text) for text in QUESTIONS]
        ours, peer = medians(
            lambda: [self._ours(self.engine, rounds, 16)[-1], self._theirs(rounds, 16)[-1]], self.repeats
        )
        yield WorkloadResult("revisit", ours, "transformers, batches of 4", peer)

    def text(self) -> Iterator[WorkloadResult]:
        """Prompts of 8 to 128 words, answers of 8 to 64 tokens. The peer's are sorted by the prompts' length."""
        config, bench, draw = self.engine_config.config, self, random.Random(0)
        if config.model == DEFAULT_MODEL:
            self._let_go()
            own = {"revision": None, "chat_template": None, "mm_processor_kwargs": None, "limit_mm_per_prompt": None}
            bench = Bench(replace(config, model=TEXT_MODEL, **own), self.repeats)  # type: ignore[arg-type]
        elif not self.engine_config.checkpoint.hf_adapter.takes_text_alone:
            return
        most = min(
            128, bench.engine_config.shapes.max_model_len // 16
        )  # a small vocabulary takes several tokens a word
        lengths = [(draw.randint(min(8, most), most), draw.randint(8, 64)) for _ in range(64)]
        asked: list[tuple[Question, int]] = [((" ".join(draw.choices(WORDS, k=n)), []), m) for n, m in lengths]
        in_order, engine, details = sorted(asked, key=lambda each: len(each[0][0])), bench.engine, dict[str, float]()

        def ours() -> float:
            with tallied(_emptied(engine), details):
                start = time.perf_counter()
                for question, tokens in asked:
                    ask(engine, [question], tokens)
                while engine.has_unfinished_requests:
                    engine.step()
                return time.perf_counter() - start

        def theirs(size: int) -> float:
            batches = (zip(*in_order[i : i + size]) for i in range(0, len(in_order), size))
            return sum(bench._theirs([questions], max(tokens))[-1] for questions, tokens in batches)

        best = min(PEER_TEXT_BATCHES, key=theirs)
        seconds, peer = medians(lambda: [ours(), theirs(best)], self.repeats)
        name = "text" if bench is self else f"text, {Path(TEXT_MODEL).name}"
        yield WorkloadResult(name, seconds, f"transformers, batches of {best}", peer, details)

    def step_cost(self) -> Iterator[WorkloadResult]:
        """Decode steps of 8 short requests, against the same engine with a small cache and length limit."""
        self._let_go()
        length, size = self.engine_config.shapes.max_model_len // 4, self.engine_config.shapes.page_size
        pages = max(length // size, 1024 // size)
        small = replace(
            self.engine_config.config,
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

        def step(engine: LLMEngine) -> float:
            times = self._ours(engine, rounds, 48)
            return statistics.median(b - a for a, b in zip(times, times[1:]))  # noqa: RUF007

        baseline = LLMEngine(EngineConfig(small))
        for name, config in configs.items():
            engine = LLMEngine(EngineConfig(config))
            seconds, peer = medians(lambda: [step(engine), step(baseline)], self.repeats)  # noqa: B023
            yield WorkloadResult(f"step, {name}", seconds, f"tpu-mm, {pages} pages, limit {length}", peer)

    def profile(self, folder: Path) -> None:
        """A trace of each kind of graph under load, short enough for a viewer."""
        engine, options = _emptied(self.engine), jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host several times over
        with jax.profiler.trace(folder, profiler_options=options):
            with jax.profiler.TraceAnnotation("preprocess"):
                ask(engine, self._questions(4), 8)
            while engine.has_unfinished_requests:
                with jax.profiler.StepTraceAnnotation("step", step_num=engine.step_stats.num_steps):
                    engine.step()

    def _let_go(self) -> None:
        """An engine takes most of a TPU's memory, so it must go before another starts."""
        for name in ("engine", "reference"):
            vars(self).pop(name, None)
        gc.collect()

    def _encoding(self) -> float:
        """Seconds for the encode graphs of one photo, by themselves; 0 for a model that takes none."""
        engine, (question,) = _emptied(self.engine), self._questions(1)
        prompt = self.engine_config.preprocessor.prepare(as_prompt(self.engine_config, question))
        scheduler = Scheduler(self.engine_config.limits)
        scheduler.add_request(EngineCoreRequest("", prompt, SamplingParams(), 0, 1))
        plans = [
            SchedulerOutput(encoder_inputs=plan.encoder_inputs)
            for plan in iter(scheduler.schedule, None)
            if plan.encoder_inputs
        ]
        start = time.perf_counter()
        for plan in plans:
            engine.executor.execute_model(plan).result()
        return time.perf_counter() - start if plans else 0

    def _questions(self, count: int, text: str = QUESTIONS[0]) -> list[Question]:
        if "image" in self.engine_config.mm_processor.processors:
            return [(text, [("image", photo)]) for photo in photos(count)]
        return [(f"Think of picture number {number}. {text}", []) for number in range(count)]

    def _ours(self, engine: LLMEngine, rounds: Sequence[Sequence[Question]], tokens: int) -> list[float]:
        """Seconds from the start, preprocessing included, to each step that gave tokens. Caches start empty."""
        _emptied(engine)
        start, times = time.perf_counter(), []
        for questions in rounds:
            ask(engine, questions, tokens)
            while engine.has_unfinished_requests:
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


def _emptied(engine: LLMEngine) -> LLMEngine:
    engine.reset_prefix_cache()
    engine.reset_mm_cache()
    return engine
