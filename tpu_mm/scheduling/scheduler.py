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

from tpu_mm.request import TEXT, EngineCoreRequest, MultiModalItem
from tpu_mm.scheduling.encoder_cache_manager import CacheEntry, EncoderCacheManager, in_batches
from tpu_mm.scheduling.kv_cache_manager import KVCacheManager
from tpu_mm.scheduling.limits import SchedulerLimits, pages_for, tokens_to_run
from tpu_mm.scheduling.output import CacheStats, NewRequestData, SchedulerOutput, StepTokens
from tpu_mm.scheduling.request import Request, outside


class StepBudget:
    """A plan being written, and what is left of its budgets."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.plan = SchedulerOutput()
        self.sampling: list[Request | None] = []
        self.rows_left = limits.max_num_encoder_embeds
        self.open = True  # whether a waiting request may join
        self.beyond_one = 0  # tokens, summed over the requests

    @property
    def tokens(self) -> int:
        return len(self.plan.slots) + self.beyond_one


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.kv_cache_manager = KVCacheManager(limits.num_kv_pages)
        self.encoder_cache_manager = EncoderCacheManager(limits.num_encoder_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.num_preemptions = 0
        self.prefix_cache_stats, self.encoder_cache_stats = CacheStats(), CacheStats()  # in tokens, and in items
        self.started: dict[str, int] = {}  # who first joined in the latest plan, and with how many cached tokens
        self._live: dict[str, Request] = {}
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._sampling: deque[list[Request | None]] = deque()  # for each plan in flight

    def add_request(self, request: EngineCoreRequest) -> None:
        self.limits.check(request.prompt, request.max_tokens)
        sequence = Request(request, self.limits.page_size, self.limits.atomic_spans(request.prompt))
        self._live[request.request_id] = sequence
        self.waiting.append(sequence)

    def finish_request(self, request_id: str) -> None:
        """End a request wherever it is. A token that is in flight for it is dropped."""
        if sequence := self._live.pop(request_id, None):
            sequence.ended = True
            if sequence.slot is None:
                self.waiting.remove(sequence)
            else:
                self._free_request(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """The next step. Each plan's tokens must reach `update` before the plan after next is asked for."""
        draft, self.started = StepBudget(self.limits), {}
        plan, sampling = draft.plan, draft.sampling
        slots, counts = plan.slots, plan.num_scheduled_tokens
        for sequence in list(self.running):
            if (
                sequence.num_computed_tokens < sequence.fast_decode_until
            ):  # nearly all of them, so this makes no call of ours
                sequence.num_computed_tokens += 1
                sequence.num_output_placeholders += 1
                slots.append(sequence.slot)  # type: ignore[arg-type]
                counts.append(1)
                sampling.append(sequence)
            elif (
                sequence.slot is not None and sequence.num_tokens < sequence.max_seq_len and self._grow(sequence, draft)
            ):
                self._advance(sequence, draft)
        while draft.open and draft.tokens < self.limits.max_num_batched_tokens and self._join(draft):
            self._advance(self.running[-1], draft)
        if plan.encoder_inputs:
            plan.encoder_inputs = in_batches(
                plan.encoder_inputs, chain(self.running[-1:], self.waiting), self.encoder_cache_manager, self.limits
            )
        self.encoder_cache_manager.unpin_all()
        if not (plan.slots or plan.encoder_inputs or plan.new_requests or plan.new_pages):
            return None
        self._sampling.append(draft.sampling)
        return plan

    def defer_sampling(self, rows: Iterable[int]) -> None:
        """These rows of the latest plan draw no token. Each runs its last token again in the next."""
        for row in rows:
            sequence, self._sampling[-1][row] = self._sampling[-1][row], None
            assert sequence
            sequence.num_output_placeholders -= 1
            sequence.num_computed_tokens -= 1

    def update_from_output(self, sampled: list[int]) -> StepTokens:
        """Take the tokens of the oldest plan in flight."""
        names: list[str | None] = []
        ends = {}
        for sequence, token in zip(self._sampling.popleft(), sampled):
            if sequence is None or sequence.ended:
                names.append(None)
                continue
            names.append(name := sequence.request_id)
            sequence.num_output_placeholders -= 1
            sequence.token_ids.append(token)
            if token in sequence.stops or len(sequence.token_ids) >= sequence.max_seq_len:
                ends[name] = "stop" if token in sequence.stops else "length"
                self.finish_request(name)
        return StepTokens(names, sampled, ends)

    def _join(self, draft: StepBudget) -> bool:
        if not (self.waiting and self._free_slots):
            return False
        sequence = self.waiting[0]
        size, request = self.limits.page_size, sequence.request
        shared = self._cached_prefix(sequence)
        pages = self.kv_cache_manager.allocate(pages_for(sequence.num_tokens, size) - len(shared), shared)
        if pages is None:
            return False
        self.running.append(self.waiting.popleft())
        sequence.slot = slot = self._free_slots.pop()
        sequence.pages, sequence.num_cached_pages, sequence.num_computed_tokens = pages, len(shared), len(shared) * size
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self._count_start(sequence)
        tokens, prompt = np.array(sequence.token_ids, np.int32), request.prompt
        sampling = request.params, request.seed, request.eos_token_ids
        draft.plan.new_requests.append(
            NewRequestData(
                slot, tokens, prompt.positions, sequence.num_computed_tokens, *sampling, prompt.bidirectional_ends
            )
        )
        draft.plan.new_pages.append((slot, list(pages)))
        return True

    def _count_start(self, sequence: Request) -> None:
        self.started[sequence.request.request_id] = sequence.num_computed_tokens
        if self.limits.prefix_caching:
            self.prefix_cache_stats.add(len(sequence.token_ids), sequence.num_computed_tokens)
        needed = [each.item for each in sequence.request.prompt.placeholders if each.end > sequence.num_computed_tokens]
        self.encoder_cache_stats.add(len(needed), sum(map(self.encoder_cache_manager.holds, needed)))

    def _cached_prefix(self, sequence: Request) -> list[int]:
        if not self.limits.prefix_caching:
            return []
        size = self.limits.page_size
        # The last token always runs: its logits are needed.
        pages = self.kv_cache_manager.lookup(map(sequence.page_hash, range((len(sequence.token_ids) - 1) // size)))
        while outside(sequence.request.prompt.atomic_spans, len(pages) * size) < len(pages) * size:
            pages.pop()
        return pages

    def _grow(self, sequence: Request, draft: StepBudget) -> bool:
        """Find a page for the next token, preempting the newest requests. False if that took this one too."""
        while sequence.slot is not None and sequence.num_tokens > len(sequence.pages) * self.limits.page_size:
            if pages := self.kv_cache_manager.allocate(1):
                sequence.pages += pages
                draft.plan.new_pages.append((sequence.slot, pages))
            else:
                self.waiting.appendleft(self.running[-1])
                self._free_request(self.running[-1])
                self.num_preemptions += 1
                draft.open = False  # its last token may still be in flight
        return sequence.slot is not None

    def _advance(self, sequence: Request, draft: StepBudget) -> None:
        """Run as many of its tokens as the budgets and the pool allow."""
        assert sequence.slot is not None
        start = sequence.num_computed_tokens
        end = min(sequence.num_tokens, start + self.limits.max_num_batched_tokens - draft.tokens)
        if start < len(sequence.request.prompt.token_ids):
            end = self._prefill(sequence, self._filling(sequence, end, draft), draft)
        if end > start:
            draft.plan.slots.append(sequence.slot)
            draft.plan.num_scheduled_tokens.append(end - start)
            draft.beyond_one += end - start - 1
            sequence.num_computed_tokens = end
            if start < len(sequence.request.prompt.token_ids):  # an answer's pages are offered when it leaves
                self._publish(sequence)
        if end == sequence.num_tokens:
            sequence.num_output_placeholders += 1
            if sequence.request.params.structured_outputs or sequence.request.prompt.has_bans:
                draft.plan.constrained[len(draft.sampling)] = sequence.request.request_id
            else:
                sequence.fast_decode_until = min(len(sequence.pages) * self.limits.page_size, sequence.max_seq_len - 1)
            draft.sampling.append(sequence)
        else:
            draft.open = False

    def _filling(self, sequence: Request, end: int, draft: StepBudget) -> int:
        """`end`, moved back to where the step fills a bucket, if no other prompt would fill the larger one."""
        limits, before = self.limits, draft.tokens
        follows = (
            self.waiting
            and self._free_slots
            and self.kv_cache_manager.num_free_pages * limits.page_size >= self.waiting[0].num_tokens
        )
        if not limits.token_buckets or (follows and end == sequence.num_tokens):
            return end
        tokens = tokens_to_run(
            limits.token_buckets, before + end - sequence.num_computed_tokens, before, limits.step_cost, not before
        )
        shorter = sequence.num_computed_tokens + tokens - before
        return shorter if outside(sequence.atomic_spans, shorter) == shorter else end

    def _prefill(self, sequence: Request, end: int, draft: StepBudget) -> int:
        """Plan the embeddings of a chunk of the prompt, and return where the chunk must end."""
        start, end = sequence.num_computed_tokens, outside(sequence.atomic_spans, end)
        rows = np.full(max(end - start, 0), TEXT, np.int32)
        for placeholder in sequence.request.prompt.placeholders:
            first, last = max(start, placeholder.start), min(end, placeholder.end)
            if first < last:
                gather = placeholder.item.gather[first - placeholder.start : last - placeholder.start]
                ready = self._pool_rows(placeholder.item, gather, draft)
                rows[first - start : first - start + len(ready)] = ready
                if len(ready) < len(gather):
                    end = outside(sequence.atomic_spans, first + len(ready))
        end = max(start, end)
        if (rows[: end - start] != TEXT).any():
            draft.plan.embeds.append((draft.tokens, rows[: end - start]))
        return end

    def _pool_rows(self, item: MultiModalItem, gather: np.ndarray, draft: StepBudget) -> np.ndarray:
        """The pool rows for as much of `gather` as is encoded by the time this step's tokens run."""
        if not (embedded := np.flatnonzero(gather != TEXT)).size:
            return gather
        if not (resident := self.encoder_cache_manager.pin(item)):
            return gather[: embedded[0]]
        resident.read = True
        pieces = np.searchsorted(item.unit_starts, gather[embedded], side="right") - 1
        for first_use in np.sort(np.unique(pieces, return_index=True)[1]):
            if not self._encode(item, int(pieces[first_use]), resident, draft):
                gather = gather[: embedded[first_use]]
                break
        return np.where(gather == TEXT, TEXT, resident.rows[gather])

    def _encode(self, item: MultiModalItem, index: int, resident: CacheEntry, draft: StepBudget) -> bool:
        if index not in resident.encoded:
            if draft.plan.encoder_inputs and item.units[index].num_embeds > draft.rows_left:
                return False
            draft.plan.encoder_inputs.append(resident.encode(item, index))
            draft.rows_left -= item.units[index].num_embeds
        return True

    def _publish(self, sequence: Request) -> None:
        if self.limits.prefix_caching:
            full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // self.limits.page_size
            for index in range(sequence.num_cached_pages, full):
                self.kv_cache_manager.cache_full_page(sequence.pages[index], sequence.page_hash(index))
            sequence.num_cached_pages = full

    def _free_request(self, sequence: Request) -> None:
        assert sequence.slot is not None
        self._publish(sequence)
        self.kv_cache_manager.free(sequence.pages)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.fast_decode_until = None, [], 0
