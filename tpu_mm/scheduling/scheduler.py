"""Continuous batching, first come first served.

A request joins with pages for all its known tokens, and nobody joins behind an unfinished prefill. So at most one
prefill is ever under way, last in line, and it alone waits for the encoder or the pool: nothing can deadlock.

Planning needs counts, never sampled values, so a step is planned while the one before it runs. The device runs steps
in order, so a page or a pool row may be reused or shared as soon as the plan that writes it exists.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain

import numpy as np

from tpu_mm.records.plan import Drawn, Join, Plan
from tpu_mm.records.request import TEXT, Item, Request
from tpu_mm.records.tally import Hits
from tpu_mm.scheduling.buckets import cut
from tpu_mm.scheduling.encodes import in_batches
from tpu_mm.scheduling.kv_pages import KVPages
from tpu_mm.scheduling.limits import Limits, pages_for
from tpu_mm.scheduling.pool import EmbeddingPool, Resident
from tpu_mm.scheduling.sequence import Sequence, outside


class Draft:
    """A plan being written, and what is left of its budgets."""

    def __init__(self, limits: Limits) -> None:
        self.plan = Plan()
        self.sampling: list[Sequence | None] = []
        self.rows_left = limits.step_rows
        self.open = True  # whether a waiting request may join
        self.beyond_one = 0  # tokens, summed over the requests

    @property
    def tokens(self) -> int:
        return len(self.plan.slots) + self.beyond_one


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.kv = KVPages(limits.kv_pages)
        self.pool = EmbeddingPool(limits.pool_pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.prefix_cache, self.encoder_cache = Hits(), Hits()  # in tokens, and in items
        self.started: dict[str, int] = {}  # who first joined in the latest plan, and with how many cached tokens
        self._live: dict[str, Sequence] = {}
        self._free_slots = list(reversed(range(limits.slots)))
        self._sampling: deque[list[Sequence | None]] = deque()  # for each plan in flight

    def add(self, request: Request) -> None:
        self.limits.check(request.prompt, request.max_tokens)
        sequence = Sequence(request, self.limits.page_size, self.limits.unsplittable(request.prompt))
        self._live[request.id] = sequence
        self.waiting.append(sequence)

    def remove(self, request_id: str) -> None:
        """End a request wherever it is. A token that is in flight for it is dropped."""
        if sequence := self._live.pop(request_id, None):
            sequence.ended = True
            if sequence.slot is None:
                self.waiting.remove(sequence)
            else:
                self._vacate(sequence)

    def plan(self) -> Plan | None:
        """The next step. Each plan's tokens must reach `update` before the plan after next is asked for."""
        draft, self.started = Draft(self.limits), {}
        plan, sampling = draft.plan, draft.sampling
        slots, counts = plan.slots, plan.counts
        for sequence in list(self.running):
            if sequence.computed < sequence.coast:  # nearly all of them, so this makes no call of ours
                sequence.computed += 1
                sequence.in_flight += 1
                slots.append(sequence.slot)  # type: ignore[arg-type]
                counts.append(1)
                sampling.append(sequence)
            elif sequence.slot is not None and sequence.length < sequence.longest and self._grow(sequence, draft):
                self._advance(sequence, draft)
        while draft.open and draft.tokens < self.limits.step_tokens and self._join(draft):
            self._advance(self.running[-1], draft)
        if plan.encodes:
            plan.encodes = in_batches(plan.encodes, chain(self.running[-1:], self.waiting), self.pool, self.limits)
        self.pool.unpin_all()
        if not (plan.slots or plan.encodes or plan.joins or plan.new_pages):
            return None
        self._sampling.append(draft.sampling)
        return plan

    def put_off(self, rows: Iterable[int]) -> None:
        """These rows of the latest plan draw no token. Each runs its last token again in the next."""
        for row in rows:
            sequence, self._sampling[-1][row] = self._sampling[-1][row], None
            assert sequence
            sequence.in_flight -= 1
            sequence.computed -= 1

    def update(self, sampled: list[int]) -> Drawn:
        """Take the tokens of the oldest plan in flight."""
        names: list[str | None] = []
        ends = {}
        for sequence, token in zip(self._sampling.popleft(), sampled):
            if sequence is None or sequence.ended:
                names.append(None)
                continue
            names.append(name := sequence.name)
            sequence.in_flight -= 1
            sequence.tokens.append(token)
            if token in sequence.stops or len(sequence.tokens) >= sequence.longest:
                ends[name] = "stop" if token in sequence.stops else "length"
                self.remove(name)
        return Drawn(names, sampled, ends)

    def _join(self, draft: Draft) -> bool:
        if not (self.waiting and self._free_slots):
            return False
        sequence = self.waiting[0]
        size, request = self.limits.page_size, sequence.request
        shared = self._cached_prefix(sequence)
        pages = self.kv.take(pages_for(sequence.length, size) - len(shared), shared)
        if pages is None:
            return False
        self.running.append(self.waiting.popleft())
        sequence.slot = slot = self._free_slots.pop()
        sequence.pages, sequence.published, sequence.computed = pages, len(shared), len(shared) * size
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self._count_start(sequence)
        tokens, prompt = np.array(sequence.tokens, np.int32), request.prompt
        sampling = request.params, request.seed, request.eos_token_ids
        draft.plan.joins.append(Join(slot, tokens, prompt.positions, sequence.computed, *sampling, prompt.horizons))
        draft.plan.new_pages.append((slot, list(pages)))
        return True

    def _count_start(self, sequence: Sequence) -> None:
        self.started[sequence.request.id] = sequence.computed
        if self.limits.prefix_caching:
            self.prefix_cache.add(len(sequence.tokens), sequence.computed)
        needed = [each.item for each in sequence.request.prompt.placeholders if each.end > sequence.computed]
        self.encoder_cache.add(len(needed), sum(map(self.pool.holds, needed)))

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self.limits.prefix_caching:
            return []
        size = self.limits.page_size
        # The last token always runs: its logits are needed.
        pages = self.kv.lookup(map(sequence.page_hash, range((len(sequence.tokens) - 1) // size)))
        while outside(sequence.request.prompt.unsplittable, len(pages) * size) < len(pages) * size:
            pages.pop()
        return pages

    def _grow(self, sequence: Sequence, draft: Draft) -> bool:
        """Find a page for the next token, preempting the newest requests. False if that took this one too."""
        while sequence.slot is not None and sequence.length > len(sequence.pages) * self.limits.page_size:
            if pages := self.kv.take(1):
                sequence.pages += pages
                draft.plan.new_pages.append((sequence.slot, pages))
            else:
                self.waiting.appendleft(self.running[-1])
                self._vacate(self.running[-1])
                self.preemptions += 1
                draft.open = False  # its last token may still be in flight
        return sequence.slot is not None

    def _advance(self, sequence: Sequence, draft: Draft) -> None:
        """Run as many of its tokens as the budgets and the pool allow."""
        assert sequence.slot is not None
        start = sequence.computed
        end = min(sequence.length, start + self.limits.step_tokens - draft.tokens)
        if start < len(sequence.request.prompt.token_ids):
            end = self._prefill(sequence, self._filling(sequence, end, draft), draft)
        if end > start:
            draft.plan.slots.append(sequence.slot)
            draft.plan.counts.append(end - start)
            draft.beyond_one += end - start - 1
            sequence.computed = end
            if start < len(sequence.request.prompt.token_ids):  # an answer's pages are offered when it leaves
                self._publish(sequence)
        if end == sequence.length:
            sequence.in_flight += 1
            if sequence.request.params.structured_outputs or sequence.request.prompt.has_bans:
                draft.plan.constrained[len(draft.sampling)] = sequence.request.id
            else:
                sequence.coast = min(len(sequence.pages) * self.limits.page_size, sequence.longest - 1)
            draft.sampling.append(sequence)
        else:
            draft.open = False

    def _filling(self, sequence: Sequence, end: int, draft: Draft) -> int:
        """`end`, moved back to where the step fills a bucket, if no other prompt would fill the larger one."""
        limits, before = self.limits, draft.tokens
        follows = self.waiting and self._free_slots and self.kv.free * limits.page_size >= self.waiting[0].length
        if not limits.token_buckets or (follows and end == sequence.length):
            return end
        tokens = cut(limits.token_buckets, before + end - sequence.computed, before, limits.step_cost, not before)
        shorter = sequence.computed + tokens - before
        return shorter if outside(sequence.unsplittable, shorter) == shorter else end

    def _prefill(self, sequence: Sequence, end: int, draft: Draft) -> int:
        """Plan the embeddings of a chunk of the prompt, and return where the chunk must end."""
        start, end = sequence.computed, outside(sequence.unsplittable, end)
        rows = np.full(max(end - start, 0), TEXT, np.int32)
        for placeholder in sequence.request.prompt.placeholders:
            first, last = max(start, placeholder.start), min(end, placeholder.end)
            if first < last:
                gather = placeholder.item.gather[first - placeholder.start : last - placeholder.start]
                ready = self._pool_rows(placeholder.item, gather, draft)
                rows[first - start : first - start + len(ready)] = ready
                if len(ready) < len(gather):
                    end = outside(sequence.unsplittable, first + len(ready))
        end = max(start, end)
        if (rows[: end - start] != TEXT).any():
            draft.plan.embeds.append((draft.tokens, rows[: end - start]))
        return end

    def _pool_rows(self, item: Item, gather: np.ndarray, draft: Draft) -> np.ndarray:
        """The pool rows for as much of `gather` as is encoded by the time this step's tokens run."""
        if not (embedded := np.flatnonzero(gather != TEXT)).size:
            return gather
        if not (resident := self.pool.pin(item)):
            return gather[: embedded[0]]
        resident.read = True
        pieces = np.searchsorted(item.piece_starts, gather[embedded], side="right") - 1
        for first_use in np.sort(np.unique(pieces, return_index=True)[1]):
            if not self._encode(item, int(pieces[first_use]), resident, draft):
                gather = gather[: embedded[first_use]]
                break
        return np.where(gather == TEXT, TEXT, resident.rows[gather])

    def _encode(self, item: Item, index: int, resident: Resident, draft: Draft) -> bool:
        if index not in resident.encoded:
            if draft.plan.encodes and item.pieces[index].rows > draft.rows_left:
                return False
            draft.plan.encodes.append(resident.encode(item, index))
            draft.rows_left -= item.pieces[index].rows
        return True

    def _publish(self, sequence: Sequence) -> None:
        if self.limits.prefix_caching:
            full = min(sequence.computed, len(sequence.tokens)) // self.limits.page_size
            for index in range(sequence.published, full):
                self.kv.publish(sequence.pages[index], sequence.page_hash(index))
            sequence.published = full

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._publish(sequence)
        self.kv.release(sequence.pages)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.coast = None, [], 0
