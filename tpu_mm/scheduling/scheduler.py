"""Continuous batching, first come first served.

A request joins with pages for all its known tokens, and nobody joins behind an unfinished prefill. So at most one
prefill is ever under way, last in line, and it alone waits for the encoder or the pool: nothing can deadlock.

Planning needs counts, never sampled values, so a step is planned while the one before it runs. The device runs steps
in order, so a page or a pool row may be reused or shared as soon as the plan that writes it exists.
"""

from collections import deque

import numpy as np

from tpu_mm.records.plan import Encode, Join, Plan, Token
from tpu_mm.records.request import TEXT, Item, Request
from tpu_mm.records.tally import Hits
from tpu_mm.scheduling.kv_pages import KVPages
from tpu_mm.scheduling.limits import Limits, pages_for
from tpu_mm.scheduling.pool import EmbeddingPool, Resident
from tpu_mm.scheduling.sequence import Sequence, outside


class Draft:
    """A plan being written, and what is left of its budgets."""

    def __init__(self, limits: Limits) -> None:
        self.plan = Plan()
        self.sampling: list[Sequence] = []
        self.tokens_left, self.rows_left = limits.step_tokens, limits.step_rows
        self.open = True  # whether a waiting request may join


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.kv = KVPages(limits.kv_pages)
        self.pool = EmbeddingPool(limits.pool_pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.prefix_cache, self.encoder_cache = Hits(), Hits()  # in tokens, and in items
        self.started: list[str] = []  # the requests that first joined in the latest plan
        self._live: dict[str, Sequence] = {}
        self._free_slots = list(reversed(range(limits.slots)))
        self._sampling: deque[list[Sequence]] = deque()  # for each plan in flight

    def add(self, request: Request) -> None:
        self.limits.check(request.prompt, request.max_tokens)
        sequence = Sequence(request, self.limits.page_size, self.limits.unsplittable(request.prompt))
        self._live[request.id] = sequence
        self.waiting.append(sequence)

    def remove(self, request_id: str) -> None:
        """End a request wherever it is. A token that is in flight for it is dropped."""
        if sequence := self._live.pop(request_id, None):
            if sequence.slot is None:
                self.waiting.remove(sequence)
            else:
                self._vacate(sequence)

    def plan(self) -> Plan | None:
        """The next step. Each plan's tokens must reach `update` before the plan after next is asked for."""
        draft, self.started = Draft(self.limits), []
        for sequence in list(self.running):
            if sequence.slot is not None and sequence.wants_more and self._grow(sequence, draft):
                self._advance(sequence, draft)
        while draft.open and draft.tokens_left and self.waiting and self._join(self.waiting[0], draft):
            self._advance(self.running[-1], draft)
        self.pool.unpin_all()
        plan = draft.plan
        if not (plan.slots or plan.encodes or plan.joins or plan.new_pages):
            return None
        self._sampling.append(draft.sampling)
        return plan

    def update(self, sampled: list[int]) -> list[Token]:
        """Take the tokens of the oldest plan in flight."""
        tokens = []
        for row, sequence in enumerate(self._sampling.popleft()):
            request = sequence.request
            if self._live.get(request.id) is not sequence:
                continue
            sequence.in_flight -= 1
            sequence.tokens.append(token := sampled[row])
            if reason := sequence.finish_reason():
                self.remove(request.id)
            stop_token = token if token in (request.params.stop_token_ids or ()) else None
            tokens.append(Token(request.id, token, row, sequence.cached or 0, reason, stop_token))
        return tokens

    def _join(self, sequence: Sequence, draft: Draft) -> bool:
        if not self._free_slots:
            return False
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
        self.started.append(sequence.request.id)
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
        end = min(sequence.length, start + draft.tokens_left)
        if start < len(sequence.request.prompt.token_ids):
            end = self._prefill(sequence, end, draft)
        if end > start:
            draft.plan.slots.append(sequence.slot)
            draft.plan.counts.append(end - start)
            draft.tokens_left -= end - start
            sequence.computed = end
            self._publish(sequence)
        if end == sequence.length:
            sequence.in_flight += 1
            if sequence.request.params.structured_outputs:
                draft.plan.constrained[len(draft.sampling)] = sequence.request.id
            draft.sampling.append(sequence)
        else:
            draft.open = False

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
            draft.plan.embeds.append((self.limits.step_tokens - draft.tokens_left, rows[: end - start]))
        return end

    def _pool_rows(self, item: Item, gather: np.ndarray, draft: Draft) -> np.ndarray:
        """The pool rows for as much of `gather` as is encoded by the time this step's tokens run."""
        if not (embedded := np.flatnonzero(gather != TEXT)).size:
            return gather
        if not (resident := self.pool.pin(item)):
            return gather[: embedded[0]]
        pieces = np.searchsorted(item.piece_starts, gather[embedded], side="right") - 1
        for first_use in np.sort(np.unique(pieces, return_index=True)[1]):
            if not self._encode(item, int(pieces[first_use]), resident, draft):
                gather = gather[: embedded[first_use]]
                break
        return np.where(gather == TEXT, TEXT, resident.rows[gather])

    def _encode(self, item: Item, index: int, resident: Resident, draft: Draft) -> bool:
        if index not in resident.encoded:
            piece, first = item.pieces[index], item.piece_starts[index]
            if draft.plan.encodes and piece.rows > draft.rows_left:
                return False
            draft.plan.encodes.append(Encode(item.encoder, piece, resident.rows[first : first + piece.rows]))
            draft.rows_left -= piece.rows
            resident.encoded.add(index)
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
        sequence.slot, sequence.pages = None, []
