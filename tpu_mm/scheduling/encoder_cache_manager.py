"""Who owns each row of the encoder cache, and which encoder units run together."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from tpu_mm.request import MultiModalItem
from tpu_mm.scheduling.limits import ENCODER_PAGE_SIZE, SchedulerLimits, best_batch, pages_for
from tpu_mm.scheduling.output import EncoderInput
from tpu_mm.scheduling.request import Request


@dataclass(eq=False)
class CacheEntry:
    pages: list[int]
    rows: np.ndarray  # the pool row of each of the item's rows
    encoded: set[int] = field(default_factory=set)  # pieces
    read: bool = False  # by a prefill; until then it was only encoded early

    def encode(self, item: MultiModalItem, index: int) -> EncoderInput:
        """Book one of its pieces."""
        self.encoded.add(index)
        piece, first = item.units[index], item.unit_starts[index]
        return EncoderInput(item.encoder, piece, self.rows[first : first + piece.num_embeds])


class EncoderCacheManager:
    """An item is pinned while a plan reads or writes it. Others are evicted least recently used first."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages))
        self._items: OrderedDict[bytes, CacheEntry] = OrderedDict()
        self._pinned: dict[bytes, CacheEntry] = {}

    @property
    def num_available_pages(self) -> int:
        """Pages that are empty or can be evicted."""
        return len(self._free) + sum(len(resident.pages) for resident in self._items.values())

    def holds(self, item: MultiModalItem) -> bool:
        """Whether an earlier prefill has left any of it."""
        resident = self._find(item)
        return bool(resident and resident.encoded and resident.read)

    def missing(self, item: MultiModalItem) -> list[int]:
        """Its pieces that are neither encoded nor planned to be."""
        resident = self._find(item)
        return [index for index in range(len(item.units)) if not resident or index not in resident.encoded]

    def pin(self, item: MultiModalItem) -> CacheEntry | None:
        """The item's place in the pool, or None if the pinned items leave no room."""
        resident = self._pinned.get(item.key) or self._items.pop(item.key, None) or self._allocate(item.num_embeds)
        if resident:
            self._pinned[item.key] = resident
        return resident

    def unpin_all(self) -> None:
        self._items.update(self._pinned)
        self._pinned.clear()

    def reset(self) -> None:
        while self._items:
            self._evict()

    def _find(self, item: MultiModalItem) -> CacheEntry | None:
        return self._pinned.get(item.key) or self._items.get(item.key)

    def _allocate(self, rows: int) -> CacheEntry | None:
        count = pages_for(rows, ENCODER_PAGE_SIZE)
        if count > self.num_available_pages:
            return None
        while len(self._free) < count:
            self._evict()
        pages = [self._free.pop() for _ in range(count)]
        return CacheEntry(
            pages,
            (np.array(pages, np.int32)[:, None] * ENCODER_PAGE_SIZE + np.arange(ENCODER_PAGE_SIZE)).ravel()[:rows],
        )

    def _evict(self) -> None:
        self._free += self._items.popitem(last=False)[1].pages


CANDIDATES = 16  # the most due pieces, early pieces and requests that are looked at for one batch


def in_batches(
    due: list[EncoderInput], line: Iterable[Request], pool: EncoderCacheManager, limits: SchedulerLimits
) -> list[EncoderInput]:
    """`line` has the requests with a prefill ahead of them, the next first."""
    items = list({item.key: item for item in _soon_needed(line, limits)}.values())
    spare, batches = (
        limits.max_num_encoder_embeds - sum(each.unit.num_embeds for each in due),
        list[list[EncoderInput]](),
    )
    while due:
        encoder = due[0].encoder
        buckets = limits.encoder_buckets.get(encoder, (due[0].unit.num_embeds,))
        own = [each for each in due if each.encoder == encoder][:CANDIDATES]
        missing = ((item, index) for item in items if item.encoder == encoder for index in pool.missing(item))
        early = list(islice(missing, CANDIDATES))
        sizes = [each.unit.num_embeds for each in own], [item.units[index].num_embeds for item, index in early]
        chosen = best_batch(buckets, *sizes, spare)
        batches.append(batch := [own[place] for place in chosen if place < len(own)])
        due = [each for each in due if each not in batch]
        for item, index in [early[place - len(own)] for place in chosen if place >= len(own)]:
            if resident := pool.pin(item):
                batch.append(resident.encode(item, index))
                spare -= item.units[index].num_embeds
    return [replace(each, batch=number) for number, batch in enumerate(batches) for each in batch]


def _soon_needed(line: Iterable[Request], limits: SchedulerLimits) -> Iterator[MultiModalItem]:
    """No more than half of the pool, or one could be evicted before its turn."""
    room = limits.num_encoder_pages * ENCODER_PAGE_SIZE // 2
    for sequence in islice(line, CANDIDATES):
        for placeholder in sequence.request.prompt.placeholders:
            if sequence.slot is None or placeholder.start >= sequence.num_computed_tokens:
                if (room := room - placeholder.item.num_embeds) < 0:
                    return
                yield placeholder.item
