"""The engine's step. `EngineCore` knows only token ids: it schedules requests, runs the model and samples."""

import time
from collections.abc import Mapping

from precompile.compile import CompileGuard
from tpu_mm.engine.bootstrap import current_hosts
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.executor import StepFuture, start_runner
from tpu_mm.engine.output_processor import EngineCoreOutputs
from tpu_mm.engine.right_of_way import RightOfWay
from tpu_mm.engine.structured_output import Grammar, StructuredOutputManager
from tpu_mm.outputs import (
    AnswerError,
    ErrorCause,
)
from tpu_mm.request import EngineCoreRequest
from tpu_mm.scheduling.output import ModelRunnerOutput, SchedulerOutput, StepStats
from tpu_mm.scheduling.scheduler import Scheduler

LOGITS_NOT_FINITE = AnswerError(ErrorCause.LOGITS_NOT_FINITE, "the model's logits are not finite (NaN or infinity)")


class EngineCore:
    """The scheduler, the executor and structured output. One thread calls all of its methods."""

    def __init__(self, engine_config: EngineConfig, right_of_way: RightOfWay) -> None:
        hosts = current_hosts()
        self.executor = hosts.lead(engine_config) if hosts else start_runner(engine_config)
        self.scheduler = Scheduler(engine_config.limits)
        self.structured_output = StructuredOutputManager()
        self.in_flight: StepFuture | None = None  # the step that the device is running
        self.guard = CompileGuard(engine_config.config.check_recompilation)
        self.step_stats = StepStats()
        self._clock = StepClock(self.step_stats)
        self._right_of_way = right_of_way

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def add_request(self, request: EngineCoreRequest, grammar: Grammar | None = None) -> None:
        self.scheduler.add_request(request)
        if grammar:
            self.structured_output.add_request(request.request_id, grammar)

    def finish_request(self, request_id: str) -> None:
        """Ends a request wherever it is. One that has already ended is left alone."""
        self.scheduler.finish_request(request_id)
        self.structured_output.finish_request(request_id)

    def step(self) -> EngineCoreOutputs:
        """Starts the next step on the device, and returns the tokens of the step before it."""
        with self.guard, self._clock:
            previous = self.in_flight
            scheduler_output = self.scheduler.schedule()
            self.in_flight = self._execute_model(scheduler_output, previous)  # it runs while we handle `previous`
            outputs = self._update_from_output(previous)
            if scheduler_output and scheduler_output.constrained:
                # A grammar's bitmask follows from the token that has only just arrived.
                self.in_flight = self._sample_tokens(scheduler_output.constrained)
            return outputs

    def reset(self) -> None:
        """Drops every request and cache. A step that was cut short leaves the scheduler ahead of the device."""
        self.scheduler = Scheduler(self.scheduler.limits)
        self.in_flight = None
        self.structured_output.reset()
        self.executor.reset()

    def _execute_model(
        self, scheduler_output: SchedulerOutput | None, previous: StepFuture | None
    ) -> StepFuture | None:
        if scheduler_output is None:
            return None
        step = self.executor.execute_model(scheduler_output)
        if previous is None or previous.done():
            self._clock.count_device_idle(was_running=previous is not None)
        return step

    def _update_from_output(self, step: StepFuture | None) -> EngineCoreOutputs:
        """Waits for a step, and gives its tokens to the scheduler and the grammars."""
        model_output = self._wait_for_device(step)
        outputs = EngineCoreOutputs(step_time=self._clock.step_start, started=self.scheduler.started)
        if step is None:
            return outputs

        tokens = self.scheduler.update_from_output(model_output.token.tolist() if model_output else [])
        # The scheduler ends a request with "error" for one reason only.
        for request_id, finish_reason in tokens.finish_reasons.items():
            if finish_reason == "error":
                outputs.errors[request_id] = LOGITS_NOT_FINITE
        outputs.errors |= self.structured_output.accept_tokens(tokens)
        tokens.finish_reasons.update(dict.fromkeys(outputs.errors, "error"))
        for request_id in tokens.finish_reasons:
            self.finish_request(request_id)

        outputs.tokens = tokens
        outputs.model_output = model_output
        return outputs

    def _wait_for_device(self, step: StepFuture | None) -> ModelRunnerOutput | None:
        """Other threads have the interpreter meanwhile."""
        wait_start = time.monotonic()
        self._right_of_way.release()
        model_output = step.result() if step else None
        self._right_of_way.take()
        self._clock.count_device_wait(wait_start)
        return model_output

    def _sample_tokens(self, constrained: Mapping[int, str]) -> StepFuture:
        """Finishes the step in flight, which has run up to its sampling. A row whose bitmask is late sits it out."""
        assert self.in_flight
        wait_start = time.monotonic()
        bitmasks = self.structured_output.bitmasks(constrained, device_done=self.in_flight.done)
        self._clock.count_grammar_wait(wait_start)
        self.scheduler.defer_sampling(row for row, bitmask in bitmasks.items() if bitmask is None)
        return self.executor.sample_tokens(bitmasks)


class StepClock:
    """Times each step that runs within it, and adds the times to a `StepStats`."""

    def __init__(self, stats: StepStats) -> None:
        self.step_start = 0.0
        self._stats = stats
        self._wait_seconds = 0.0  # in this step
        self._last_busy = 0.0  # when the device was last known to have work

    def __enter__(self) -> None:
        self.step_start = time.monotonic()
        self._wait_seconds = 0.0

    def __exit__(self, *_: object) -> None:
        self._stats.add(time.monotonic() - self.step_start, self._wait_seconds)

    def count_device_idle(self, was_running: bool) -> None:
        """The device had nothing to do when this step reached it. Time with no request to run does not count."""
        idle_since = self._last_busy if was_running else self.step_start
        self._stats.device_idle_seconds += time.monotonic() - idle_since

    def count_device_wait(self, wait_start: float) -> None:
        self._last_busy = time.monotonic()
        self._wait_seconds += self._last_busy - wait_start

    def count_grammar_wait(self, wait_start: float) -> None:
        self._wait_seconds += time.monotonic() - wait_start
