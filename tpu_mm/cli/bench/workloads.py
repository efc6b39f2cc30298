"""The workloads that bench measures. Each times the engine and its peer in turn, on the same questions."""

import copy
import gc
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax.profiler
import torch
from PIL import Image, ImageOps

from tpu_mm.cli.bench.limits import DeviceLimits, encoder_flops, measure_limits
from tpu_mm.cli.bench.report import WorkloadResult
from tpu_mm.cli.bench.served import Server
from tpu_mm.cli.generate import MediaInput
from tpu_mm.cli.questions import as_prompt, ask, reference_for, run_until_done, sample_photos
from tpu_mm.cli.reference import Question, Reference
from tpu_mm.config.options import DEFAULT_MODEL, Config
from tpu_mm.config.values import MODALITIES
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.errors import UserError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.request import EngineCoreRequest
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.output import SchedulerOutput
from tpu_mm.scheduling.scheduler import Scheduler

T = TypeVar("T")
Rounds = Sequence[Sequence[Question]]  # a round's questions are asked together, once the round before is answered

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # replaces the default model in the text workload
QUESTIONS = ("Describe this picture.", "What colours do you see?", "Where might this be?", "What stands out most?")
WORDS = " ".join(QUESTIONS).lower().replace("?", "").replace(".", "").split()
ANSWER_TOKENS = 64
# The peer is tried at each batch size, and compared at its fastest.
PEER_CAPTION_BATCH_SIZES = (16, 8, 4)
PEER_TEXT_BATCH_SIZES = (64, 32, 16)

# What the start workload runs in a new process.
START_ENGINE = "import json; from tpu_mm import LLM; LLM(**json.loads(argument))"
START_PEER = f"from {Reference.__module__} import Reference; Reference(argument)"


class TextRequest(NamedTuple):
    question: Question
    num_tokens: int


def measure_start(config: Config, checkpoint: Checkpoint, repeats: int) -> WorkloadResult:
    """Times a new process until its model is ready. Only one process can hold a TPU, so this one must not hold it yet.

    Both sides read the same local folder, so the hub's response time counts for neither.
    """
    checkpoint.fetch_weights()
    config = replace(config, model=str(checkpoint.folder), revision=None)
    _time_process(START_ENGINE, json.dumps(asdict(config)))  # fills the bundle
    options = json.dumps(asdict(replace(config, require_bundle=True)))

    def measure() -> dict[str, float]:
        return {"ours": _time_process(START_ENGINE, options), "peer": _time_process(START_PEER, config.model)}

    seconds = _medians(measure, repeats)
    return WorkloadResult(workload="start", seconds=seconds["ours"], peer="transformers", peer_seconds=seconds["peer"])


class Bench:
    """The workloads that run in this process. Each is the method of its name, and yields lines of the report."""

    def __init__(self, config: Config, repeats: int) -> None:
        self.engine_config = EngineConfig(config)
        self.repeats = repeats

    @cached_property
    def limits(self) -> DeviceLimits:
        return measure_limits(self.engine_config.target, self.engine_config.shapes.dtype)

    @cached_property
    def engine(self) -> LLMEngine:
        engine = LLMEngine(self.engine_config)
        _engine_times(engine, [self._questions(1)], num_tokens=2)  # an untimed first run
        return engine

    @cached_property
    def reference(self) -> Reference:
        reference = reference_for(self.engine_config)
        reference.generate(reference.inputs(self._questions(1)), 2)  # an untimed first run
        return reference

    def caption(self) -> Iterator[WorkloadResult]:
        """Describes 16 photos at once, in this process and through the server."""
        questions = self._questions(16)

        def time_peer(batch_size: int) -> float:
            return _peer_times(self.reference, _batches(questions, batch_size), ANSWER_TOKENS)[-1]

        best_batch_size = min(PEER_CAPTION_BATCH_SIZES, key=time_peer)
        server = Server(self.engine_config.config)
        details: dict[str, float] = {}

        def measure() -> dict[str, float]:
            with _recording_step_stats(self.engine, details):
                ours = _engine_times(self.engine, [questions], ANSWER_TOKENS)[-1]
            _reset_caches(self.engine)
            served = server.seconds(self.engine, questions, ANSWER_TOKENS)
            return {"ours": ours, "served": served, "peer": time_peer(best_batch_size)}

        seconds = _medians(measure, self.repeats)
        yield WorkloadResult(
            workload="caption",
            seconds=seconds["ours"],
            peer=f"transformers, batches of {best_batch_size}",
            peer_seconds=seconds["peer"],
            details=details,
        )
        yield WorkloadResult(
            workload="caption, by the server",
            seconds=seconds["served"],
            peer="tpu-mm, in process",
            peer_seconds=seconds["ours"],
        )

    def latency(self) -> Iterator[WorkloadResult]:
        """Times the first token of a single request, and each later token."""
        (question,) = self._questions(1)

        def measure() -> dict[str, float]:
            ours = _engine_times(self.engine, [[question]], ANSWER_TOKENS)
            peer = _peer_times(self.reference, [[question]], ANSWER_TOKENS)
            return {
                "first": ours[0],
                "peer_first": peer[0],
                "later": (ours[-1] - ours[0]) / (ANSWER_TOKENS - 1),
                "peer_later": (peer[-1] - peer[0]) / (ANSWER_TOKENS - 1),
                "encoder": self._time_encoder(),
            }

        # A first token is one short sample, which a moment of load on the machine can double. So it gets more runs.
        seconds = _medians(measure, 3 * self.repeats)
        yield WorkloadResult(
            workload="first token",
            seconds=seconds["first"],
            peer="transformers",
            peer_seconds=seconds["peer_first"],
            details=self._encoder_details(question, seconds["encoder"]),
        )
        yield WorkloadResult(
            workload="later token",
            seconds=seconds["later"],
            peer="transformers",
            peer_seconds=seconds["peer_later"],
            details=self._bandwidth_details(seconds["later"]),
        )

    def revisit(self) -> Iterator[WorkloadResult]:
        """Asks four questions in turn about the same four photos. Both sides take the four photos together."""
        rounds = [self._questions(4, text) for text in QUESTIONS]

        def measure() -> dict[str, float]:
            return {
                "ours": _engine_times(self.engine, rounds, num_tokens=16)[-1],
                "peer": _peer_times(self.reference, rounds, num_tokens=16)[-1],
            }

        seconds = _medians(measure, self.repeats)
        yield WorkloadResult(
            workload="revisit", seconds=seconds["ours"], peer="transformers, batches of 4", peer_seconds=seconds["peer"]
        )

    def text(self) -> Iterator[WorkloadResult]:
        """Answers 64 text prompts of mixed lengths."""
        config = self.engine_config.config
        if config.model == DEFAULT_MODEL:
            self._release_models()
            text_config = replace(
                config,
                model=TEXT_MODEL,
                revision=None,
                chat_template=None,
                mm_processor_kwargs=None,
                limit_mm_per_prompt=None,
            )
            yield Bench(text_config, self.repeats)._measure_text(f"text, {Path(TEXT_MODEL).name}")
        elif self.engine_config.checkpoint.hf_adapter.takes_text_alone:
            yield self._measure_text("text")

    def step_cost(self) -> Iterator[WorkloadResult]:
        """Times the decode steps of 8 short requests. The peer is the same engine with a smaller cache and limit."""
        self._release_models()
        max_model_len = self.engine_config.shapes.max_model_len // 4
        num_pages = max(max_model_len, 1024) // self.engine_config.shapes.page_size
        small = replace(
            self.engine_config.config,
            max_model_len=max_model_len,
            num_gpu_blocks_override=num_pages,
            max_num_seqs=8,
            max_num_batched_tokens=16,
            limit_mm_per_prompt=dict.fromkeys(MODALITIES, 0),
            use_v1=True,
        )
        larger_configs = {
            "16x the KV pages": replace(small, num_gpu_blocks_override=16 * num_pages),
            "4x the length limit": replace(
                small, max_model_len=4 * max_model_len, num_gpu_blocks_override=4 * num_pages
            ),
        }
        baseline = LLMEngine(EngineConfig(small))
        for name, config in larger_configs.items():
            seconds = self._compare_steps(LLMEngine(EngineConfig(config)), baseline)
            yield WorkloadResult(
                workload=f"step, {name}",
                seconds=seconds["ours"],
                peer=f"tpu-mm, {num_pages} pages, limit {max_model_len}",
                peer_seconds=seconds["peer"],
            )

    def profile(self, folder: Path) -> None:
        """Writes a trace that has each kind of graph under load, and is short enough for a viewer."""
        engine = self.engine
        _reset_caches(engine)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing Python would make the host several times slower
        with jax.profiler.trace(folder, profiler_options=options):
            with jax.profiler.TraceAnnotation("preprocess"):
                ask(engine, self._questions(4), num_tokens=8)
            while engine.has_unfinished_requests:
                with jax.profiler.StepTraceAnnotation("step", step_num=engine.core.step_stats.num_steps):
                    engine.step()

    def _measure_text(self, workload: str) -> WorkloadResult:
        requests = _text_requests(self.engine_config.shapes.max_model_len)
        by_length = sorted(requests, key=lambda request: len(request.question.text))  # the peer then pads less
        engine = self.engine
        details: dict[str, float] = {}

        def time_engine() -> float:
            _reset_caches(engine)
            with _recording_step_stats(engine, details):
                start = time.perf_counter()
                for request in requests:
                    ask(engine, [request.question], request.num_tokens)
                run_until_done(engine)
                return time.perf_counter() - start

        def time_peer(batch_size: int) -> float:
            total = 0.0
            for batch in _batches(by_length, batch_size):
                questions = [request.question for request in batch]
                num_tokens = max(request.num_tokens for request in batch)
                total += _peer_times(self.reference, [questions], num_tokens)[-1]
            return total

        best_batch_size = min(PEER_TEXT_BATCH_SIZES, key=time_peer)
        seconds = _medians(lambda: {"ours": time_engine(), "peer": time_peer(best_batch_size)}, self.repeats)
        return WorkloadResult(
            workload=workload,
            seconds=seconds["ours"],
            peer=f"transformers, batches of {best_batch_size}",
            peer_seconds=seconds["peer"],
            details=details,
        )

    def _compare_steps(self, engine: LLMEngine, baseline: LLMEngine) -> dict[str, float]:
        return _medians(lambda: {"ours": _time_step(engine), "peer": _time_step(baseline)}, self.repeats)

    def _time_encoder(self) -> float:
        """Times the encode graphs of one photo by themselves. Returns 0 for a model that takes no images."""
        _reset_caches(self.engine)
        (question,) = self._questions(1)
        prompt = self.engine_config.preprocessor.prepare(as_prompt(self.engine_config, question))
        scheduler = Scheduler(self.engine_config.limits)
        scheduler.add_request(
            EngineCoreRequest(request_id="", prompt=prompt, params=SamplingParams(), seed=0, max_tokens=1)
        )
        encoder_steps = []
        for scheduler_output in iter(scheduler.schedule, None):
            if scheduler_output.encoder_inputs:
                encoder_steps.append(SchedulerOutput(encoder_inputs=scheduler_output.encoder_inputs))
        if not encoder_steps:
            return 0
        start = time.perf_counter()
        for step in encoder_steps:
            self.engine.core.executor.execute_model(step).result()
        return time.perf_counter() - start

    def _encoder_details(self, question: Question, seconds: float) -> dict[str, float]:
        flops = encoder_flops(self.reference, question) if seconds else 0
        if not flops:
            return {}
        best_rate = max(self.limits.flops_per_second.values())
        return {"encoder_seconds": seconds, "encoder_flops": flops, "share_of_matrix_rate": flops / seconds / best_rate}

    def _bandwidth_details(self, seconds_per_token: float) -> dict[str, float]:
        layout = self.engine_config.layout
        weight_bytes = layout.tp_size * layout.bytes_per_token(self.engine_config.shapes.dtype)
        best_rate = max(self.limits.bytes_per_second.values())
        return {"weight_bytes": weight_bytes, "share_of_bandwidth": weight_bytes / seconds_per_token / best_rate}

    def _questions(self, count: int, text: str = QUESTIONS[0]) -> list[Question]:
        if "image" in self.engine_config.mm_processor.processors:
            return [Question(text, [MediaInput("image", photo)]) for photo in photos(count)]
        return [Question(f"Think of picture number {number}. {text}") for number in range(count)]

    def _release_models(self) -> None:
        """An engine takes most of a TPU's memory, so it must be freed before another starts."""
        for name in ("engine", "reference"):
            vars(self).pop(name, None)
        gc.collect()


def photos(count: int) -> list[Image.Image]:
    """Returns up to 16: the sample photos, then mirrored and cropped ones, so that no two share a cache entry."""
    originals = sample_photos()
    variants = originals + [ImageOps.mirror(photo) for photo in originals]
    for border in (24, 48):
        variants += [ImageOps.crop(photo, border=border) for photo in originals]
    return variants[:count]


def _text_requests(max_model_len: int) -> list[TextRequest]:
    """Returns the same 64 requests every time, with prompts of 8 to 128 words and answers of 8 to 64 tokens."""
    generator = random.Random(0)
    max_words = min(128, max_model_len // 16)  # with a small vocabulary, a word takes several tokens
    min_words = min(8, max_words)
    prompt_lengths = []
    answer_lengths = []
    for _ in range(64):
        prompt_lengths.append(generator.randint(min_words, max_words))
        answer_lengths.append(generator.randint(8, 64))
    texts = [" ".join(generator.choices(WORDS, k=num_words)) for num_words in prompt_lengths]
    return [TextRequest(Question(text), num_tokens) for text, num_tokens in zip(texts, answer_lengths)]


def _batches(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _medians(measure: Callable[[], dict[str, float]], num_runs: int) -> dict[str, float]:
    """Runs `measure` several times, and returns the median of each of its figures."""
    runs = [measure() for _ in range(num_runs)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _engine_times(engine: LLMEngine, rounds: Rounds, num_tokens: int) -> list[float]:
    """Returns the seconds from the start to each step that gave tokens, with preprocessing and from empty caches."""
    _reset_caches(engine)
    times = []
    start = time.perf_counter()
    for questions in rounds:
        ask(engine, questions, num_tokens)
        while engine.has_unfinished_requests:
            num_earlier_tokens = engine.output_processor.num_generated_tokens
            engine.step()
            if engine.output_processor.num_generated_tokens > num_earlier_tokens:
                times.append(time.perf_counter() - start)
    return times


def _peer_times(reference: Reference, rounds: Rounds, num_tokens: int) -> list[float]:
    """Returns the seconds from the start to each of transformers' steps, with preprocessing."""
    times = []
    start = time.perf_counter()

    def note_time(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter() - start)
        return logits

    for questions in rounds:
        reference.generate(reference.inputs(questions), num_tokens, logits_processor=[note_time])
    return times


def _time_step(engine: LLMEngine) -> float:
    questions = [Question(f"Count up from {number}.") for number in range(8)]
    times = _engine_times(engine, [questions], num_tokens=48)
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def _time_process(code: str, argument: str) -> float:
    """Returns the seconds from the start of a new Python process to the end of `code`."""
    program = f"import sys, time; argument = sys.argv[1]; {code}; print(time.time())"
    start = time.time()
    process = subprocess.run([sys.executable, "-P", "-c", program, argument], capture_output=True, text=True)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise UserError(f"a timed start failed: {last_line[-600:]}")
    return float(process.stdout.split()[-1]) - start


@contextmanager
def _recording_step_stats(engine: LLMEngine, details: dict[str, float]) -> Iterator[None]:
    """Puts the engine's own statistics of the steps inside the block into `details`."""
    steps_before = copy.copy(engine.core.step_stats)
    decoder_before = copy.copy(engine.core.executor.decoder_padding)
    encoder_before = copy.copy(engine.core.executor.encoder_padding)
    start = time.monotonic()
    yield
    seconds = time.monotonic() - start
    steps = _increase(steps_before, engine.core.step_stats)
    decoder = _increase(decoder_before, engine.core.executor.decoder_padding)
    encoder = _increase(encoder_before, engine.core.executor.encoder_padding)
    details["host_seconds_per_step"] = steps.host_seconds / steps.num_steps
    details["device_idle_share"] = steps.device_idle_seconds / seconds
    details["decoder_padding_share"] = decoder.wasted / decoder.rows
    if encoder.rows:
        details["encoder_padding_share"] = encoder.wasted / encoder.rows


def _increase(before: T, after: T) -> T:
    """Subtracts two records of counters, field by field."""
    increases = {name: value - getattr(before, name) for name, value in vars(after).items()}
    return type(after)(**increases)


def _reset_caches(engine: LLMEngine) -> None:
    engine.reset_prefix_cache()
    engine.reset_mm_cache()
