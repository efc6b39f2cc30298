"""The host's side of the sampler's tables: a request's counts of tokens, and where its logit bias is kept.

A short logit bias is a list in the request's slot. A long one takes a row as wide as the vocabulary. With a large
vocabulary there are fewer of those than slots, so they are a cache, and equal biases share a row.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from tpu_mm.kernels.sampler import COUNT_BASE, MAX_SCORE, NO_BIAS_ROW, Penalties, SlotState
from tpu_mm.request import NO_TOKEN_ARRAYS, TokenArrays
from tpu_mm.scheduling.output import NewRequestData


def has_penalties(request: NewRequestData) -> bool:
    """Or a logit bias."""
    params = request.params
    has_bias = request.token_arrays.biases.size
    return bool(has_bias or params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)


def penalties_of(request: NewRequestData, shapes: SlotState) -> Penalties:
    """What the request's slot must hold at its start. After a preemption, the request has an output already."""
    tables = shapes.penalties
    vocab_size = tables.seen.shape[1]
    prompt_ids, output_ids = np.split(request.token_ids, [request.num_prompt_tokens])
    tokens, counts = np.unique(output_ids, return_counts=True)
    seen = np.zeros(vocab_size, np.uint8)
    seen[tokens] = 2 * (counts % COUNT_BASE)
    seen[prompt_ids[prompt_ids < vocab_size]] |= 1  # a placeholder's id may lie outside the vocabulary
    carried_tokens = tokens.repeat(counts // COUNT_BASE)
    listed = NO_TOKEN_ARRAYS if _has_long_bias(request, shapes) else request.token_arrays
    return Penalties(
        seen=seen,
        carried_tokens=_row_of(tables.carried_tokens, carried_tokens),
        num_carried=np.int32(len(carried_tokens)),
        biased_tokens=_row_of(tables.biased_tokens, listed.biased_token_ids),
        biases=_row_of(tables.biases, _finite_biases(listed)),
        num_biased=np.int32(len(listed.biases)),
    )


class LongBias(NamedTuple):
    digest: bytes  # unlike an object's identity, it is the same on every host
    values: np.ndarray  # [vocab] float32


class Round(NamedTuple):
    """One call of a `sample` graph."""

    loads: dict[int, np.ndarray]  # the biases to write first, by bias row
    rows: list[int]  # of the batch
    bias_rows: list[int]  # for each of `rows`


class BiasRows:
    """Which long logit biases `SlotState.bias_rows` holds."""

    def __init__(self, shapes: SlotState) -> None:
        self._shapes = shapes
        self._num_rows, self._vocab_size = shapes.bias_rows.shape
        self._by_slot: dict[int, LongBias] = {}
        self._loaded: dict[bytes, int] = {}  # each digest's bias row. The least recently used comes first

    def add_request(self, request: NewRequestData) -> None:
        self._by_slot.pop(request.slot, None)
        if _has_long_bias(request, self._shapes):
            values = np.zeros(self._vocab_size, np.float32)
            values[request.token_arrays.biased_token_ids] = _finite_biases(request.token_arrays)
            self._by_slot[request.slot] = LongBias(hashlib.sha256(values.data).digest(), values)

    def plan_rounds(self, slots: np.ndarray) -> list[Round]:
        """For a batch with these slots, or no rounds if none has a long bias. The rounds must run, in their order.

        One round is enough unless the batch has more different long biases than the device has rows for.
        """
        if not self._by_slot:
            return []
        plain_rows = []
        rows_by_digest: dict[bytes, list[int]] = {}
        values_by_digest = {}
        for row, slot in enumerate(slots.tolist()):
            if bias := self._by_slot.get(slot):
                rows_by_digest.setdefault(bias.digest, []).append(row)
                values_by_digest[bias.digest] = bias.values
            else:
                plain_rows.append(row)

        # Those that are loaded go first, so that none is evicted before its turn.
        digests = sorted(rows_by_digest, key=lambda digest: digest not in self._loaded)
        rounds = []
        for index, digest in enumerate(digests):
            if index % self._num_rows == 0:
                rounds.append(Round(loads={}, rows=[], bias_rows=[]))
            current = rounds[-1]
            bias_row = self._loaded.pop(digest, None)
            if bias_row is None:
                bias_row = self._take_row()
                current.loads[bias_row] = values_by_digest[digest]
            self._loaded[digest] = bias_row
            current.rows.extend(rows_by_digest[digest])
            current.bias_rows.extend([bias_row] * len(rows_by_digest[digest]))
        if rounds:
            rounds[0].rows.extend(plain_rows)
            rounds[0].bias_rows.extend([NO_BIAS_ROW] * len(plain_rows))
        return rounds

    def _take_row(self) -> int:
        if len(self._loaded) < self._num_rows:
            return len(self._loaded)
        least_recent = next(iter(self._loaded))
        return self._loaded.pop(least_recent)


def _has_long_bias(request: NewRequestData, shapes: SlotState) -> bool:
    max_listed: int = shapes.penalties.biases.shape[1]
    return len(request.token_arrays.biases) > max_listed


def _finite_biases(arrays: TokenArrays) -> np.ndarray:
    return np.clip(arrays.biases, -MAX_SCORE, MAX_SCORE)


def _row_of(table: ShapeDtypeStruct, entries: np.ndarray) -> np.ndarray:
    row = np.zeros(table.shape[1], table.dtype)
    row[: len(entries)] = entries
    return row
