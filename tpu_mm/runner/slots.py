"""The host's record of each running request's tokens and pages, and the packing of a step into a bucket."""

from typing import Any, NamedTuple

import numpy as np

from tpu_mm.records.plan import Join, Plan
from tpu_mm.records.request import TEXT
from tpu_mm.runner.shapes import Shapes
from tpu_mm.runner.transfers import Packing

ON_DEVICE = -1  # in place of a token id: the slot's last sampled token, which the host may not have seen yet


class Batch(NamedTuple):
    """A decode graph's input, beside the page table."""

    token_ids: Any  # [tokens]
    slots: Any  # [tokens]
    positions: Any  # [axes, tokens]
    pool_rows: Any  # [tokens] or TEXT
    kv_slots: Any  # [tokens] where each token's keys and values go
    kv_lens: Any  # [requests]
    starts: Any  # [requests + 1]
    count: Any  # [1]
    sample_places: Any  # [requests] the tokens whose logits are wanted
    horizons: Any  # [tokens] as in `Prompt`, but as places in the batch; None for a causal model


def batch_packing(shapes: Shapes, axes: int, tokens: int) -> Packing[Batch]:
    """Its usual values are all padding."""

    def filled(*shape: int, value: int = 0) -> np.ndarray:
        return np.full(shape, value, np.int32)

    empty = Batch(
        token_ids=filled(tokens),
        slots=filled(tokens),
        positions=filled(axes, tokens),
        pool_rows=filled(tokens, value=TEXT),
        kv_slots=filled(tokens, value=shapes.kv_pages * shapes.page_size),
        kv_lens=filled(shapes.slots),
        starts=filled(shapes.slots + 1),
        count=filled(1),
        sample_places=filled(shapes.slots),
        horizons=filled(tokens) if shapes.bidirectional else None,
    )
    return Packing(empty)


class Slots:
    """A join fills in a request's tables to their end, so a step is a few lookups however long the contexts are."""

    def __init__(self, shapes: Shapes, axes: int) -> None:
        self._shapes, self._axes = shapes, axes
        self.packings = {tokens: batch_packing(shapes, axes, tokens) for tokens in shapes.token_buckets}
        self._counting = np.arange(max(shapes.max_length, shapes.token_buckets[-1]), dtype=np.int32)
        # For each token: its id, its positions, and how far ahead its horizon is.
        self._tokens = np.zeros((shapes.slots, shapes.max_length, 1 + axes + shapes.bidirectional), np.int32)
        self._page_table = np.zeros((shapes.slots, shapes.request_pages), np.int32)
        self._pages = [0] * shapes.slots  # entries of the table that are in use
        self._prompt = np.zeros(shapes.slots, np.int32)  # its length
        self._known = np.zeros(shapes.slots, np.int32)  # tokens that came with the join
        self._computed = np.zeros(shapes.slots, np.int32)

    def join(self, join: Join) -> None:
        slot, known, prompt = join.slot, len(join.token_ids), join.positions.shape[1]
        table, positions = self._tokens[slot], slice(1, 1 + self._axes)
        table[:known, 0], table[known:, 0] = join.token_ids, ON_DEVICE
        table[:prompt, positions] = join.positions.T
        table[prompt:, positions] = self._counting[: len(table) - prompt, None] + (join.positions.max() + 1)
        table[:, positions.stop :] = 0
        if join.horizons is not None and self._shapes.bidirectional:
            table[:prompt, -1] = np.maximum(join.horizons - self._counting[:prompt], 0)
        self._prompt[slot], self._known[slot], self._computed[slot], self._pages[slot] = prompt, known, join.cached, 0

    def add_pages(self, slot: int, pages: list[int]) -> None:
        self._page_table[slot, self._pages[slot] : self._pages[slot] + len(pages)] = pages
        self._pages[slot] += len(pages)

    def rewind(self, slot: int) -> None:
        """Its last token will run again."""
        self._computed[slot] -= 1

    def advance(self, plan: Plan, bucket: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
        """The packed batch and the page table; the slots to sample; and how many tokens each of those has drawn.

        The arrays are new, because the device reads them after the call returns.
        """
        requests, page_size = len(plan.slots), self._shapes.page_size
        slots, counts = np.fromiter(plan.slots, np.intp, requests), np.fromiter(plan.counts, np.intp, requests)
        ends = counts.cumsum()
        computed = self._computed[slots] = self._computed[slots] + counts
        tokens, owner = int(ends[-1]), slots.repeat(counts)
        index = self._counting[:tokens] + (computed - ends).repeat(counts)  # within its request
        rows, sampling = self._tokens[owner, index].T, (computed >= self._known[slots]).nonzero()[0]

        batch = self.packings[bucket].fields(packed := self.packings[bucket].usual.copy())
        batch.token_ids[:tokens], batch.slots[:tokens] = rows[0], owner
        batch.positions[:, :tokens] = rows[1 : 1 + self._axes]
        if batch.horizons is not None:
            batch.horizons[:tokens] = np.where(rows[-1], self._counting[:tokens] + rows[-1], 0)
        for place, pool_rows in plan.embeds:
            batch.pool_rows[place : place + len(pool_rows)] = pool_rows
        page, offset = np.divmod(index, page_size)
        batch.kv_slots[:tokens] = self._page_table[owner, page] * page_size + offset
        batch.kv_lens[:requests] = computed
        batch.starts[1 : requests + 1], batch.starts[requests + 1 :] = ends, tokens
        batch.count[0] = requests
        batch.sample_places[: len(sampling)] = ends[sampling] - 1
        page_table = np.empty_like(self._page_table)
        self._page_table.take(slots, axis=0, out=page_table[:requests], mode="clip")
        page_table[requests:] = 0
        return (packed, page_table), slots[sampling], (computed - self._prompt[slots])[sampling]
