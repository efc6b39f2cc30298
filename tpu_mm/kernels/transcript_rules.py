"""Which tokens Whisper may write next: it suppresses some, and its timestamps come in order and in pairs.

The rules depend on the tokens so far, which the host sees a step late. So each slot's progress stays on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NUM_TOKENS_AFTER_LANGUAGES = 5  # up to <|notimestamps|>: two tasks, two markers of earlier text, and no speech
NO_TIMESTAMP = -1


class Mode(IntEnum):
    FREE = 0  # no rule applies
    TEXT = 1  # tokens are suppressed
    TIMED = 2  # that, and the rules for timestamps


class Stage(IntEnum):
    """What a transcript ends with."""

    EMPTY = 0
    OPENED = 1  # a timestamp that starts a phrase
    IN_PHRASE = 2
    CLOSED = 3  # a timestamp that ends a phrase


class Progress(NamedTuple):
    """All that the rules need to know of a transcript."""

    stage: Any
    last_timestamp: Any  # counted from the first timestamp's token, or NO_TIMESTAMP


class TranscriptMetadata(NamedTuple):
    """A row for each request to sample."""

    mode: Any
    # A request takes its slot with this many tokens of output and this progress. Later, the slot's own counts.
    num_known_output_tokens: Any
    known_progress: Progress


@dataclass(frozen=True, kw_only=True)
class TranscriptRules:
    """A checkpoint's tokens. The vocabulary has text, the end token, the header's tokens, and then the timestamps."""

    eos_token_id: int
    start_token_id: int
    no_timestamps_token_id: int
    is_multilingual: bool
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]
    max_initial_timestamp: int | None  # counted from the first

    @property
    def first_timestamp_id(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def no_speech_token_id(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def language_token_ids(self) -> range:
        if not self.is_multilingual:
            return range(0)
        return range(self.start_token_id + 1, self.no_timestamps_token_id - NUM_TOKENS_AFTER_LANGUAGES)

    def mode_after(self, prompt_token_ids: Sequence[int]) -> Mode:
        """Where a prompt stops before its task, the model must write the rest of a header, which the rules forbid."""
        last_token = prompt_token_ids[-1]
        if self.is_multilingual and (last_token == self.start_token_id or last_token in self.language_token_ids):
            return Mode.FREE
        return Mode.TEXT if self.no_timestamps_token_id in self._from_start(prompt_token_ids) else Mode.TIMED

    def progress_of(self, prompt_token_ids: Sequence[int], output_token_ids: Sequence[int]) -> Progress:
        """On the host. What a prompt has after its header is the start of the transcript."""
        header_ids = range(self.start_token_id, self.first_timestamp_id)
        prefix = [token for token in self._from_start(prompt_token_ids) if token not in header_ids]
        progress = Progress(Stage.EMPTY, NO_TIMESTAMP)
        for token in (*prefix, *output_token_ids):
            progress = self.advance(progress, token, where=np.where)
        return progress

    def advance(self, progress: Progress, token: Any, where: Any = jnp.where) -> Progress:
        is_timestamp = token >= self.first_timestamp_id
        after_timestamp = where(progress.stage == Stage.IN_PHRASE, Stage.CLOSED, Stage.OPENED)
        return Progress(
            stage=where(is_timestamp, after_timestamp, Stage.IN_PHRASE),
            last_timestamp=where(is_timestamp, token - self.first_timestamp_id, progress.last_timestamp),
        )

    def apply(self, scores: jax.Array, *, mode: jax.Array, progress: Progress, is_first: jax.Array) -> jax.Array:
        """Gives [rows, vocab] scores minus infinity for each token that the rules forbid."""
        vocab_size = scores.shape[1]
        token_ids = jnp.arange(vocab_size)
        is_suppressed = _is_among(self.suppress_tokens, vocab_size)
        is_suppressed |= is_first[:, None] & _is_among(self.begin_suppress_tokens, vocab_size)
        is_timed = (mode == Mode.TIMED)[:, None]
        is_banned = (mode != Mode.FREE)[:, None] & is_suppressed
        is_banned |= is_timed & self._is_out_of_turn(token_ids, progress)
        scores = jnp.where(is_banned, -jnp.inf, scores)

        # A timestamp's probability is spread over neighbouring times, so they compete with other tokens together.
        timestamps_score = jax.nn.logsumexp(scores[:, self.first_timestamp_id :], axis=1, keepdims=True)
        best_other_score = scores[:, : self.first_timestamp_id].max(axis=1, keepdims=True)
        needs_timestamp = is_timed & (timestamps_score > best_other_score)
        return jnp.where(needs_timestamp & (token_ids < self.first_timestamp_id), -jnp.inf, scores)

    def _is_out_of_turn(self, token_ids: jax.Array, progress: Progress) -> jax.Array:
        """[rows, vocab]. A row may have one range of timestamps, and the other tokens from some id on."""
        stage = progress.stage
        num_timestamps = len(token_ids) - self.first_timestamp_id
        max_initial = num_timestamps if self.max_initial_timestamp is None else self.max_initial_timestamp
        # A phrase may start when the one before it ends, but it must take time.
        earliest = jnp.where(stage == Stage.CLOSED, progress.last_timestamp, progress.last_timestamp + 1)
        latest = jnp.select([stage == Stage.EMPTY, stage == Stage.OPENED], [max_initial, NO_TIMESTAMP], num_timestamps)
        first_other_id = jnp.select(
            [stage == Stage.EMPTY, stage == Stage.CLOSED], [self.first_timestamp_id, self.eos_token_id], 0
        )
        timestamps = token_ids - self.first_timestamp_id
        is_allowed_timestamp = (earliest[:, None] <= timestamps) & (timestamps <= latest[:, None])
        is_allowed_other = (first_other_id[:, None] <= token_ids) & (token_ids < self.no_timestamps_token_id)
        return ~(is_allowed_timestamp | is_allowed_other)

    def _from_start(self, prompt_token_ids: Sequence[int]) -> Sequence[int]:
        """Without the text of an earlier window, which comes before the start token."""
        starts = [index for index, token in enumerate(prompt_token_ids) if token == self.start_token_id]
        return prompt_token_ids[max(starts, default=0) :]


def _is_among(listed_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    return np.isin(np.arange(vocab_size), listed_ids)
