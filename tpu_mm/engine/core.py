"""The step loop."""

import itertools
import random
import time
from collections.abc import Mapping

from precompile.compile import CompileGuard
from tpu_mm.engine.bootstrap import current_hosts
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.detokenizer import token_decoder
from tpu_mm.engine.executor import LeadStep, start_runner
from tpu_mm.engine.input_processor import ProcessedPoolingRequest, ProcessedRequest
from tpu_mm.engine.output_processor import EngineCoreOutputs, OutputProcessor, PoolingState, RequestState
from tpu_mm.engine.right_of_way import RightOfWay
from tpu_mm.engine.structured_output import StructuredOutputManager
from tpu_mm.outputs import AnyRequestOutput, ClassificationOutput, ClassificationRequestOutput, RequestOutput
from tpu_mm.request import EngineCoreRequest
from tpu_mm.runner.model_runner import PendingStep
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.output import ModelRunnerOutput, StepStats, StepTokens
from tpu_mm.scheduling.scheduler import Scheduler


class LLMEngine:
    def __init__(self, engine_config: EngineConfig) -> None:
        self.engine_config = engine_config
        self.preprocessor = engine_config.preprocessor  # a bad tokenizer or template is reported before the compile
        hosts = current_hosts()
        self.executor = hosts.lead(engine_config) if hosts else start_runner(engine_config)
        self.scheduler = Scheduler(engine_config.limits)
        self.guard = CompileGuard(engine_config.config.check_recompilation)
        self._running: PendingStep | LeadStep | None = None
        self.output_processor, self.step_stats, self.right_of_way, self._masks = (
            OutputProcessor(),
            StepStats(),
            RightOfWay(),
            StructuredOutputManager(),
        )
        self._queued = 0.0  # when the device was last known to have work
        self._spell = token_decoder(engine_config.checkpoint.tokenizer)
        self._numbers = itertools.count()
        self._seeds = random.Random(engine_config.config.seed)

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._running)

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add_request(self, admitted: ProcessedRequest, streamed: bool = True) -> RequestOutput:
        """The request's output, which the writer fills in. Unless it is streamed, its text may wait for its end."""
        (prompt, params, max_tokens, grammar), checkpoint = admitted, self.engine_config.checkpoint
        output = RequestOutput(str(next(self._numbers)), prompt.text, list(prompt.token_ids), [])
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        for index in range(params.n):
            name = f"{output.request_id}.{index}"
            request = EngineCoreRequest(name, prompt, params, seed + index, max_tokens, checkpoint.eos_token_ids)
            self.scheduler.add_request(request)
            self.output_processor.answers[name] = RequestState(
                request, output, checkpoint.tokenizer, self._spell, streamed
            )
            if grammar:
                self._masks.grammars[name] = grammar.copy()
        return output

    def add_pooling_request(self, admitted: ProcessedPoolingRequest) -> ClassificationRequestOutput:
        output = ClassificationRequestOutput(str(next(self._numbers)), ClassificationOutput([]), admitted.token_ids)
        name = f"{output.request_id}.0"
        self.scheduler.add_request(EngineCoreRequest(name, admitted.prompt, SamplingParams(), 0, 1))
        self.output_processor.answers[name] = PoolingState(
            output, admitted.params, self.engine_config.checkpoint.config
        )
        return output

    def abort_request(self, output: AnyRequestOutput) -> None:
        for index in range(len(output.outputs) if isinstance(output, RequestOutput) else 1):
            self._end(name := f"{output.request_id}.{index}")
            self.output_processor.answers.pop(name, None)

    def step(self) -> list[AnyRequestOutput]:
        """Advance and write, for a caller with few requests. Returns the outputs that have grown."""
        self.advance()
        return self.output_processor.write()

    def advance(self) -> None:
        """Start the next step, then collect the one before it, for the writer."""
        try:
            with self.guard:
                self._advance()
        except BaseException:
            self._reset()
            raise
        finally:
            if not self.has_unfinished_requests:
                self.right_of_way.release()

    def reset_prefix_cache(self) -> None:
        self.scheduler.kv_cache_manager.reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """Drop processed media and their embeddings."""
        self.scheduler.encoder_cache_manager.reset()
        self.engine_config.mm_processor.reset_cache()

    def _advance(self) -> None:
        began = time.monotonic()
        self.right_of_way.take()
        while self.output_processor.stopped:
            self._end(self.output_processor.stopped.popleft())
        plan = self.scheduler.schedule()
        previous, self._running = self._running, self.executor.execute_model(plan) if plan else None
        queued = time.monotonic()
        if plan and (not previous or previous.done()):
            self.step_stats.device_idle_seconds += queued - (self._queued if previous else began)
        self.right_of_way.release()
        sampled = previous.result() if previous else None
        self.right_of_way.take()
        self._queued = time.monotonic()
        waited = self._queued - queued
        drawn = self._collect(sampled) if previous else None
        if plan and plan.constrained:  # a mask follows from the token that has just arrived
            waited += self._sample(plan.constrained)
        self.output_processor.backlog.append(EngineCoreOutputs(began, self.scheduler.started, drawn, sampled))
        self.step_stats.add(time.monotonic() - began, waited)

    def _collect(self, sampled: ModelRunnerOutput | None) -> StepTokens:
        drawn = self.scheduler.update_from_output(sampled.token.tolist() if sampled else [])
        drawn.finish_reasons.update(dict.fromkeys(self._masks.follow(drawn), "error"))
        for name in drawn.finish_reasons:
            self._end(name)
        return drawn

    def _sample(self, constrained: Mapping[int, str]) -> float:
        """Finish the running step. Returns how long it waited for masks."""
        assert self._running
        start, masks = time.monotonic(), self._masks.wait(constrained, self._running.done)
        waited = time.monotonic() - start
        self.scheduler.defer_sampling(row for row, mask in masks.items() if mask is None)
        self._running = self.executor.sample_tokens(masks)
        return waited

    def _end(self, name: str) -> None:
        self.scheduler.finish_request(name)
        self._masks.grammars.pop(name, None)

    def _reset(self) -> None:
        """A step cut short, as by Ctrl-C, leaves the accounts ahead of the device. Drop every request and cache."""
        self.scheduler, self._running = Scheduler(self.scheduler.limits), None
        self.output_processor.answers.clear()
        self._masks.grammars.clear()
        self.executor.reset()
