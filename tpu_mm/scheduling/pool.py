"""The accounts of the embedding pool, which is also the encoder cache."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from tpu_mm.records.plan import Encode
from tpu_mm.records.request import Item
from tpu_mm.scheduling.limits import POOL_PAGE, pages_for


@dataclass(eq=False)
class Resident:
    pages: list[int]
    rows: np.ndarray  # the pool row of each of the item's rows
    encoded: set[int] = field(default_factory=set)  # pieces
    read: bool = False  # by a prefill; until then it was only encoded early

    def encode(self, item: Item, index: int) -> Encode:
        """Book one of its pieces."""
        self.encoded.add(index)
        piece, first = item.pieces[index], item.piece_starts[index]
        return Encode(item.encoder, piece, self.rows[first : first + piece.rows])


class EmbeddingPool:
    """An item is pinned while a plan reads or writes it. Others are evicted least recently used first."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages))
        self._items: OrderedDict[bytes, Resident] = OrderedDict()
        self._pinned: dict[bytes, Resident] = {}

    @property
    def available(self) -> int:
        """Pages that are empty or can be evicted."""
        return len(self._free) + sum(len(resident.pages) for resident in self._items.values())

    def holds(self, item: Item) -> bool:
        """Whether an earlier prefill has left any of it."""
        resident = self._find(item)
        return bool(resident and resident.encoded and resident.read)

    def missing(self, item: Item) -> list[int]:
        """Its pieces that are neither encoded nor planned to be."""
        resident = self._find(item)
        return [index for index in range(len(item.pieces)) if not resident or index not in resident.encoded]

    def pin(self, item: Item) -> Resident | None:
        """The item's place in the pool, or None if the pinned items leave no room."""
        resident = self._pinned.get(item.key) or self._items.pop(item.key, None) or self._allocate(item.rows)
        if resident:
            self._pinned[item.key] = resident
        return resident

    def unpin_all(self) -> None:
        self._items.update(self._pinned)
        self._pinned.clear()

    def forget(self) -> None:
        while self._items:
            self._evict()

    def _find(self, item: Item) -> Resident | None:
        return self._pinned.get(item.key) or self._items.get(item.key)

    def _allocate(self, rows: int) -> Resident | None:
        count = pages_for(rows, POOL_PAGE)
        if count > self.available:
            return None
        while len(self._free) < count:
            self._evict()
        pages = [self._free.pop() for _ in range(count)]
        return Resident(pages, (np.array(pages, np.int32)[:, None] * POOL_PAGE + np.arange(POOL_PAGE)).ravel()[:rows])

    def _evict(self) -> None:
        self._free += self._items.popitem(last=False)[1].pages
