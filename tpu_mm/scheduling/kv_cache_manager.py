"""Which request owns each KV page, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from tpu_mm.scheduling.limits import pages_for
from tpu_mm.scheduling.request import Request, boundary_before


class KVCacheManager:
    """Hands out pages, which vLLM calls blocks.

    A full page is known by a hash of the prefix that it ends, so requests with the same prefix share it. A free page
    stays in the prefix cache until it is needed for something else, least recently used first.
    """

    def __init__(self, num_pages: int, page_size: int, prefix_caching: bool) -> None:
        self._page_size = page_size
        self._prefix_caching = prefix_caching
        self._ref_counts = [0] * num_pages
        self._free_pages: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_pages))  # the next to go is first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_free_pages(self) -> int:
        return len(self._free_pages)

    def allocate(self, request: Request) -> int | None:
        """Give a waiting request pages for all its tokens, and return how many of those the prefix cache held.

        Returns None, and changes nothing, if too few pages are free.
        """
        cached_pages = self._find_cached_prefix(request)
        num_new_pages = pages_for(request.num_tokens, self._page_size) - len(cached_pages)
        pages = self._take_pages(num_new_pages, cached_pages)
        if pages is None:
            return None
        request.pages = pages
        request.num_cached_pages = len(cached_pages)
        request.has_borrowed_pages |= bool(cached_pages)
        return len(cached_pages) * self._page_size

    def append_page(self, request: Request) -> int | None:
        """Give a running request one more page, and return it. None if no page is free."""
        pages = self._take_pages(1)
        if pages is None:
            return None
        request.pages += pages
        return pages[0]

    def cache_full_pages(self, request: Request) -> None:
        """Offer the prefix cache each page that is full of computed tokens whose ids the host knows."""
        if not self._prefix_caching:
            return
        num_full_pages = min(request.num_computed_tokens, len(request.token_ids)) // self._page_size
        for index in range(request.num_cached_pages, num_full_pages):
            page_hash = self._page_hash(request, index)
            if page_hash not in self._page_by_hash:
                page = request.pages[index]
                self._page_by_hash[page_hash] = page
                self._hash_by_page[page] = page_hash
        request.num_cached_pages = num_full_pages

    def free(self, request: Request) -> None:
        """Take back a request's pages. The full ones stay in the prefix cache."""
        self.cache_full_pages(request)
        # A prefix's tail is useless without its head, so the tail is queued to be reused first.
        for page in reversed(request.pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free_pages[page] = None
                self._free_pages.move_to_end(page, last=page in self._hash_by_page)
        request.pages = []

    def evict_prefix(self, request: Request) -> None:
        """Drop every page that the request has read or written from the prefix cache."""
        for page_hash in request.page_hashes:
            if page_hash in self._page_by_hash:
                self._evict(self._page_by_hash[page_hash])

    def reset_prefix_cache(self) -> None:
        self._page_by_hash.clear()
        self._hash_by_page.clear()

    def _find_cached_prefix(self, request: Request) -> list[int]:
        """The pages of the longest cached prefix that the request can start from."""
        if not self._prefix_caching or request.skips_prefix_cache:
            return []
        max_pages = (len(request.token_ids) - 1) // self._page_size  # the last token must run, for its logits
        pages = []
        for index in range(max_pages):
            page = self._page_by_hash.get(self._page_hash(request, index))
            if page is None:
                break
            pages.append(page)
        # The prefix may not end inside a bidirectional span.
        num_tokens = len(pages) * self._page_size
        while boundary_before(request.prompt.atomic_spans, num_tokens) < num_tokens:
            pages.pop()
            num_tokens -= self._page_size
        return pages

    def _take_pages(self, num_new_pages: int, cached_pages: Sequence[int] = ()) -> list[int] | None:
        """The cached pages followed by new ones. None, and no change, if too few are free."""
        num_free_cached = sum(page in self._free_pages for page in cached_pages)
        if num_new_pages + num_free_cached > self.num_free_pages:
            return None
        for page in cached_pages:
            self._free_pages.pop(page, None)
        pages = list(cached_pages)
        for _ in range(num_new_pages):
            page, _ = self._free_pages.popitem(last=False)
            if page in self._hash_by_page:
                self._evict(page)
            pages.append(page)
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def _evict(self, page: int) -> None:
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]

    def _page_hash(self, request: Request, index: int) -> bytes:
        hashes = request.page_hashes
        while len(hashes) <= index:
            parent_hash = hashes[-1] if hashes else hashlib.sha256(request.prompt.cache_salt.encode()).digest()
            start = len(hashes) * self._page_size
            hashes.append(_hash_page(request, parent_hash, start=start, end=start + self._page_size))
        return hashes[index]


def _hash_page(request: Request, parent_hash: bytes, *, start: int, end: int) -> bytes:
    """A hash of all that the KV of tokens `start` to `end` depends on. `parent_hash` covers what comes before them."""
    prompt = request.prompt
    hasher = hashlib.sha256(parent_hash)
    hasher.update(array("i", request.token_ids[start:end]))
    hasher.update(array("i", [prompt.rope_length]))
    for placeholder in prompt.placeholders:
        if placeholder.overlaps(start, end):
            hasher.update(placeholder.item.key)
            hasher.update(array("i", [placeholder.start]))
    for span_start, span_end in prompt.atomic_spans:
        if not start <= span_start < end:
            continue
        # A bidirectional span's tokens attend to the whole span, even where it goes on past this page.
        hasher.update(array("i", [span_start, span_end]))
        hasher.update(array("i", request.token_ids[span_start:span_end]))
        for placeholder in prompt.placeholders:
            if placeholder.overlaps(span_start, span_end):
                hasher.update(placeholder.item.key)
    return hasher.digest()
