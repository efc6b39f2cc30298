"""The step loop."""

import itertools
import random
import time
from collections.abc import Mapping

from precompile.guard import CompileGuard
from tpu_mm.engine.admission import Admitted, ToClassify
from tpu_mm.engine.answer import Answer
from tpu_mm.engine.detokenizer import token_speller
from tpu_mm.engine.masks import Masks
from tpu_mm.engine.right_of_way import RightOfWay
from tpu_mm.engine.setup import Setup
from tpu_mm.engine.start import start_runner
from tpu_mm.engine.together import current_slice
from tpu_mm.engine.verdict import Verdict
from tpu_mm.engine.writer import News, Writer
from tpu_mm.hosts.relay import LeadStep
from tpu_mm.records.outputs import ClassificationOutput, ClassificationRequestOutput, Output, RequestOutput
from tpu_mm.records.plan import Drawn, Result
from tpu_mm.records.request import Request
from tpu_mm.records.sampling_params import SamplingParams
from tpu_mm.records.tally import Pace
from tpu_mm.runner.runner import Step
from tpu_mm.scheduling.scheduler import Scheduler


class Engine:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.prompts = setup.prompts  # a bad tokenizer or template is reported before the compile
        hosts = current_slice()
        self.runner = hosts.lead(setup) if hosts else start_runner(setup)
        self.scheduler = Scheduler(setup.limits)
        self.guard = CompileGuard(setup.config.check_recompilation)
        self._running: Step | LeadStep | None = None
        self.writer, self.pace, self.way, self._masks = Writer(), Pace(), RightOfWay(), Masks()
        self._queued = 0.0  # when the device was last known to have work
        self._spell = token_speller(setup.checkpoint.tokenizer)
        self._numbers = itertools.count()
        self._seeds = random.Random(setup.config.seed)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add(self, admitted: Admitted, streamed: bool = True) -> RequestOutput:
        """The request's output, which the writer fills in. Unless it is streamed, its text may wait for its end."""
        (prompt, params, max_tokens, grammar), checkpoint = admitted, self.setup.checkpoint
        output = RequestOutput(str(next(self._numbers)), prompt.text, list(prompt.token_ids), [])
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        for index in range(params.n):
            name = f"{output.request_id}.{index}"
            request = Request(name, prompt, params, seed + index, max_tokens, checkpoint.eos_token_ids)
            self.scheduler.add(request)
            self.writer.answers[name] = Answer(request, output, checkpoint.tokenizer, self._spell, streamed)
            if grammar:
                self._masks.grammars[name] = grammar.copy()
        return output

    def add_to_classify(self, admitted: ToClassify) -> ClassificationRequestOutput:
        output = ClassificationRequestOutput(str(next(self._numbers)), ClassificationOutput([]), admitted.token_ids)
        name = f"{output.request_id}.0"
        self.scheduler.add(Request(name, admitted.prompt, SamplingParams(), 0, 1))
        self.writer.answers[name] = Verdict(output, admitted.params, self.setup.checkpoint.config)
        return output

    def abort(self, output: Output) -> None:
        for index in range(len(output.outputs) if isinstance(output, RequestOutput) else 1):
            self._end(name := f"{output.request_id}.{index}")
            self.writer.answers.pop(name, None)

    def step(self) -> list[Output]:
        """Advance and write, for a caller with few requests. Returns the outputs that have grown."""
        self.advance()
        return self.writer.write()

    def advance(self) -> None:
        """Start the next step, then collect the one before it, for the writer."""
        try:
            with self.guard:
                self._advance()
        except BaseException:
            self._reset()
            raise
        finally:
            if not self.busy:
                self.way.release()

    def forget_prefixes(self) -> None:
        self.scheduler.kv.forget()

    def forget_media(self) -> None:
        """Drop processed media and their embeddings."""
        self.scheduler.pool.forget()
        self.setup.media.forget()

    def _advance(self) -> None:
        began = time.monotonic()
        self.way.take()
        while self.writer.stopped:
            self._end(self.writer.stopped.popleft())
        plan = self.scheduler.plan()
        previous, self._running = self._running, self.runner.start(plan) if plan else None
        queued = time.monotonic()
        if plan and (not previous or previous.done()):
            self.pace.device_idle += queued - (self._queued if previous else began)
        self.way.release()
        sampled = previous.result() if previous else None
        self.way.take()
        self._queued = time.monotonic()
        waited = self._queued - queued
        drawn = self._collect(sampled) if previous else None
        if plan and plan.constrained:  # a mask follows from the token that has just arrived
            waited += self._sample(plan.constrained)
        self.writer.backlog.append(News(began, self.scheduler.started, drawn, sampled))
        self.pace.add(time.monotonic() - began, waited)

    def _collect(self, sampled: Result | None) -> Drawn:
        drawn = self.scheduler.update(sampled.token.tolist() if sampled else [])
        drawn.ends.update(dict.fromkeys(self._masks.follow(drawn), "error"))
        for name in drawn.ends:
            self._end(name)
        return drawn

    def _sample(self, constrained: Mapping[int, str]) -> float:
        """Finish the running step. Returns how long it waited for masks."""
        assert self._running
        start, masks = time.monotonic(), self._masks.wait(constrained, self._running.done)
        waited = time.monotonic() - start
        self.scheduler.put_off(row for row, mask in masks.items() if mask is None)
        self._running = self.runner.sample(masks)
        return waited

    def _end(self, name: str) -> None:
        self.scheduler.remove(name)
        self._masks.grammars.pop(name, None)

    def _reset(self) -> None:
        """A step cut short, as by Ctrl-C, leaves the accounts ahead of the device. Drop every request and cache."""
        self.scheduler, self._running = Scheduler(self.scheduler.limits), None
        self.writer.answers.clear()
        self._masks.grammars.clear()
        self.runner.reset()
