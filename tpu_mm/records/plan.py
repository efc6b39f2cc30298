"""What the scheduler tells the runner for one step, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tpu_mm.records.request import Piece
from tpu_mm.records.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False)
class Join:
    """A request takes a slot, for the first time or after preemption. Whoever had the slot has left."""

    slot: int
    token_ids: np.ndarray  # the prompt, and any answer so far
    positions: np.ndarray  # [axes, prompt tokens]
    cached: int  # tokens whose KV is already in its pages
    params: SamplingParams
    seed: int
    eos_token_ids: frozenset[int]
    horizons: np.ndarray | None = None  # as in `Prompt`


@dataclass(frozen=True, eq=False)
class Encode:
    encoder: str
    piece: Piece
    pool_rows: np.ndarray  # [piece.rows] where its embeddings go
    batch: int = 0  # neighbours in a plan that have the same number run together


@dataclass(eq=False)
class Plan:
    """The runner keeps each slot's tokens and page table, so a plan holds only what changes."""

    joins: list[Join] = field(default_factory=list)
    new_pages: list[tuple[int, list[int]]] = field(default_factory=list)  # a slot, and pages to add to its table
    encodes: list[Encode] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # who runs, in the order of the batch
    counts: list[int] = field(default_factory=list)  # how many tokens each of them runs
    embeds: list[tuple[int, np.ndarray]] = field(default_factory=list)  # a place in the batch; pool rows or TEXT
    # Requests with a grammar, by their row in `Sampled`. If there are any, sampling waits for their masks.
    constrained: dict[int, str] = field(default_factory=dict)


class Sampled(NamedTuple):
    """A row for each request that reached its last token in the step, in the plan's order. Padding may follow."""

    token: np.ndarray  # [rows]
    logprob: np.ndarray  # [rows]
    rank: np.ndarray  # [rows]
    top_tokens: np.ndarray  # [rows, MAX_LOGPROBS]
    top_logprobs: np.ndarray  # [rows, MAX_LOGPROBS]


class Scored(NamedTuple):
    """In its place, from a classifier."""

    logits: np.ndarray  # [rows, labels]

    @property
    def token(self) -> np.ndarray:
        """The scheduler ends a request by a token."""
        return np.zeros(len(self.logits), np.int32)


Result = Sampled | Scored


class Drawn(NamedTuple):
    """One step's tokens, by their rows in `Sampled`."""

    names: list[str | None]  # of the requests; None where the token is dropped
    ids: list[int]
    ends: dict[str, str]  # the finish reason of each request that its token ends
