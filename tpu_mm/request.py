"""A prompt as a caller gives it, and a request that is ready to schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NotRequired, TypedDict

import numpy as np

from tpu_mm.sampling_params import SamplingParams

Span = tuple[int, int]  # [start, end)
TEXT = -1  # in place of a row: this position takes its token's embedding


@dataclass(frozen=True, eq=False)
class EncoderUnit:
    """A part of an item that encodes by itself, such as a tile."""

    kwargs: Mapping[str, np.ndarray]  # pieces join along each array's first axis
    num_embeds: int  # how many embeddings it yields


@dataclass(frozen=True, eq=False)
class MultiModalItem:
    """One processed image, video or clip of audio."""

    modality: str
    key: bytes  # a hash of its content and its processor options
    units: tuple[EncoderUnit, ...]
    token_ids: np.ndarray  # [length] what its placeholder expands to
    gather: np.ndarray  # [length] the row of the pieces' output that each of those takes, or TEXT
    encoder: str  # names the graphs that take its pieces
    positions: np.ndarray | None = None  # [axes, length] from its first token's, unless they count up as text does
    around: tuple[str, str] = ("", "")  # plain text before and after its tokens, to be tokenised with its neighbours

    @cached_property
    def unit_starts(self) -> np.ndarray:
        """Each piece's first row, and then the total."""
        return np.cumsum([0, *(piece.num_embeds for piece in self.units)])

    @property
    def num_embeds(self) -> int:
        return int(self.unit_starts[-1])

    @property
    def num_embedded_tokens(self) -> int:
        """How many of its tokens take a row."""
        return int((self.gather != TEXT).sum())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for piece in self.units for array in piece.kwargs.values())


@dataclass(frozen=True, eq=False)
class Placeholder:
    """Where an item stands in a prompt."""

    item: MultiModalItem
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.item.token_ids)


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    positions: np.ndarray  # [axes, tokens] for the rotary embedding; later tokens go on from the largest
    placeholders: tuple[Placeholder, ...] = ()
    # [tokens]: the end of a token's bidirectional span, or 0. A token sees ahead to those that have the same.
    bidirectional_ends: np.ndarray | None = None
    text: str | None = None
    cache_salt: str = ""  # only prompts with the same one share cached pages and media
    rope_length: int = 0  # the length that dynamic rope is scaled to, if it is. The KV of every token depends on it
    has_bans: bool = False  # whether each token of its answer waits for a mask, even with no structured output

    @cached_property
    def atomic_spans(self) -> tuple[Span, ...]:
        """The model needs each of these in one chunk."""
        if self.bidirectional_ends is None:
            return ()
        ends, firsts = np.unique(self.bidirectional_ends, return_index=True)
        return tuple((first, end) for first, end in zip(firsts.tolist(), ends.tolist()) if end)


@dataclass(frozen=True, eq=False)
class EngineCoreRequest:
    """One answer to produce: a caller's request with n answers is n of these."""

    request_id: str
    prompt: Prompt
    params: SamplingParams
    seed: int
    max_tokens: int
    eos_token_ids: frozenset[int] = frozenset()


class _Media(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TextPrompt(_Media):
    prompt: str


class TokensPrompt(_Media):
    prompt_token_ids: list[int]
