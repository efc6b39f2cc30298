"""Structured output: grammars by llguidance, and their bitmasks of the tokens that may come next.

A step waits only briefly for a slow grammar. After that its request sits the step out, and the others go on.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, grammar_from

from tpu_mm.engine.json_schema import for_llguidance
from tpu_mm.errors import RequestError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.outputs import AnswerError, ErrorCause, report_exception
from tpu_mm.sampling_params import StructuredOutputsParams
from tpu_mm.scheduling.output import StepTokens

# JSON is written on one line. Where white space is free, a model can write it until max_tokens.
ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

NUM_THREADS = 4
# Sitting out costs a request a whole step, but a long wait leaves no time to queue the next step.
MIN_WAIT_SECONDS = 1e-3
MAX_SHARE_OF_A_STEP = 0.25
POLL_SECONDS = 1e-4

TOO_COMPLEX = AnswerError(
    ErrorCause.GRAMMAR_LIMITS,
    "structured output failed in the middle of the answer: the schema or regex is too complex; simplify it",
)


class Grammar:
    """How far one answer has come in its schema, regex or choice."""

    def __init__(self, matcher: LLMatcher, allowed: np.ndarray) -> None:
        self._matcher = matcher
        self.allowed = allowed  # the bitmask for the next token: a bit for each token id, as the sampler takes them
        self.broken = False  # the parser has passed its limits on work, so no token is known to be right

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.allowed)

    def accept(self, token: int) -> None:
        """Finds the tokens that may follow this one. llguidance lets other threads run meanwhile."""
        self._matcher.consume_token(token)
        self.allowed = _compute_bitmask(self._matcher)
        self.broken = self._matcher.is_error()


class Grammars:
    """Compiles requests' grammars for one model's tokenizer."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def tokenizer(self) -> LLTokenizer:
        """llguidance's, which knows each token's bytes. On demand, since a large vocabulary takes a second or two."""
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._convert_tokenizer()
            return self._tokenizer

    def start(self, params: StructuredOutputsParams) -> Grammar:
        """The grammar at the start of an answer."""
        tokenizer = self.tokenizer()
        try:
            matcher = LLMatcher(tokenizer, _grammar_source(params), log_level=0)
            allowed = _compute_bitmask(matcher)  # some faults show only now
            fault = matcher.get_error().partition("<state>")[0]  # the rest is a dump of the parser
        except (TypeError, ValueError, RecursionError) as error:
            fault = str(error)
        if fault:
            raise RequestError(f"the schema, regex or choice for structured output cannot be used: {fault[:300]}")
        return Grammar(matcher, allowed)

    def _convert_tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        tokenizer = self._checkpoint.tokenizer
        eos_token_ids = sorted(self._checkpoint.eos_token_ids)
        try:
            return from_tokenizer(tokenizer, max(self._vocab_size, len(tokenizer)), eos_token_ids)
        except (TypeError, ValueError) as error:
            raise RequestError(f"structured output cannot read this model's tokenizer: {error}") from error


def _compute_bitmask(matcher: LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_bitmask(), "<u4")


def _grammar_source(params: StructuredOutputsParams) -> str:
    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        # The choices are one terminal. As a rule's alternatives, a few thousand would pass the parser's limits.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
        return grammar_from("lark", f"start: CHOICE\nCHOICE: {choices}")
    schema = {"type": "object"} if params.json is None else params.json
    schema_text = schema if isinstance(schema, str) else json.dumps(dict(schema))
    adapted = for_llguidance(json.loads(schema_text))
    return LLMatcher.grammar_from_json_schema(json.dumps(adapted), defaults=ONE_LINE)


class StructuredOutputRequest:
    """One answer's own copy of a grammar.

    When the grammar fails, the answer samples one more token, and that token ends it with "error".
    """

    def __init__(self, grammar: Grammar) -> None:
        self.bitmask: np.ndarray | None = grammar.allowed  # None while a thread works on it
        self.error: AnswerError | None = None
        self._last_bitmask = grammar.allowed
        try:
            self._grammar = grammar.copy()
        except Exception as exception:
            self.error = report_exception("the grammar", exception)

    def accept(self, token_id: int) -> None:
        """It runs on one of the manager's threads, and never raises."""
        try:
            self._grammar.accept(token_id)
            self._last_bitmask = self._grammar.allowed
            if self._grammar.broken:
                self.error = TOO_COMPLEX
        except BaseException as exception:  # a panic in llguidance's Rust code is no Exception
            self.error = report_exception("the grammar", exception)
        self.bitmask = self._last_bitmask  # last, since it lets the stepping thread go on


class NewToken(NamedTuple):
    request: StructuredOutputRequest
    token_id: int


class StructuredOutputManager:
    """Works out the running requests' bitmasks on a few threads, while the device runs."""

    def __init__(self) -> None:
        self._requests: dict[str, StructuredOutputRequest] = {}
        self._new_tokens: deque[NewToken] = deque()  # waiting for a thread
        self._threads = ThreadPoolExecutor(NUM_THREADS, "tpu-mm grammar")
        self._last_wait_start = 0.0

    def add_request(self, request_id: str, grammar: Grammar) -> None:
        self._requests[request_id] = StructuredOutputRequest(grammar)

    def finish_request(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def reset(self) -> None:
        self._requests.clear()

    def accept_tokens(self, tokens: StepTokens) -> dict[str, AnswerError]:
        """Starts on the bitmasks that follow these tokens. Returns the requests whose grammar has failed, and why."""
        errors: dict[str, AnswerError] = {}
        if not self._requests:
            return errors
        for request_id, token_id in zip(tokens.request_ids, tokens.token_ids):
            if request_id is None or request_id not in self._requests:
                continue
            request = self._requests[request_id]
            if request.error:
                errors[request_id] = request.error
            elif request_id not in tokens.finish_reasons:
                request.bitmask = None
                self._new_tokens.append(NewToken(request, token_id))
        for _ in range(min(len(self._new_tokens), NUM_THREADS)):
            self._threads.submit(self._accept_new_tokens)
        return errors

    def bitmasks(self, constrained: Mapping[int, str], device_done: Callable[[], bool]) -> dict[int, np.ndarray | None]:
        """Each constrained row's bitmask, or None if it is not known in time."""
        requests = {
            row: self._requests[request_id] for row, request_id in constrained.items() if request_id in self._requests
        }
        wait_start = time.monotonic()
        step_seconds = wait_start - self._last_wait_start
        self._last_wait_start = wait_start
        while any(request.bitmask is None for request in requests.values()):
            waited = time.monotonic() - wait_start
            if waited > MIN_WAIT_SECONDS and (waited > MAX_SHARE_OF_A_STEP * step_seconds or device_done()):
                break
            time.sleep(POLL_SECONDS)
        return {row: request.bitmask for row, request in requests.items()}

    def _accept_new_tokens(self) -> None:
        while True:
            try:
                new_token = self._new_tokens.popleft()
            except IndexError:  # none is left
                return
            new_token.request.accept(new_token.token_id)
