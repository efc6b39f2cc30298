"""What the scheduler tells the model runner for one step, what comes back, and the steps' statistics."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpu_mm.request import EncoderUnit
from tpu_mm.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False)
class NewRequestData:
    """A request takes a slot, for the first time or after preemption. Whoever had the slot has left."""

    slot: int
    token_ids: np.ndarray  # the prompt, and any answer so far
    positions: np.ndarray  # [axes, prompt tokens]
    num_computed_tokens: int  # tokens whose KV is already in its pages
    params: SamplingParams
    seed: int
    eos_token_ids: frozenset[int]
    bidirectional_ends: np.ndarray | None = None  # as in `Prompt`


@dataclass(frozen=True, eq=False)
class EncoderInput:
    encoder: str
    unit: EncoderUnit
    pool_rows: np.ndarray  # [piece.rows] where its embeddings go
    batch: int = 0  # neighbours in a plan that have the same number run together


@dataclass(eq=False)
class SchedulerOutput:
    """The runner keeps each slot's tokens and page table, so a plan holds only what changes."""

    new_requests: list[NewRequestData] = field(default_factory=list)
    new_pages: list[tuple[int, list[int]]] = field(default_factory=list)  # a slot, and pages to add to its table
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # who runs, in the order of the batch
    num_scheduled_tokens: list[int] = field(default_factory=list)  # how many tokens each of them runs
    embeds: list[tuple[int, np.ndarray]] = field(default_factory=list)  # a place in the batch; pool rows or TEXT
    # Requests with a grammar, by their row in `SamplerOutput`. If there are any, sampling waits for their masks.
    constrained: dict[int, str] = field(default_factory=dict)


class SamplerOutput(NamedTuple):
    """A row for each request that reached its last token in the step, in the plan's order. Padding may follow."""

    token: np.ndarray  # [rows]
    logprob: np.ndarray  # [rows]
    rank: np.ndarray  # [rows]
    top_tokens: np.ndarray  # [rows, MAX_LOGPROBS]
    top_logprobs: np.ndarray  # [rows, MAX_LOGPROBS]


class PoolerOutput(NamedTuple):
    """In its place, from a classifier."""

    logits: np.ndarray  # [rows, labels]

    @property
    def token(self) -> np.ndarray:
        """The scheduler ends a request by a token."""
        return np.zeros(len(self.logits), np.int32)


ModelRunnerOutput = SamplerOutput | PoolerOutput


class StepTokens(NamedTuple):
    """One step's tokens, by their rows in `SamplerOutput`."""

    request_ids: list[str | None]  # of the requests; None where the token is dropped
    token_ids: list[int]
    finish_reasons: dict[str, str]  # the finish reason of each request that its token ends


@dataclass
class CacheStats:
    queries: int = 0
    hits: int = 0

    def add(self, queries: int, hits: int) -> None:
        self.queries += queries
        self.hits += hits


@dataclass
class PaddingStats:
    """Of the rows that a kind of graph has run."""

    rows: int = 0
    wasted: int = 0

    def add(self, bucket: int, used: int) -> None:
        self.rows += bucket
        self.wasted += bucket - used


@dataclass
class StepStats:
    """Of the step loop, in seconds."""

    num_steps: int = 0
    host_seconds: float = 0  # a step's time, less its waits
    wait_seconds: float = 0  # for the device, or for a grammar while the device works
    device_idle_seconds: float = 0  # at most: the time to queue each step that found the device done

    def add(self, seconds: float, waiting: float) -> None:
        self.num_steps += 1
        self.host_seconds += seconds - waiting
        self.wait_seconds += waiting
