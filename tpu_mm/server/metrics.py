"""What /metrics reports: vLLM's series under vLLM's names, and ours."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tpu_mm.engine.async_llm import RequestStats
from tpu_mm.engine.llm_engine import LLMEngine
from tpu_mm.outputs import CompletionDelta

SECONDS_BUCKETS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]
TOKENS_BUCKETS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


@dataclass(slots=True)
class AnswerTimes:
    """Of an answer that has begun."""

    first_token_time: float
    last_token_time: float
    num_tokens: int = 0


class Metrics:
    def __init__(self, engine: LLMEngine, model_name: str) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._engine = engine
        self._model_name = model_name
        self._num_prompt_tokens = 0
        self._num_generated_tokens = 0
        self._num_finished = {"stop": 0, "length": 0, "error": 0}

        seconds = partial(self._histogram, buckets=SECONDS_BUCKETS)
        tokens = partial(self._histogram, buckets=TOKENS_BUCKETS)
        self._time_to_first_token = seconds(
            "vllm:time_to_first_token_seconds", "From a request's arrival to an answer's first token."
        )
        self._inter_token_latency = seconds("vllm:inter_token_latency_seconds", "Between two tokens of an answer.")
        self._time_per_output_token = seconds(
            "vllm:request_time_per_output_token_seconds", "An answer's mean time between tokens."
        )
        self._e2e_latency = seconds("vllm:e2e_request_latency_seconds", "From a request's arrival to an answer's end.")
        self._queue_time = seconds("vllm:request_queue_time_seconds", "From a request's arrival to its first step.")
        self._prefill_time = seconds("vllm:request_prefill_time_seconds", "From the first step to the first token.")
        self._decode_time = seconds("vllm:request_decode_time_seconds", "From the first token to the last.")
        self._prompt_tokens = tokens("vllm:request_prompt_tokens", "Tokens in a finished answer's prompt.")
        self._generation_tokens = tokens("vllm:request_generation_tokens", "Tokens in a finished answer.")

        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def watch(self, stats: RequestStats) -> Callable[[CompletionDelta], None]:
        """Returns the function that records a new request's deltas."""
        answers: dict[int, AnswerTimes] = {}
        return partial(self._record_delta, stats, answers)

    def collect(self) -> Iterator[Metric]:
        """Prometheus calls it at each scrape. The engine's totals are plain numbers, so it never waits for a step."""
        yield from self._request_metrics()
        yield from self._cache_metrics()
        yield from self._step_metrics()

    def _record_delta(self, stats: RequestStats, answers: dict[int, AnswerTimes], delta: CompletionDelta) -> None:
        now = stats.output_time
        num_new_tokens = len(delta.token_ids)
        num_gaps = num_new_tokens
        answer = answers.get(delta.index)
        if answer is None:
            answer = AnswerTimes(first_token_time=now, last_token_time=now)
            answers[delta.index] = answer
            self._num_prompt_tokens += stats.num_prompt_tokens
            self._time_to_first_token.observe(now - stats.arrival_time)
            num_gaps -= 1

        gap_seconds = (now - answer.last_token_time) / num_new_tokens  # tokens that come together share the wait
        for _ in range(num_gaps):
            self._inter_token_latency.observe(gap_seconds)
        answer.last_token_time = now
        answer.num_tokens += num_new_tokens
        self._num_generated_tokens += num_new_tokens
        if delta.finish_reason:
            self._record_finished(stats, answer, delta.finish_reason)

    def _record_finished(self, stats: RequestStats, answer: AnswerTimes, finish_reason: str) -> None:
        decode_seconds = answer.last_token_time - answer.first_token_time
        self._num_finished[finish_reason] += 1
        self._e2e_latency.observe(answer.last_token_time - stats.arrival_time)
        self._queue_time.observe(stats.scheduled_time - stats.arrival_time)
        self._prefill_time.observe(answer.first_token_time - stats.scheduled_time)
        self._decode_time.observe(decode_seconds)
        self._time_per_output_token.observe(decode_seconds / max(answer.num_tokens - 1, 1))
        self._prompt_tokens.observe(stats.num_prompt_tokens)
        self._generation_tokens.observe(answer.num_tokens)

    def _request_metrics(self) -> Iterator[Metric]:
        scheduler = self._engine.core.scheduler
        counter = self._counter
        yield self._gauge("vllm:num_requests_running", "Answers that have a slot.", len(scheduler.running))
        yield self._gauge("vllm:num_requests_waiting", "Answers that wait for a slot.", len(scheduler.waiting))
        yield counter("vllm:prompt_tokens", "Prompt tokens of the answers that have begun.", self._num_prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", self._num_generated_tokens)
        yield counter("vllm:num_preemptions", "Answers that lost their pages to older ones.", scheduler.num_preemptions)

        finished = CounterMetricFamily(
            "vllm:request_success", "Finished answers.", labels=["model_name", "finished_reason"]
        )
        for finish_reason, count in self._num_finished.items():
            finished.add_metric([self._model_name, finish_reason], count)
        yield finished

    def _cache_metrics(self) -> Iterator[Metric]:
        scheduler = self._engine.core.scheduler
        kv_usage = 1 - scheduler.kv_cache_manager.num_free_pages / scheduler.limits.num_kv_pages
        yield self._gauge("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", kv_usage)
        yield self._gauge("vllm:gpu_cache_usage_perc", "The same, under vLLM's older name.", kv_usage)

        counter = self._counter
        prefix_cache = scheduler.prefix_cache_stats
        yield counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", prefix_cache.queries)
        yield counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", prefix_cache.hits)
        mm_cache = self._engine.engine_config.mm_processor.cache.stats
        yield counter("vllm:mm_cache_queries", "Items looked up among the processed media.", mm_cache.queries)
        yield counter("vllm:mm_cache_hits", "Items found among the processed media.", mm_cache.hits)
        encoder_cache = scheduler.encoder_cache_stats
        yield counter("tpu_mm:encoder_cache_queries", "Items whose embeddings a prefill needed.", encoder_cache.queries)
        yield counter("tpu_mm:encoder_cache_hits", "Items found in the encoder cache.", encoder_cache.hits)

    def _step_metrics(self) -> Iterator[Metric]:
        core = self._engine.core
        counter = self._counter
        yield counter(
            "tpu_mm:compiles_after_warmup", "Graphs compiled while serving. It should be 0.", core.guard.count
        )

        decoder = core.executor.decoder_padding
        yield counter("tpu_mm:decoder_tokens", "Tokens in the decoder's buckets that have run.", decoder.rows)
        yield counter("tpu_mm:decoder_padding_tokens", "The decoder's tokens that were padding.", decoder.wasted)
        encoder = core.executor.encoder_padding
        yield counter("tpu_mm:encoder_tokens", "Tokens in the encoders' buckets that have run.", encoder.rows)
        yield counter("tpu_mm:encoder_padding_tokens", "The encoders' tokens that were padding.", encoder.wasted)

        steps = core.step_stats
        yield counter("tpu_mm:steps", "Steps of the engine.", steps.num_steps)
        yield counter("tpu_mm:step_host_seconds", "The steps' time, less their waits.", steps.host_seconds)
        yield counter("tpu_mm:step_wait_seconds", "The steps' waits for the device or a grammar.", steps.wait_seconds)
        yield counter(
            "tpu_mm:device_idle_seconds", "The most that the device waited for the host.", steps.device_idle_seconds
        )

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> prometheus.Histogram:
        histogram = prometheus.Histogram(name, meaning, ["model_name"], registry=self.registry, buckets=buckets)
        return histogram.labels(self._model_name)

    def _gauge(self, name: str, meaning: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, meaning, labels=["model_name"])
        gauge.add_metric([self._model_name], value)
        return gauge

    def _counter(self, name: str, meaning: str, value: float) -> Metric:
        counter = CounterMetricFamily(name, meaning, labels=["model_name"])
        counter.add_metric([self._model_name], value)
        return counter
