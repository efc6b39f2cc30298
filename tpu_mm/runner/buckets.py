"""The sizes that graphs are compiled for, and which of them to use."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate


def ladder(small: Sequence[int], largest: int, gap: int = 0) -> tuple[int, ...]:
    """The small sizes, then doubling; with a gap, doubling up to it and then stepping by it."""
    sizes = list(small)
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + gap if gap and sizes[-1] * 2 > gap else sizes[-1] * 2)
    return (*(size for size in sizes if size < largest), largest)


def fitting(buckets: Sequence[int], size: int) -> int:
    return buckets[bisect_left(buckets, size)]


def batches(buckets: Sequence[int], sizes: Sequence[int]) -> Iterator[slice]:
    """Cut a row of pieces into batches. Each takes the run that fills a bucket best, and the longest such."""
    start = 0
    while start < len(sizes):
        totals = [total for total in accumulate(sizes[start:]) if total <= buckets[-1]]
        _, count = max((total / fitting(buckets, total), count) for count, total in enumerate(totals, 1))
        yield slice(start, start + count)
        start += count
