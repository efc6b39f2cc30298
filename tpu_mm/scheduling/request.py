"""One request's progress through the scheduler."""

from collections.abc import Iterable

from tpu_mm.request import EngineCoreRequest, Span


class Request:
    def __init__(self, core_request: EngineCoreRequest, atomic_spans: list[Span]) -> None:
        self.request_id = core_request.request_id
        self.turn_id = core_request.turn_id
        self.priority = core_request.priority
        self.prompt = core_request.prompt
        self.params = core_request.params
        self.token_arrays = core_request.token_arrays
        self.seed = core_request.seed
        self.eos_token_ids = core_request.eos_token_ids
        self.atomic_spans = atomic_spans  # no prefill chunk may end inside one
        self.num_prompt_tokens = len(self.prompt.token_ids)
        self.max_seq_len = self.num_prompt_tokens + core_request.max_tokens
        self.needs_bitmask = bool(self.params.structured_outputs) or self.prompt.has_bans
        self.stop_token_ids = frozenset(self.params.stop_token_ids or ())
        if not self.params.ignore_eos:
            self.stop_token_ids |= self.eos_token_ids

        self.token_ids = list(self.prompt.token_ids)  # and then the output, as far as the host has seen it
        self.num_output_placeholders = 0  # tokens that are scheduled to be sampled, but have not come back yet
        self.num_computed_tokens = 0  # tokens whose KV is written, or is scheduled to be
        # Those of `read_positions` that no step has read yet, or None. Preemption does not bring any back.
        self.unread_positions = core_request.read_positions
        self.slot: int | None = None  # None while it waits
        self.has_started = False  # whether it has ever had a slot
        self.is_finished = False
        # While `num_computed_tokens` is below this, the request's next step is one more token and nothing else: it
        # takes and frees no page, waits for no late bitmask, and reaches no limit.
        self.fast_decode_until = 0

        # `KVCacheManager` keeps these.
        self.page_hashes: list[bytes] = []  # of its first full pages, computed on demand
        self.has_borrowed_pages = False  # whether it has ever started from the prefix cache
        self.skips_prefix_cache = False

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_output_placeholders


def boundary_before(spans: Iterable[Span], index: int) -> int:
    """`index`, or if that lies inside one of the spans, the start of that span."""
    for start, end in spans:
        if start < index < end:
            return start
    return index
