"""How a modality's processed arrays are laid out for the encoder's fixed shapes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpu_mm.request import TEXT, EncoderUnit

Arrays = Mapping[str, np.ndarray]
Options = Mapping[str, Any]  # for a processor
KwargShapes = dict[str, tuple[tuple[int, ...], str]]  # each kwarg's shape and dtype

SEGMENT_IDS = "segment_ids"  # a kwarg that the runner fills in, if it is declared: a number for each piece in the batch
SUBSEGMENTS = "subsegments"  # a kwarg that numbers, from 0 upwards, the runs of a piece that attend apart
MOST_ROWS = "most_rows"  # an option of ours, which no user can give: what a full prompt leaves for an item
SMALLEST_PACK = 64  # rows
BETWEEN_PACKS = 768  # photos of the usual sizes would leave a third of 1,024 empty, too little for another


class MediaBudget(NamedTuple):
    """What the engine's options leave for media, in rows."""

    image: int  # whose size is free
    video: int  # the same
    item: int  # a file whose frames are ours to choose
    batch: int  # the most that is worth encoding at once
    prompt: int


class Extent(NamedTuple):
    frames: int
    height: int
    width: int


class EncoderBuckets(ABC):
    """The inputs of a set of encode graphs. Sizes are in rows: the embeddings that come out."""

    @abstractmethod
    def shapes(self, rows: int) -> KwargShapes:
        """The kwargs that yield so many rows."""

    @abstractmethod
    def patches(self, rows: int) -> int:
        """The length of the tower's input that yields so many rows. The memory plan needs it."""


class EncoderLayout(EncoderBuckets):
    """Modalities whose shapes are the same share their graphs."""

    token_id: int  # stands where a row goes
    own_options: tuple[str, ...] = ()  # what `options` takes, beyond the processor's
    size_option = "size"  # the one that the largest bucket follows
    swallows: tuple[str, str] = ("", "")  # text on both sides of a placeholder that its expansion replaces too
    layout_field = "image_sizes"  # says how ready embeddings lie
    spare_rows: int | None = 0  # the most rows at an item's end that no token takes; None if `gather` picks any
    most_items: int | None = None  # in a prompt, if the model has a limit
    depends_on_other_items = False  # whether an item is processed differently when the prompt has another

    @abstractmethod
    def buckets(self, options: Options, room: MediaBudget) -> list[int]:
        """Ascending. The last holds any piece that these options allow."""

    @abstractmethod
    def split(self, processed: Arrays) -> list[EncoderUnit]:
        """One item's processor output, as pieces that encode independently."""

    def options(self, processor: Any, given: Options, room: MediaBudget, frames: int = 1) -> dict[str, Any]:
        """For this modality's processor. Where the size is free and not given, it is the published one, unless so
        many frames would then take more than MOST_ROWS or the room."""
        return dict(given)

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """For each token that the processor expanded one placeholder to: its row, or TEXT."""
        return in_order(token_ids == self.token_id)

    def positions(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray | None:
        """Those tokens' [axes, tokens], counted from the first, unless they count up as text does."""
        return None

    def frame_rows(self, given: Options, room: MediaBudget, extent: Extent) -> float:
        """For video: about how many rows a frame needs. It decides how many are taken from a file."""
        raise NotImplementedError

    def stand_in(self, layout: list[int] | None) -> tuple[Extent, Options] | None:
        """For images: a size and options that lay out ready embeddings as `layout_field` does. None if it is needed."""
        raise NotImplementedError


def in_order(embedded: np.ndarray) -> np.ndarray:
    return np.where(embedded, embedded.cumsum() - 1, TEXT)


def taking(embedded: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The embedded tokens take these rows."""
    if (tokens := int(embedded.sum())) != len(rows):
        raise ValueError(f"it gives {tokens} placeholder tokens for {len(rows)} embeddings; check its config files")
    gather = np.full(len(embedded), TEXT)
    gather[embedded] = rows
    return gather


def packs(rows: int) -> list[int]:
    """Buckets for pieces of any size up to `rows`."""
    largest = max(-(-rows // SMALLEST_PACK), 1) * SMALLEST_PACK
    doubling = (SMALLEST_PACK << power for power in range(largest.bit_length()))
    return [*(each for each in sorted([*doubling, BETWEEN_PACKS]) if each < largest), largest]


PRECOMPUTED = "embeddings"  # names their graph, as a modality names a tower's, and its one kwarg
PRECOMPUTED_BUCKET = 256  # its one bucket


@dataclass
class PrecomputedEmbeddings(EncoderBuckets):
    width: int

    def shapes(self, rows: int) -> KwargShapes:
        return {PRECOMPUTED: ((rows, self.width), "float32")}

    def patches(self, rows: int) -> int:
        return 0

    def split(self, embeddings: np.ndarray) -> list[EncoderUnit]:
        parts = np.split(embeddings, range(PRECOMPUTED_BUCKET, len(embeddings), PRECOMPUTED_BUCKET))
        return [EncoderUnit({PRECOMPUTED: part}, len(part)) for part in parts]
