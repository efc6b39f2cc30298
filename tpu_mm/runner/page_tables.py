"""Each slot's pages in each cache group, and from those, where a step's tokens lie in the caches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpu_mm.kernels.attention_metadata import CrossAttentionMetadata, RecurrentMetadata
from tpu_mm.request import SeenItems
from tpu_mm.runner.shapes import Shapes
from tpu_mm.scheduling.cache_groups import CacheGroup
from tpu_mm.scheduling.output import HeldItems, StateSegment


class StepTokenLayout(NamedTuple):
    """Whose tokens a step runs."""

    slots: np.ndarray  # [requests]
    query_lens: np.ndarray  # [requests]
    query_ends: np.ndarray  # [requests] in the batch
    seq_lens: np.ndarray  # [requests] this step's tokens included
    token_slots: np.ndarray  # [tokens]
    token_indices: np.ndarray  # [tokens] within each token's request


class AttentionTable:
    def __init__(self, group: CacheGroup, shapes: Shapes) -> None:
        self._window = group.window
        self._page_size = shapes.page_size
        self._step_shape = shapes.page_table_shape(group)
        self._pages = np.zeros((shapes.max_num_seqs, shapes.max_pages_per_request), np.int32)
        self._num_pages = [0] * shapes.max_num_seqs

    def clear(self, slot: int) -> None:
        self._num_pages[slot] = 0

    def append(self, slot: int, pages: list[int]) -> None:
        start = self._num_pages[slot]
        self._pages[slot, start : start + len(pages)] = pages
        self._num_pages[slot] += len(pages)

    def fill(self, step: StepTokenLayout, *, slot_mapping: np.ndarray, seq_lens: np.ndarray) -> np.ndarray:
        """Fill in this group's rows of a step's inputs, and return its page table, in the order of the batch.

        A window's table starts at its first live page, and so does the context that its kernel is told of. A kernel
        thus never reads a page that has gone to another request.
        """
        num_requests = len(step.slots)
        page_indices, page_offsets = np.divmod(step.token_indices, self._page_size)
        token_pages = self._pages[step.token_slots, page_indices]
        slot_mapping[: len(token_pages)] = token_pages * self._page_size + page_offsets
        seq_lens[:num_requests] = step.seq_lens

        page_table = np.empty(self._step_shape, np.int32)
        page_table[num_requests:] = 0
        if not self._window:
            self._pages.take(step.slots, axis=0, out=page_table[:num_requests], mode="clip")
            return page_table
        num_computed_tokens = step.seq_lens - step.query_lens
        first_pages = np.maximum(num_computed_tokens - self._window + 1, 0) // self._page_size
        seq_lens[:num_requests] -= first_pages * self._page_size
        last_pages = (step.seq_lens - 1) // self._page_size
        columns = np.minimum(first_pages[:, None] + np.arange(page_table.shape[1]), last_pages[:, None])
        page_table[:num_requests] = self._pages[step.slots[:, None], columns]
        return page_table


class StateTable:
    """The page that each slot's recurrent state is updated in."""

    def __init__(self, shapes: Shapes) -> None:
        self._own_pages = np.zeros(shapes.max_num_seqs, np.int32)

    def append(self, slot: int, pages: list[int]) -> None:
        (self._own_pages[slot],) = pages

    def fill(self, step: StepTokenLayout, segments: Sequence[StateSegment], metadata: RecurrentMetadata) -> None:
        """A request's tokens are one segment that updates its own page, unless `segments` has them."""
        ends = step.query_ends
        sources = targets = self._own_pages[step.slots]
        is_decode = step.query_lens == 1
        if segments:
            by_end = {end: StateSegment(end, page, page) for end, page in zip(ends.tolist(), targets.tolist())}
            by_end.update((segment.end, segment) for segment in segments)
            ends, sources, targets = np.array(sorted(by_end.values())).T
            is_decode = (np.diff(ends, prepend=0) == 1) & (ends < segments[0].end)
        num_segments = len(ends)
        metadata.segment_start_loc[1 : num_segments + 1] = ends
        metadata.segment_start_loc[num_segments + 1 :] = ends[-1]
        metadata.sources[:num_segments] = sources
        metadata.targets[:num_segments] = targets
        metadata.num_segments[0] = num_segments
        metadata.num_decodes[0] = num_segments if is_decode.all() else is_decode.argmin()


class ItemTable:
    """The items that each slot cross-attends to, and which of them each of its prompt's tokens sees."""

    def __init__(self, shapes: Shapes) -> None:
        self._pages = np.zeros(_item_table_shape(shapes), np.int32)
        self._num_real_keys = np.zeros_like(self._pages)
        self._seen = np.zeros((len(SeenItems._fields), shapes.max_num_seqs, shapes.max_model_len), np.int32)
        self._last_token = np.zeros(shapes.max_num_seqs, np.int32)  # in `_seen`. Later tokens see what it does

    def assign(self, slot: int, held: HeldItems | None) -> None:
        self._num_real_keys[slot] = 0
        if held is None:
            self._seen[:, slot, 0] = 0
            self._last_token[slot] = 0
            return
        num_items = len(held.pages)
        num_prompt_tokens = len(held.seen.first_item)
        self._pages[slot, :num_items] = held.pages
        self._num_real_keys[slot, :num_items] = held.num_real_keys
        self._seen[:, slot, :num_prompt_tokens] = held.seen
        self._last_token[slot] = num_prompt_tokens - 1

    def fill(self, step: StepTokenLayout, metadata: CrossAttentionMetadata) -> None:
        num_requests = len(step.slots)
        num_tokens = len(step.token_slots)
        metadata.page_table[:num_requests] = self._pages[step.slots]
        metadata.num_real_keys[:num_requests] = self._num_real_keys[step.slots]
        metadata.query_start_loc[1 : num_requests + 1] = step.query_ends
        metadata.query_start_loc[num_requests + 1 :] = num_tokens
        token_indices = np.minimum(step.token_indices, self._last_token[step.token_slots])
        seen = SeenItems(*self._seen[:, step.token_slots, token_indices])
        metadata.first_item[:num_tokens] = seen.first_item
        metadata.end_item[:num_tokens] = seen.end_item
        metadata.sees_padding[:num_tokens] = seen.sees_padding


def no_items(shapes: Shapes, num_tokens: int) -> CrossAttentionMetadata:
    """All padding."""
    return CrossAttentionMetadata(
        page_table=np.zeros(_item_table_shape(shapes), np.int32),
        num_real_keys=np.zeros(_item_table_shape(shapes), np.int32),
        page_size=np.array([shapes.encoder_page_size], np.int32),
        query_start_loc=np.zeros(shapes.max_num_seqs + 1, np.int32),
        first_item=np.zeros(num_tokens, np.int32),
        end_item=np.zeros(num_tokens, np.int32),
        sees_padding=np.zeros(num_tokens, np.int32),
    )


def _item_table_shape(shapes: Shapes) -> tuple[int, int]:
    assert shapes.cross_attention
    return shapes.max_num_seqs, shapes.cross_attention.max_items or shapes.num_encoder_pages


def no_segments(shapes: Shapes, num_tokens: int) -> RecurrentMetadata:
    """All padding. A segment ends with a request's chunk or with a page, and a chunk may start just before either."""
    max_segments = min(num_tokens, 2 * shapes.max_num_seqs + num_tokens // shapes.page_size)
    return RecurrentMetadata(
        segment_start_loc=np.zeros(max_segments + 1, np.int32),
        sources=np.zeros(max_segments, np.int32),
        targets=np.zeros(max_segments, np.int32),
        num_segments=np.zeros(1, np.int32),
        num_decodes=np.zeros(1, np.int32),
    )
