"""A step's budgets, and the bucket sizes that graphs are compiled for."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tpu_mm.errors import RequestError
from tpu_mm.request import Prompt, Span

ENCODER_PAGE_SIZE = 16  # rows


def pages_for(count: int, page: int) -> int:
    return -(-count // page)


@dataclass(frozen=True)
class SchedulerLimits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_encoder_embeds: int  # the encoder's budget; a step's first piece may exceed it
    page_size: int
    num_kv_pages: int
    num_encoder_pages: int
    prefix_caching: bool = True
    chunk_prompts: bool = True
    chunk_items: bool = True
    # The sizes that the runner pads to, which plans try to fill.
    token_buckets: tuple[int, ...] = ()
    encoder_buckets: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    step_cost: int = 0  # what a step costs whatever its size, in tokens

    def atomic_spans(self, prompt: Prompt) -> list[Span]:
        """The spans that no chunk may end inside, merged and in order."""
        spans = list(prompt.atomic_spans)
        if not self.chunk_prompts:
            spans.append((0, len(prompt.token_ids)))
        if not self.chunk_items:
            spans += [(placeholder.start, placeholder.end) for placeholder in prompt.placeholders]
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def check(self, prompt: Prompt, max_tokens: int) -> None:
        """Refuse a request that could not finish even alone."""
        pool, capacity = self.num_encoder_pages * ENCODER_PAGE_SIZE, self.num_kv_pages * self.page_size
        if (length := len(prompt.token_ids) + max_tokens - 1) > capacity:
            raise RequestError(
                f"the request needs {length} tokens of KV cache, which holds {capacity}; "
                "raise --num-gpu-blocks-override"
            )
        items = [placeholder.item for placeholder in prompt.placeholders]
        for index, item in enumerate(items):
            if item.num_embeds > pool:
                number = sum(each.modality == item.modality for each in items[: index + 1])
                raise RequestError(
                    f"{item.modality} {number} needs {item.num_embeds} rows of the embedding pool, which has {pool}; "
                    "raise --encoder-cache-size, or scale it down with mm_processor_kwargs"
                )
        for start, end in self.atomic_spans(prompt):
            if end - start > self.max_num_batched_tokens:
                looks_ahead = any(start <= first < end for first, _ in prompt.atomic_spans)
                why = " attend in both directions, so they" if looks_ahead else ""
                raise RequestError(
                    f"tokens {start} to {end} of the prompt{why} must run in one step, "
                    f"which takes {self.max_num_batched_tokens}; raise --max-num-batched-tokens"
                )
            inside = {p.item.key: p.item.num_embeds for p in prompt.placeholders if p.start < end and start < p.end}
            if (rows := sum(pages_for(each, ENCODER_PAGE_SIZE) for each in inside.values()) * ENCODER_PAGE_SIZE) > pool:
                raise RequestError(
                    f"{len(inside)} items must run in one step and need {rows} rows of the embedding pool, "
                    f"which has {pool}; raise --encoder-cache-size"
                )


FULL_ENOUGH = 0.95  # of a bucket


def bucket_sizes(small: Sequence[int], largest: int, gap: int = 0) -> tuple[int, ...]:
    """The small sizes, then doubling; with a gap, doubling up to it and then stepping by it."""
    sizes = list(small)
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + gap if gap and sizes[-1] * 2 > gap else sizes[-1] * 2)
    return (*(size for size in sizes if size < largest), largest)


def padded_size(buckets: Sequence[int], size: int) -> int:
    return buckets[bisect_left(buckets, size)]


def tokens_to_run(buckets: Sequence[int], tokens: int, least: int, step_cost: int, alone: bool) -> int:
    """How many of a step's tokens to run now: all, or a full bucket that keeps at least half of those over `least`.

    What is cut off needs a step of its own if the request is alone, and else fills the padding of the others' next.
    """
    index = bisect_left(buckets, tokens)
    if not index or tokens >= FULL_ENOUGH * buckets[index]:
        return tokens
    full, rest = buckets[index - 1], tokens - buckets[index - 1]
    if rest > full - least:  # it would creep along beside the others, as little as a token a step
        return tokens
    cost = padded_size(buckets, rest) + step_cost if alone else rest + step_cost / 8
    return full if full + cost < buckets[index] else tokens


def best_batch(buckets: Sequence[int], due: Sequence[int], early: Sequence[int], spare: int) -> list[int]:
    """Which pieces to encode together, by their places in `[*due, *early]`, which are their sizes.

    The first is always among them. The early ones may fill padding, and take `spare` rows beyond it.
    """
    sizes, totals = [*due, *early], {due[0]: [0]}  # each total that can be made, from the earliest pieces that make it
    for place, size in enumerate(sizes[1:], 1):
        for total, chosen in list(totals.items()):
            if total + size <= buckets[-1] and total + size not in totals:
                totals[total + size] = [*chosen, place]

    def needed(chosen: list[int]) -> int:
        return sum(sizes[place] for place in chosen if place < len(due))

    def merit(total: int) -> tuple[float, ...]:
        bucket, rows = padded_size(buckets, total), needed(totals[total])
        allowed = bucket <= max(padded_size(buckets, rows), rows + spare)
        return allowed, min(total / bucket, FULL_ENOUGH), rows, -bucket, total

    return totals[max(totals, key=merit)]
