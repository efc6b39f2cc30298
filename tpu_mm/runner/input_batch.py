"""The running requests' tokens, pages and sampling options, and their packing into a step's arrays."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tpu_mm.kernels.sampler import LARGEST, SamplingMetadata
from tpu_mm.request import TEXT
from tpu_mm.runner.shapes import Shapes
from tpu_mm.scheduling.output import NewRequestData, SamplerOutput, SchedulerOutput

Record = TypeVar("Record", bound=tuple[Any, ...])


class Packing(Generic[Record]):
    """The fields lie one after the other, along the last axis. Each has 4-byte values, or is None."""

    def __init__(self, like: Record, rows: tuple[int, ...] = ()) -> None:
        """`rows` is a first axis that all the fields share, and that the packed array keeps."""
        self._like = like
        parts = [each.view(np.int32).reshape(*rows, -1) for each in like if each is not None]
        self.usual = np.concatenate(parts, axis=-1)  # `like`, packed
        ends = list(accumulate(part.shape[-1] for part in parts))
        self._spans = dict(zip((n for n, each in enumerate(like) if each is not None), map(slice, [0, *ends], ends)))

    def fields(self, packed: Any) -> Record:
        """On the host, they are views of it."""
        fields = list(self._like)
        for number, span in self._spans.items():
            fields[number] = packed[..., span].view(fields[number].dtype).reshape(fields[number].shape)
        return type(self._like)(*fields)


def pack_sampled(sampled: SamplerOutput) -> jax.Array:
    """In a graph."""
    return jnp.hstack([jax.lax.bitcast_convert_type(each, jnp.int32).reshape(len(each), -1) for each in sampled])


def unpack_sampled(table: np.ndarray) -> SamplerOutput:
    """On the host."""
    reals, middle = table.view(np.float32), (table.shape[1] + 3) // 2
    return SamplerOutput(table[:, 0], reals[:, 1], table[:, 2], table[:, 3:middle], reals[:, middle:])


ON_DEVICE = -1  # in place of a token id: the slot's last sampled token, which the host may not have seen yet


class ModelInputs(NamedTuple):
    """A decode graph's input, beside the page table."""

    token_ids: Any  # [tokens]
    slots: Any  # [tokens]
    positions: Any  # [axes, tokens]
    pool_rows: Any  # [tokens] or TEXT
    slot_mapping: Any  # [tokens] where each token's keys and values go
    seq_lens: Any  # [requests]
    query_start_loc: Any  # [requests + 1]
    num_seqs: Any  # [1]
    logits_indices: Any  # [requests] the tokens whose logits are wanted
    bidirectional_ends: Any  # [tokens] as in `Prompt`, but as places in the batch; None for a causal model


def batch_packing(shapes: Shapes, axes: int, tokens: int) -> Packing[ModelInputs]:
    """Its usual values are all padding."""

    def filled(*shape: int, value: int = 0) -> np.ndarray:
        return np.full(shape, value, np.int32)

    empty = ModelInputs(
        token_ids=filled(tokens),
        slots=filled(tokens),
        positions=filled(axes, tokens),
        pool_rows=filled(tokens, value=TEXT),
        slot_mapping=filled(tokens, value=shapes.num_kv_pages * shapes.page_size),
        seq_lens=filled(shapes.max_num_seqs),
        query_start_loc=filled(shapes.max_num_seqs + 1),
        num_seqs=filled(1),
        logits_indices=filled(shapes.max_num_seqs),
        bidirectional_ends=filled(tokens) if shapes.bidirectional else None,
    )
    return Packing(empty)


class InputBatch:
    """A join fills in a request's tables to their end, so a step is a few lookups however long the contexts are."""

    def __init__(self, shapes: Shapes, axes: int) -> None:
        self._shapes, self._axes = shapes, axes
        self.packings = {tokens: batch_packing(shapes, axes, tokens) for tokens in shapes.token_buckets}
        self._counting = np.arange(max(shapes.max_model_len, shapes.token_buckets[-1]), dtype=np.int32)
        # For each token: its id, its positions, and how far ahead its horizon is.
        self._tokens = np.zeros((shapes.max_num_seqs, shapes.max_model_len, 1 + axes + shapes.bidirectional), np.int32)
        self._page_table = np.zeros((shapes.max_num_seqs, shapes.max_pages_per_request), np.int32)
        self._pages = [0] * shapes.max_num_seqs  # entries of the table that are in use
        self._prompt = np.zeros(shapes.max_num_seqs, np.int32)  # its length
        self._known = np.zeros(shapes.max_num_seqs, np.int32)  # tokens that came with the join
        self._computed = np.zeros(shapes.max_num_seqs, np.int32)

    def join(self, join: NewRequestData) -> None:
        slot, known, prompt = join.slot, len(join.token_ids), join.positions.shape[1]
        table, positions = self._tokens[slot], slice(1, 1 + self._axes)
        table[:known, 0], table[known:, 0] = join.token_ids, ON_DEVICE
        table[:prompt, positions] = join.positions.T
        table[prompt:, positions] = self._counting[: len(table) - prompt, None] + (join.positions.max() + 1)
        table[:, positions.stop :] = 0
        if join.bidirectional_ends is not None and self._shapes.bidirectional:
            table[:prompt, -1] = np.maximum(join.bidirectional_ends - self._counting[:prompt], 0)
        self._prompt[slot], self._known[slot], self._computed[slot], self._pages[slot] = (
            prompt,
            known,
            join.num_computed_tokens,
            0,
        )

    def add_pages(self, slot: int, pages: list[int]) -> None:
        self._page_table[slot, self._pages[slot] : self._pages[slot] + len(pages)] = pages
        self._pages[slot] += len(pages)

    def rewind(self, slot: int) -> None:
        """Its last token will run again."""
        self._computed[slot] -= 1

    def advance(
        self, plan: SchedulerOutput, bucket: int
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
        """The packed batch and the page table; the slots to sample; and how many tokens each of those has drawn.

        The arrays are new, because the device reads them after the call returns.
        """
        requests, page_size = len(plan.slots), self._shapes.page_size
        slots, counts = (
            np.fromiter(plan.slots, np.intp, requests),
            np.fromiter(plan.num_scheduled_tokens, np.intp, requests),
        )
        ends = counts.cumsum()
        computed = self._computed[slots] = self._computed[slots] + counts
        tokens, owner = int(ends[-1]), slots.repeat(counts)
        index = self._counting[:tokens] + (computed - ends).repeat(counts)  # within its request
        rows, sampling = self._tokens[owner, index].T, (computed >= self._known[slots]).nonzero()[0]

        batch = self.packings[bucket].fields(packed := self.packings[bucket].usual.copy())
        batch.token_ids[:tokens], batch.slots[:tokens] = rows[0], owner
        batch.positions[:, :tokens] = rows[1 : 1 + self._axes]
        if batch.bidirectional_ends is not None:
            batch.bidirectional_ends[:tokens] = np.where(rows[-1], self._counting[:tokens] + rows[-1], 0)
        for place, pool_rows in plan.embeds:
            batch.pool_rows[place : place + len(pool_rows)] = pool_rows
        page, offset = np.divmod(index, page_size)
        batch.slot_mapping[:tokens] = self._page_table[owner, page] * page_size + offset
        batch.seq_lens[:requests] = computed
        batch.query_start_loc[1 : requests + 1], batch.query_start_loc[requests + 1 :] = ends, tokens
        batch.num_seqs[0] = requests
        batch.logits_indices[: len(sampling)] = ends[sampling] - 1
        page_table = np.empty_like(self._page_table)
        self._page_table.take(slots, axis=0, out=page_table[:requests], mode="clip")
        page_table[requests:] = 0
        return (packed, page_table), slots[sampling], (computed - self._prompt[slots])[sampling]


def empty_settings(rows: int, slots: int) -> SamplingMetadata:
    """All padding: rows that ask for no work and write no slot."""
    whole, real = np.int32, np.float32
    return SamplingMetadata(
        slot=np.full(rows, slots, whole),
        seed=np.zeros((rows, 2), np.uint32),
        drawn=np.zeros(rows, whole),
        temperature=np.zeros(rows, real),
        top_k=np.zeros(rows, whole),
        top_p=np.ones(rows, real),
        min_p=np.zeros(rows, real),
        adjusted=np.zeros(rows, whole),
        repetition_penalty=np.ones(rows, real),
        presence_penalty=np.zeros(rows, real),
        frequency_penalty=np.zeros(rows, real),
        logprobs=np.full(rows, -1, whole),
    )


def settings_packing(rows: int, slots: int) -> Packing[SamplingMetadata]:
    return Packing(empty_settings(rows, slots), (rows,))


def all_allowed(rows: int, vocab: int) -> np.ndarray:
    return np.full((rows, -(-vocab // 32)), 2**32 - 1, np.uint32)


class SamplingBatch:
    def __init__(self, slots: int, vocab: int) -> None:
        self._slots, self._vocab = slots, vocab
        packing = settings_packing(slots + 1, slots)  # the last row stays padding
        self._packed, self._table = packing.usual, packing.fields(packing.usual)
        self._min_tokens = np.zeros(slots, np.int64)
        self._restricted = np.zeros(slots, bool)
        self._allowed, self._allowed_early = all_allowed(slots, vocab), all_allowed(slots, vocab)

    def join(self, join: NewRequestData) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows to put in the slot's `seen` and `bias` on the device, if the request needs them."""
        slot, params = join.slot, join.params
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        row = SamplingMetadata(
            slot,
            divmod(int(join.seed) % 2**64, 2**32),
            0,
            params.temperature,
            params.top_k if 0 < params.top_k < self._vocab else 0,
            params.top_p,
            params.min_p,
            bool(params.logit_bias) or penalties != (1, 0, 0),
            *penalties,
            -1 if params.logprobs is None else params.logprobs,
        )
        for column, value in zip(self._table, row):
            column[slot] = value

        self._min_tokens[slot] = min(params.min_tokens, 2**31)
        self._restricted[slot] = bool(params.allowed_token_ids)
        if params.min_tokens or params.allowed_token_ids:
            self._allowed[slot] = self._bits(params.allowed_token_ids) if params.allowed_token_ids else 2**32 - 1
            stops = self._bits(join.eos_token_ids.union(params.stop_token_ids or ()))
            self._allowed_early[slot] = self._allowed[slot] & ~stops
        return self._adjustments(join) if row.adjusted else None

    def pack(self, slots: np.ndarray, drawn: np.ndarray, bucket: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The packed settings, and the bitmask of allowed tokens unless it is all ones."""
        self._table.drawn[slots] = drawn
        rows = np.full(bucket, self._slots)
        rows[: len(slots)] = slots
        settings = self._packed[rows]
        early, restricted = drawn < self._min_tokens[slots], self._restricted[slots]
        if not (early | restricted).any():
            return settings, None
        allowed = all_allowed(bucket, self._vocab)
        allowed[np.flatnonzero(restricted)] = self._allowed[slots[restricted]]
        allowed[np.flatnonzero(early)] = self._allowed_early[slots[early]]
        return settings, allowed

    def withdraw(self, settings: np.ndarray, row: int) -> int:
        """Make a row of packed settings padding. Returns its slot."""
        slot, settings[row] = int(settings[row, 0]), self._packed[-1]
        return slot

    def _bits(self, tokens: Collection[int]) -> np.ndarray:
        flags = np.zeros(self._allowed.shape[1] * 32, bool)
        flags[[token for token in tokens if token < self._vocab]] = True
        return np.packbits(flags, bitorder="little").view("<u4")

    def _adjustments(self, join: NewRequestData) -> tuple[np.ndarray, np.ndarray]:
        prompt, answer = np.split(join.token_ids, [join.positions.shape[1]])
        seen = 2 * np.bincount(answer, minlength=self._vocab).astype(np.int32)
        seen[prompt[prompt < self._vocab]] |= 1
        bias, given = np.zeros(self._vocab, np.float32), join.params.logit_bias or {}
        bias[list(given)] = np.clip(list(given.values()), -LARGEST, LARGEST)
        return seen, bias
