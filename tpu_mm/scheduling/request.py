"""One request's progress."""

import hashlib
from array import array
from collections.abc import Iterable

from tpu_mm.request import EngineCoreRequest, Span


class Request:
    def __init__(self, request: EngineCoreRequest, page_size: int, unsplittable: list[Span]) -> None:
        self.request_id = request.request_id
        self.request, self.page_size, self.atomic_spans = request, page_size, unsplittable
        self.token_ids = list(request.prompt.token_ids)  # and the answer, as far as the host has seen it
        self.num_output_placeholders = 0  # tokens that are planned to be sampled, but not seen yet
        self.num_computed_tokens = 0  # tokens whose KV is written, or planned to be
        self.slot: int | None = None  # None while it waits
        self.pages: list[int] = []
        self.num_cached_pages = 0  # pages offered to the prefix cache
        self.num_cached_tokens: int | None = None  # prompt tokens that the prefix cache held when it first joined
        # While `computed` is below this, a step is one more token and nothing else: no page, no limit, no grammar.
        self.fast_decode_until = 0
        self.ended = False
        self.max_seq_len = len(self.token_ids) + request.max_tokens
        params = request.params
        self.stops = frozenset(params.stop_token_ids or ()) | (
            frozenset() if params.ignore_eos else request.eos_token_ids
        )
        self._hashes: list[bytes] = []

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_output_placeholders

    def page_hash(self, index: int) -> bytes:
        """Names all that a full page's KV depends on: the tokens up to its end, and the items among them."""
        salt = hashlib.sha256(self.request.prompt.cache_salt.encode()).digest()
        while len(self._hashes) <= index:
            start = len(self._hashes) * self.page_size
            end = start + self.page_size
            state = hashlib.sha256(self._hashes[-1] if self._hashes else salt)
            state.update(array("i", self.token_ids[start:end]))
            state.update(array("i", [self.request.prompt.rope_length]))
            for placeholder in self.request.prompt.placeholders:
                if placeholder.start < end and start < placeholder.end:
                    state.update(placeholder.item.key + array("i", [placeholder.start]).tobytes())
            for first, last in self.request.prompt.atomic_spans:
                if start <= first < end:  # tokens in such a span may look ahead, to its end
                    ahead = [p.item.key for p in self.request.prompt.placeholders if p.start < last and first < p.end]
                    state.update(array("i", [first, last, *self.token_ids[first:last]]).tobytes() + b"".join(ahead))
            self._hashes.append(state.digest())
        return self._hashes[index]


def outside(spans: Iterable[Span], edge: int) -> int:
    """`edge`, moved back to the start of the span that it would split."""
    return next((start for start, end in spans if start < edge < end), edge)
