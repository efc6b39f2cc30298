"""Who owns each KV page, and which pages hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class KVCacheManager:
    """A free page keeps its prefix until it is needed for another, least recently used first."""

    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(count))
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._free)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for each in hashes:
            if each not in self._page_of:
                break
            pages.append(self._page_of[each])
        return pages

    def allocate(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The shared pages and then `count` empty ones, or None and no change if there are too few."""
        if count + sum(page in self._free for page in shared) > self.num_free_pages:
            return None
        for page in shared:
            self._free.pop(page, None)
        empty = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in empty:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
        pages = [*shared, *empty]
        for page in pages:
            self._users[page] += 1
        return pages

    def cache_full_page(self, page: int, prefix: bytes) -> None:
        if prefix not in self._page_of:
            self._page_of[prefix], self._hash_of[page] = page, prefix

    def free(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's tail is useless without its head, so the tail goes first
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of)

    def reset_prefix_cache(self) -> None:
        self._page_of.clear()
        self._hash_of.clear()
