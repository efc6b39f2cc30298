"""Checks a request's schema, regex or choice before it runs. A worker process compiles it, under a deadline."""

import hashlib
import json
import threading
from contextlib import closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from cachetools import LRUCache
from llguidance import LLTokenizer

from tpu_mm.engine import grammar_worker
from tpu_mm.engine.grammar_worker import Compiled, TokenizerSpec
from tpu_mm.engine.input_pool import Job
from tpu_mm.engine.workers import WorkerFactory
from tpu_mm.errors import GrammarError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.process import Priority
from tpu_mm.sampling_params import StructuredOutputsParams

MAX_CACHED_GRAMMARS = 256
REFUSAL = "the schema, regex or choice for structured output cannot be used"


@dataclass(frozen=True, eq=False)
class Grammar:
    """A grammar that is known to compile."""

    key: bytes  # a hash of it and of its client's cache salt
    params: StructuredOutputsParams  # with any schema as text
    first_bitmask: np.ndarray  # a bit for each token id, as the sampler takes them


class Grammars:
    """For one model's tokenizer. Nothing is loaded until a request has a grammar, or `start_workers` is called."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, deadline_seconds: int) -> None:
        self.deadline_seconds = deadline_seconds
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._workers: WorkerFactory | None = None
        self._first_bitmasks: LRUCache[bytes, np.ndarray] = LRUCache(MAX_CACHED_GRAMMARS)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        try:
            return self._tokenizer_spec.build()
        except ValueError as error:
            raise GrammarError(f"structured output cannot read this model's tokenizer: {error}") from error

    @property
    def workers(self) -> WorkerFactory:
        with self._lock:
            if self._workers is None:
                _ = self.tokenizer  # if that fails, only the requests that have a grammar do
                load = partial(grammar_worker.load, self._tokenizer_spec)
                self._workers = WorkerFactory("grammar", load, self.deadline_seconds)
            return self._workers

    @property
    def failure(self) -> str | None:
        return self._workers.failure if self._workers else None

    def start_workers(self) -> None:
        """So that no request waits for them to load."""
        with suppress(GrammarError):
            _ = self.workers

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def check(self, params: StructuredOutputsParams, cache_salt: str = "", job: Job | None = None) -> Grammar:
        try:
            if not isinstance(params.json, str | None):
                params = replace(params, json=json.dumps(dict(params.json)))
            key = hashlib.sha256(json.dumps([cache_salt, vars(params)]).encode()).digest()
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError(f"{REFUSAL}: {str(error)[:300]}") from error
        with self._lock:
            first_bitmask = self._first_bitmasks.get(key)
        if first_bitmask is None:
            first_bitmask = self._compile(params, job)
            with self._lock:
                self._first_bitmasks[key] = first_bitmask
        return Grammar(key, params, first_bitmask)

    def _compile(self, params: StructuredOutputsParams, job: Job | None) -> np.ndarray:
        worker = self.workers.start_worker(Priority.LOW)
        with closing(worker), job.interruptible(worker.kill) if job else nullcontext():
            try:
                worker.send(params)
                compiled: Compiled = worker.receive()
            except TimeoutError:
                compiled = Compiled(fault=f"it took over {self.deadline_seconds} s (--grammar-timeout); simplify it")
        if compiled.fault:
            raise GrammarError(f"{REFUSAL}: {compiled.fault}")
        return as_bitmask(compiled.bitmask)

    @cached_property
    def _tokenizer_spec(self) -> TokenizerSpec:
        tokenizer = self._checkpoint.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json")
        backend = copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        return TokenizerSpec(
            json=backend.to_str(),
            vocab_size=max(self._vocab_size, len(tokenizer)),
            eos_token_ids=sorted(self._checkpoint.eos_token_ids),
        )


def as_bitmask(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<u4")
