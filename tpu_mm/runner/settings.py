"""Each running request's sampling options, as the sampler's arrays."""

from collections.abc import Collection

import numpy as np

from tpu_mm.kernels.sampling import LARGEST, Settings
from tpu_mm.records.plan import Join
from tpu_mm.runner.transfers import Packing


def empty_settings(rows: int, slots: int) -> Settings:
    """All padding: rows that ask for no work and write no slot."""
    whole, real = np.int32, np.float32
    return Settings(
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


def settings_packing(rows: int, slots: int) -> Packing[Settings]:
    return Packing(empty_settings(rows, slots), (rows,))


def all_allowed(rows: int, vocab: int) -> np.ndarray:
    return np.full((rows, -(-vocab // 32)), 2**32 - 1, np.uint32)


class SlotSettings:
    def __init__(self, slots: int, vocab: int) -> None:
        self._slots, self._vocab = slots, vocab
        packing = settings_packing(slots + 1, slots)  # the last row stays padding
        self._packed, self._table = packing.usual, packing.fields(packing.usual)
        self._min_tokens = np.zeros(slots, np.int64)
        self._restricted = np.zeros(slots, bool)
        self._allowed, self._allowed_early = all_allowed(slots, vocab), all_allowed(slots, vocab)

    def join(self, join: Join) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows to put in the slot's `seen` and `bias` on the device, if the request needs them."""
        slot, params = join.slot, join.params
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        row = Settings(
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

    def _adjustments(self, join: Join) -> tuple[np.ndarray, np.ndarray]:
        prompt, answer = np.split(join.token_ids, [join.positions.shape[1]])
        seen = 2 * np.bincount(answer, minlength=self._vocab).astype(np.int32)
        seen[prompt[prompt < self._vocab]] |= 1
        bias, given = np.zeros(self._vocab, np.float32), join.params.logit_bias or {}
        bias[list(given)] = np.clip(list(given.values()), -LARGEST, LARGEST)
        return seen, bias
