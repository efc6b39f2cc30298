"""The sizes that graphs are compiled for, and which of them to use."""

from bisect import bisect_left
from collections.abc import Sequence

FULL_ENOUGH = 0.95  # of a bucket


def ladder(small: Sequence[int], largest: int, gap: int = 0) -> tuple[int, ...]:
    """The small sizes, then doubling; with a gap, doubling up to it and then stepping by it."""
    sizes = list(small)
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + gap if gap and sizes[-1] * 2 > gap else sizes[-1] * 2)
    return (*(size for size in sizes if size < largest), largest)


def fitting(buckets: Sequence[int], size: int) -> int:
    return buckets[bisect_left(buckets, size)]


def cut(buckets: Sequence[int], tokens: int, least: int, step_cost: int, alone: bool) -> int:
    """How many of a step's tokens to run now: all, or a full bucket that keeps at least half of those over `least`.

    What is cut off needs a step of its own if the request is alone, and else fills the padding of the others' next.
    """
    index = bisect_left(buckets, tokens)
    if not index or tokens >= FULL_ENOUGH * buckets[index]:
        return tokens
    full, rest = buckets[index - 1], tokens - buckets[index - 1]
    if rest > full - least:  # it would creep along beside the others, as little as a token a step
        return tokens
    cost = fitting(buckets, rest) + step_cost if alone else rest + step_cost / 8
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
        bucket, rows = fitting(buckets, total), needed(totals[total])
        allowed = bucket <= max(fitting(buckets, rows), rows + spare)
        return allowed, min(total / bucket, FULL_ENOUGH), rows, -bucket, total

    return totals[max(totals, key=merit)]
