"""The host's record of each running request's tokens and pages, and the packing of a step into a bucket."""

from typing import Any, NamedTuple

import numpy as np

from tpu_mm.records.plan import Join, Plan
from tpu_mm.records.request import TEXT
from tpu_mm.runner.shapes import Shapes

ON_DEVICE = -1  # in place of a token id: the slot's last sampled token, which the host may not have seen yet


class Batch(NamedTuple):
    """A decode graph's input."""

    token_ids: Any  # [tokens]
    slots: Any  # [tokens]
    positions: Any  # [axes, tokens]
    pool_rows: Any  # [tokens] or TEXT
    kv_slots: Any  # [tokens] where each token's keys and values go
    kv_lens: Any  # [requests]
    page_table: Any  # [requests, pages a request]
    starts: Any  # [requests + 1]
    count: Any  # [1]
    sample_places: Any  # [requests] the tokens whose logits are wanted
    horizons: Any  # [tokens] as in `Prompt`, but as places in the batch; None for a causal model


def empty_batch(shapes: Shapes, axes: int, tokens: int) -> Batch:
    """All padding. The arrays are new, because the device reads them after the call returns."""

    def filled(*shape: int, value: int = 0) -> np.ndarray:
        return np.full(shape, value, np.int32)

    return Batch(
        token_ids=filled(tokens),
        slots=filled(tokens),
        positions=filled(axes, tokens),
        pool_rows=filled(tokens, value=TEXT),
        kv_slots=filled(tokens, value=shapes.kv_pages * shapes.page_size),
        kv_lens=filled(shapes.slots),
        page_table=filled(shapes.slots, shapes.request_pages),
        starts=filled(shapes.slots + 1),
        count=filled(1),
        sample_places=filled(shapes.slots),
        horizons=filled(tokens) if shapes.bidirectional else None,
    )


class Slots:
    def __init__(self, shapes: Shapes, axes: int) -> None:
        self._shapes, self._axes = shapes, axes
        self._token_ids = np.zeros((shapes.slots, shapes.max_length), np.int32)
        self._positions = np.zeros((axes, shapes.slots, shapes.max_length), np.int32)
        self._ahead = np.zeros((shapes.slots, shapes.max_length * shapes.bidirectional), np.int32)  # to a horizon
        self._page_table = np.zeros((shapes.slots, shapes.request_pages), np.int32)
        self._pages = np.zeros(shapes.slots, np.int32)  # entries of the table that are in use
        self._prompt = np.zeros(shapes.slots, np.int32)  # its length
        self._known = np.zeros(shapes.slots, np.int32)  # tokens that came with the join
        self._computed = np.zeros(shapes.slots, np.int32)
        self._drift = np.zeros(shapes.slots, np.int32)  # position less index, after the prompt

    def join(self, join: Join) -> None:
        slot, known, prompt = join.slot, len(join.token_ids), join.positions.shape[1]
        self._token_ids[slot, :known] = join.token_ids
        self._positions[:, slot, :prompt] = join.positions
        self._prompt[slot], self._known[slot], self._computed[slot], self._pages[slot] = prompt, known, join.cached, 0
        self._drift[slot] = join.positions.max() + 1 - prompt
        self._ahead[slot] = 0
        if join.horizons is not None:
            self._ahead[slot, :prompt] = np.maximum(join.horizons - np.arange(prompt), 0)

    def add_pages(self, slot: int, pages: list[int]) -> None:
        self._page_table[slot, self._pages[slot] : self._pages[slot] + len(pages)] = pages
        self._pages[slot] += len(pages)

    def advance(self, plan: Plan, bucket: int) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The step's batch, the slots to sample, and how many tokens each of those has drawn."""
        slots, counts = np.array(plan.slots), np.array(plan.counts)
        requests, ends = len(slots), counts.cumsum()
        self._computed[slots] += counts
        computed, tokens, page_size = self._computed[slots], ends[-1], self._shapes.page_size
        owner = slots.repeat(counts)
        index = np.arange(tokens) + (computed - ends).repeat(counts)  # within its request
        sampling = computed >= self._known[slots]

        batch = empty_batch(self._shapes, self._axes, bucket)
        batch.token_ids[:tokens] = np.where(index < self._known[owner], self._token_ids[owner, index], ON_DEVICE)
        batch.slots[:tokens] = owner
        in_prompt = index < self._prompt[owner]
        batch.positions[:, :tokens] = np.where(in_prompt, self._positions[:, owner, index], index + self._drift[owner])
        if batch.horizons is not None:
            ahead = self._ahead[owner, index]
            batch.horizons[:tokens] = np.where(ahead, np.arange(tokens) + ahead, 0)
        for place, rows in plan.embeds:
            batch.pool_rows[place : place + len(rows)] = rows
        batch.kv_slots[:tokens] = self._page_table[owner, index // page_size] * page_size + index % page_size
        batch.kv_lens[:requests] = computed
        batch.page_table[:requests] = self._page_table[slots]
        batch.starts[1 : requests + 1], batch.starts[requests + 1 :] = ends, tokens
        batch.count[0] = requests
        batch.sample_places[: sampling.sum()] = ends[sampling] - 1
        return batch, slots[sampling], (computed - self._prompt[slots])[sampling]
