"""Structured output: grammars by llguidance, and their bitmasks of the tokens that may come next.

A step does not wait for a slow grammar: its request sits the step out, and the others go on.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from

from tpu_mm.engine.json_schema import for_llguidance
from tpu_mm.errors import RequestError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.sampling_params import StructuredOutputsParams
from tpu_mm.scheduling.output import StepTokens

# Where white space is free, a model can write it until max_tokens.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """How far one answer has come in its form."""

    def __init__(self, matcher: LLMatcher, allowed: np.ndarray) -> None:
        self._matcher = matcher
        self.allowed: np.ndarray | None = allowed  # a bit for each token, as the sampler takes them; None until known
        self.broken = False  # the parser has passed its limits on work, so no token is known to be right

    def copy(self) -> "Grammar":
        assert self.allowed is not None
        return Grammar(self._matcher.deep_copy(), self.allowed)

    def accept(self, token: int) -> None:
        """Find what may follow it. llguidance lets other threads run meanwhile."""
        self._matcher.consume_token(token)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), "<u4")
        self.broken, self.allowed = self._matcher.is_error(), allowed


class Grammars:
    def __init__(self, checkpoint: Checkpoint, vocab: int) -> None:
        self._checkpoint, self._vocab = checkpoint, vocab
        self._lock, self._tokens = threading.Lock(), list[LLTokenizer]()

    def tokens(self) -> LLTokenizer:
        """Each token's bytes. On demand, since it takes a second or two for a large vocabulary."""
        with self._lock:
            if not self._tokens:
                self._tokens.append(self._read_tokens())
            return self._tokens[0]

    def start(self, form: StructuredOutputsParams) -> Grammar:
        tokens = self.tokens()
        try:
            matcher = LLMatcher(tokens, _source(form), log_level=0)
            allowed = np.frombuffer(matcher.compute_bitmask(), "<u4")  # some faults show only now
            fault = matcher.get_error().partition("<state>")[0]  # the rest is a dump of the parser
        except (TypeError, ValueError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise RequestError(f"the schema, regex or choice for structured output cannot be used: {fault[:300]}")
        return Grammar(matcher, allowed)

    def _read_tokens(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        tokenizer, ends = self._checkpoint.tokenizer, sorted(self._checkpoint.eos_token_ids)
        try:
            return from_tokenizer(tokenizer, max(self._vocab, len(tokenizer)), ends)
        except (TypeError, ValueError) as error:
            raise RequestError(f"structured output cannot read this model's tokenizer: {error}") from error


def _source(form: StructuredOutputsParams) -> str:
    if form.regex is not None:
        return grammar_from("regex", form.regex)
    if form.choice is not None:
        # As one terminal. As a rule's alternatives, a few thousand would pass the parser's limits.
        return grammar_from(
            "lark", "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(x, ensure_ascii=False) for x in form.choice)
        )
    schema = {"type": "object"} if form.json is None else form.json
    text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    return LLMatcher.grammar_from_json_schema(json.dumps(for_llguidance(json.loads(text))), defaults=ONE_LINE)


THREADS = 4
# Sitting out costs a request a whole step, and a long wait leaves no time to queue the next one.
LEAST_WAIT, SHARE_OF_A_STEP = 1e-3, 0.25
POLL_SECONDS = 1e-4


class StructuredOutputManager:
    def __init__(self) -> None:
        self.grammars: dict[str, Grammar] = {}  # by request
        self._last_wait = 0.0  # when it began
        self._due: deque[tuple[Grammar, int]] = deque()
        self._threads, self._jobs = ThreadPoolExecutor(THREADS, "tpu-mm grammar"), list[Future[None]]()

    def follow(self, drawn: StepTokens) -> list[str]:
        """Start on the masks after these tokens. Returns the requests whose grammar has broken."""
        broken = []
        for name, token in zip(drawn.request_ids, drawn.token_ids) if self.grammars else ():
            if name and (grammar := self.grammars.get(name)):
                if grammar.broken:
                    broken.append(name)
                elif name not in drawn.finish_reasons:
                    grammar.allowed = None
                    self._due.append((grammar, token))
        self._jobs += [self._threads.submit(self._work) for _ in range(min(len(self._due), THREADS))]
        return broken

    def wait(self, constrained: Mapping[int, str], device_done: Callable[[], bool]) -> dict[int, np.ndarray | None]:
        """Each row's mask, or None if it is not known in time."""
        grammars = {row: self.grammars[name] for row, name in constrained.items() if name in self.grammars}
        start = time.monotonic()
        longest, self._last_wait = SHARE_OF_A_STEP * (start - self._last_wait), start
        while any(each.allowed is None for each in grammars.values()):
            if (waited := time.monotonic() - start) > LEAST_WAIT and (waited > longest or device_done()):
                break
            time.sleep(POLL_SECONDS)
        for job in [job for job in self._jobs if job.done()]:
            self._jobs.remove(job)
            job.result()  # a thread's error shows only here
        return {row: each.allowed for row, each in grammars.items()}

    def _work(self) -> None:
        with suppress(IndexError):  # none is left
            while True:
                grammar, token = self._due.popleft()
                grammar.accept(token)
