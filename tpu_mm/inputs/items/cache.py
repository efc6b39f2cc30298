"""Processed media, kept up to a size, for any number of threads."""

import threading
from collections.abc import Callable

from cachetools import LRUCache

from tpu_mm.records.request import Item
from tpu_mm.records.tally import Hits


class ItemCache:
    def __init__(self, capacity: int) -> None:
        self._items: LRUCache[bytes, Item] = LRUCache(capacity, lambda item: item.nbytes)
        self._lock, self.hits = threading.Lock(), Hits()

    def get(self, key: bytes, make: Callable[[bytes], Item]) -> Item:
        with self._lock:
            item = self._items.get(key)
            self.hits.add(1, item is not None)
        if item is not None:
            return item
        if (made := make(key)).nbytes <= self._items.maxsize:
            with self._lock:
                self._items[key] = made
        return made

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
