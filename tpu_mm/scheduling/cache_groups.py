"""The kinds of cache that layers have, and how many pages each gets.

Layers of one kind form a cache group. They share a page table, so a page's number means the same tokens in them all.
"""

from dataclasses import dataclass

TOKENS_PER_SAVED_STATE = 4096  # a long prompt saves its recurrent state this often
NUM_PROMPT_STATES = 2  # and any prompt after its media, and at its end


def pages_for(count: int, page_size: int) -> int:
    return -(-count // page_size)


@dataclass(frozen=True)
class CacheGroup:
    window: int = 0  # the tokens that an attention layer sees, its own included. 0 for all
    recurrent: bool = False  # whether a page holds one state, in place of some tokens' keys and values
    cross: bool = False  # whether a page holds one item's keys and values. `EncoderCacheManager` hands those out

    @property
    def name(self) -> str:
        if self.cross:
            return "cross-attention"
        if self.recurrent:
            return "recurrent"
        return f"sliding window of {self.window}" if self.window else "full attention"

    def first_page(self, num_computed_tokens: int, page_size: int) -> int:
        """The first of a request's pages that its next token attends to."""
        if not self.window:
            return 0
        return max(num_computed_tokens - self.window + 1, 0) // page_size


FULL_ATTENTION = CacheGroup()
RECURRENT = CacheGroup(recurrent=True)
CROSS_ATTENTION = CacheGroup(cross=True)


@dataclass(frozen=True, kw_only=True)
class CacheSizes:
    """Every group holds the same number of requests of `max_model_len` tokens."""

    page_size: int
    num_kv_pages: int  # of full attention. They count the tokens even if no layer has such pages
    max_model_len: int
    max_num_batched_tokens: int

    def num_pages(self, group: CacheGroup) -> int:
        held = self.pages_per_request(group)
        num_pages = pages_for(self.num_kv_pages * held, self.pages_per_request(FULL_ATTENTION))
        if group.recurrent:
            return num_pages
        for_one_prefill = self.max_pages_in_step(group) - held
        return min(num_pages + for_one_prefill, self.num_kv_pages)

    def pages_per_request(self, group: CacheGroup) -> int:
        """What a request of the greatest length has while it decodes, with the states that its prompt saved."""
        if group.recurrent:
            return 1 + NUM_PROMPT_STATES + self._max_pages * self.page_size // TOKENS_PER_SAVED_STATE
        return self._pages_seen(group, num_new_tokens=1)

    def max_pages_in_step(self, group: CacheGroup) -> int:
        """The width of an attention group's page table."""
        return self._pages_seen(group, self.max_num_batched_tokens)

    @property
    def _max_pages(self) -> int:
        return min(pages_for(self.max_model_len, self.page_size), self.num_kv_pages)

    def _pages_seen(self, group: CacheGroup, num_new_tokens: int) -> int:
        if not group.window:
            return self._max_pages
        num_tokens = group.window - 1 + num_new_tokens
        most_pages = 1 + pages_for(num_tokens - 1, self.page_size)  # where the first token is the last of its page
        return min(most_pages, self._max_pages)
