"""Checks a request's schema, regex or choice before it runs. A worker process compiles it, under a deadline."""

import hashlib
import json
import threading
from contextlib import closing, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from cachetools import LRUCache, TTLCache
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
FAULT_SECONDS = 1  # a fault is kept for the requests that waited for it. A timeout may not recur, so no longer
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
        self._faults: TTLCache[bytes, str] = TTLCache(MAX_CACHED_GRAMMARS, ttl=FAULT_SECONDS)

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

    def is_known(self, key: bytes) -> bool:
        """Whether `check` would need no worker."""
        with self._lock:
            return key in self._first_bitmasks or key in self._faults

    def check(self, params: StructuredOutputsParams, cache_salt: str = "", job: Job | None = None) -> Grammar:
        key, params = keyed(params, cache_salt)
        with self._lock:
            first_bitmask = self._first_bitmasks.get(key)
            fault = self._faults.get(key)
        if first_bitmask is not None:
            return Grammar(key, params, first_bitmask)
        if fault:
            raise GrammarError(f"{REFUSAL}: {fault}")

        compiled = self._compile(params, job)
        with self._lock:
            if compiled.fault:
                self._faults[key] = compiled.fault
                raise GrammarError(f"{REFUSAL}: {compiled.fault}")
            self._first_bitmasks[key] = as_bitmask(compiled.bitmask)
            return Grammar(key, params, self._first_bitmasks[key])

    def _compile(self, params: StructuredOutputsParams, job: Job | None) -> Compiled:
        worker = self.workers.start_worker(Priority.LOW)
        with closing(worker), job.interruptible(worker.kill) if job else nullcontext():
            try:
                worker.send(params)
                return worker.receive()
            except TimeoutError:
                return Compiled(fault=f"it took over {self.deadline_seconds} s (--grammar-timeout); simplify it")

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


def keyed(params: StructuredOutputsParams, cache_salt: str) -> tuple[bytes, StructuredOutputsParams]:
    """A `Grammar`'s key and params."""
    try:
        if not isinstance(params.json, str | None):
            params = replace(params, json=json.dumps(dict(params.json)))
        return hashlib.sha256(json.dumps([cache_salt, vars(params)]).encode()).digest(), params
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"{REFUSAL}: {str(error)[:300]}") from error


def as_bitmask(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<u4")
