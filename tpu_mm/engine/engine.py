"""The step loop."""

import itertools
import random
from collections.abc import Mapping

import numpy as np

from precompile.guard import CompileGuard
from tpu_mm.engine.admission import Admitted, ToClassify
from tpu_mm.engine.answer import Answer
from tpu_mm.engine.setup import Setup
from tpu_mm.engine.start import start_runner
from tpu_mm.engine.together import current_slice
from tpu_mm.engine.verdict import Verdict
from tpu_mm.hosts.relay import LeadStep
from tpu_mm.records.outputs import ClassificationOutput, ClassificationRequestOutput, Output, RequestOutput
from tpu_mm.records.plan import Result
from tpu_mm.records.request import Request
from tpu_mm.records.sampling_params import SamplingParams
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
        self._answers: dict[str, Answer | Verdict] = {}
        self._numbers = itertools.count()
        self._seeds = random.Random(setup.config.seed)

    @property
    def busy(self) -> bool:
        return bool(self._answers or self._running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def add(self, admitted: Admitted) -> RequestOutput:
        """The request's output, which later steps fill in."""
        (prompt, params, max_tokens, grammar), checkpoint = admitted, self.setup.checkpoint
        output = RequestOutput(str(next(self._numbers)), prompt.text, list(prompt.token_ids), [])
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        for index in range(params.n):
            name = f"{output.request_id}.{index}"
            request = Request(name, prompt, params, seed + index, max_tokens, checkpoint.eos_token_ids)
            self.scheduler.add(request)
            self._answers[name] = Answer(request, output, checkpoint.tokenizer, grammar and grammar.copy())
        return output

    def add_to_classify(self, admitted: ToClassify) -> ClassificationRequestOutput:
        output = ClassificationRequestOutput(str(next(self._numbers)), ClassificationOutput([]), admitted.token_ids)
        name = f"{output.request_id}.0"
        self.scheduler.add(Request(name, admitted.prompt, SamplingParams(), 0, 1))
        self._answers[name] = Verdict(output, admitted.params, self.setup.checkpoint.config)
        return output

    def abort(self, output: Output) -> None:
        for index in range(len(output.outputs) if isinstance(output, RequestOutput) else 1):
            self._end(f"{output.request_id}.{index}")

    def step(self) -> list[Output]:
        """Start the next step, then collect the one before it. Returns an output for each token that arrived."""
        try:
            with self.guard:
                plan = self.scheduler.plan()
                previous, self._running = self._running, self.runner.start(plan) if plan else None
                outputs = self._collect(previous.result()) if previous else []
                if plan and plan.constrained:  # a mask follows from the token that has just arrived
                    self._running = self.runner.sample(self._masks(plan.constrained))
                return outputs
        except BaseException:
            self._reset()
            raise

    def forget_prefixes(self) -> None:
        self.scheduler.kv.forget()

    def forget_media(self) -> None:
        """Drop processed media and their embeddings."""
        self.scheduler.pool.forget()
        self.setup.media.forget()

    def _collect(self, sampled: Result | None) -> list[Output]:
        outputs: list[Output] = []
        for token in self.scheduler.update(sampled.token.tolist() if sampled else []):
            assert sampled
            answer = self._answers[token.request_id]
            answer.add(token, sampled)
            if answer.done:
                self._end(token.request_id)
            outputs.append(answer.parent)
        return outputs

    def _masks(self, constrained: Mapping[int, str]) -> dict[int, np.ndarray]:
        answers = {row: self._answers.get(name) for row, name in constrained.items()}
        return {row: x.grammar.allowed() for row, x in answers.items() if isinstance(x, Answer) and x.grammar}

    def _end(self, name: str) -> None:
        self.scheduler.remove(name)
        self._answers.pop(name, None)

    def _reset(self) -> None:
        """A step cut short, as by Ctrl-C, leaves the accounts ahead of the device. Drop every request and cache."""
        self.scheduler, self._running = Scheduler(self.scheduler.limits), None
        self._answers.clear()
        self.runner.reset()
