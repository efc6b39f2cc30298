"""What /metrics reports: vLLM's series under vLLM's names, and ours."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tpu_mm.api.serving import RequestContext
from tpu_mm.engine.async_llm import CompletionDelta
from tpu_mm.engine.core import LLMEngine
from tpu_mm.engine.input_processor import ProcessedRequest

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to an answer's first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "request_time_per_output_token_seconds": "An answer's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to an answer's end.",
    "request_queue_time_seconds": "From a request's arrival to its first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "Tokens in a finished answer's prompt.",
    "request_generation_tokens": "Tokens in a finished answer.",
}


class Metrics:
    def __init__(self, engine: LLMEngine, model: str) -> None:
        self._engine, self._model, self.registry = engine, model, prometheus.CollectorRegistry()
        self._prompt_tokens = self._generated = 0
        self._finished = {"stop": 0, "length": 0, "error": 0}
        self._observe = {
            name: prometheus.Histogram(
                f"vllm:{name}", meaning, ["model_name"], registry=self.registry, buckets=_buckets(name)
            )
            .labels(model)
            .observe
            for name, meaning in HISTOGRAMS.items()
        }
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def watch(self, call: RequestContext, admitted: ProcessedRequest) -> Callable[[CompletionDelta], None]:
        observe, arrived, prompt = self._observe, call.arrived, len(admitted.prompt.token_ids)
        seen: dict[int, tuple[float, float, int]] = {}  # of each answer: the first and the latest time, and tokens

        def note(delta: CompletionDelta) -> None:
            first, latest, tokens = seen.get(delta.answer, (delta.time, delta.time, 0))
            for _ in range(len(delta.token_ids) - (not tokens)):  # tokens that come together share the wait
                observe["inter_token_latency_seconds"]((delta.time - latest) / len(delta.token_ids))
            if not tokens:
                self._prompt_tokens += prompt
                observe["time_to_first_token_seconds"](first - arrived)
            self._generated += len(delta.token_ids)
            seen[delta.answer] = first, delta.time, (tokens := tokens + len(delta.token_ids))
            if delta.finish_reason:
                self._finished[delta.finish_reason] += 1
                observe["e2e_request_latency_seconds"](delta.time - arrived)
                observe["request_queue_time_seconds"](delta.scheduled - arrived)
                observe["request_prefill_time_seconds"](first - delta.scheduled)
                observe["request_decode_time_seconds"](delta.time - first)
                observe["request_time_per_output_token_seconds"]((delta.time - first) / max(tokens - 1, 1))
                observe["request_prompt_tokens"](prompt)
                observe["request_generation_tokens"](tokens)

        return note

    def collect(self) -> Iterator[Metric]:
        """The engine's totals are plain numbers, so reading them never waits for a step."""
        engine, scheduler = self._engine, self._engine.scheduler
        prefixes, items, processed = (
            scheduler.prefix_cache_stats,
            scheduler.encoder_cache_stats,
            engine.engine_config.mm_processor.cache.hits,
        )
        decoder, encoder = engine.executor.decoder_padding, engine.executor.encoder_padding
        used = 1 - scheduler.kv_cache_manager.num_free_pages / scheduler.limits.num_kv_pages
        gauges = [
            ("vllm:num_requests_running", "Answers that have a slot.", len(scheduler.running)),
            ("vllm:num_requests_waiting", "Answers that wait for one.", len(scheduler.waiting)),
            ("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", used),
            ("vllm:gpu_cache_usage_perc", "The same, under vLLM's older name.", used),
        ]
        counters = [
            ("vllm:prompt_tokens", "Prompt tokens of the answers that have begun.", self._prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", self._generated),
            ("vllm:num_preemptions", "Answers that lost their pages to older ones.", scheduler.num_preemptions),
            ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", prefixes.queries),
            ("vllm:prefix_cache_hits", "Those that it had.", prefixes.hits),
            ("vllm:mm_cache_queries", "Items looked up among the processed media.", processed.queries),
            ("vllm:mm_cache_hits", "Those that were there.", processed.hits),
            ("tpu_mm:encoder_cache_queries", "Items whose embeddings a prefill needed.", items.queries),
            ("tpu_mm:encoder_cache_hits", "Those that the embedding pool had.", items.hits),
            ("tpu_mm:compiles_after_warmup", "Graphs compiled while serving. It should be 0.", engine.guard.count),
            ("tpu_mm:decoder_tokens", "Tokens in the decoder's buckets that have run.", decoder.rows),
            ("tpu_mm:decoder_padding_tokens", "Those that were padding.", decoder.wasted),
            ("tpu_mm:encoder_tokens", "Tokens in the encoders' buckets that have run.", encoder.rows),
            ("tpu_mm:encoder_padding_tokens", "Those that were padding.", encoder.wasted),
            ("tpu_mm:steps", "Turns of the step loop.", engine.step_stats.num_steps),
            ("tpu_mm:step_host_seconds", "Their time, less the waits for the device.", engine.step_stats.host_seconds),
            ("tpu_mm:step_wait_seconds", "Those waits.", engine.step_stats.wait_seconds),
            (
                "tpu_mm:device_idle_seconds",
                "The most that the device waited for the host.",
                engine.step_stats.device_idle_seconds,
            ),
        ]
        for family, listed in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, meaning, value in listed:
                (metric := family(name, meaning, labels=["model_name"])).add_metric([self._model], value)
                yield metric
        ends = CounterMetricFamily(
            "vllm:request_success", "Finished answers.", labels=["model_name", "finished_reason"]
        )
        for reason, count in self._finished.items():
            ends.add_metric([self._model, reason], count)
        yield ends


def _buckets(name: str) -> list[float]:
    return [round(edge, 6) for edge in (SECONDS if name.endswith("seconds") else TOKENS)]
