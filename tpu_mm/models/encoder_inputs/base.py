"""How a modality's processed arrays are laid out for the encoder's fixed shapes.

An item, such as an image, is split into units that encode independently, such as tiles. Units are packed into buckets.
Every size here counts embeddings, which is what comes out of the encoder, unless it says otherwise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpu_mm.request import TEXT, EncoderUnit

SEGMENT_IDS = "segment_ids"  # a kwarg that numbers the units in a batch; the runner fills it in, if it is declared
SUBSEGMENTS = "subsegments"  # a kwarg that numbers, from 0, the runs within a unit that attend separately
PRECOMPUTED = "embeddings"  # the name of the graph for precomputed embeddings, and of its one kwarg
PRECOMPUTED_BUCKET = 256  # that graph's one bucket
MAX_EMBEDS_OPTION = "max_embeds"  # an option that no user can give: what a full prompt leaves for an item
NUM_CHANNELS = 3  # every image and frame is RGB by the time that a processor gets it
MIN_PACKED_BUCKET = 64
# Between two powers of two. Photos of common sizes would leave a third of 1,024 empty, too little for another photo.
EXTRA_PACKED_BUCKET = 768


class KwargShape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


Arrays = Mapping[str, np.ndarray]
Options = Mapping[str, Any]  # for transformers' processor
KwargShapes = dict[str, KwargShape]


class MediaBudget(NamedTuple):
    """How many embeddings the engine's options leave for media."""

    image: int  # for an image whose size we choose
    video: int  # for a video whose size we choose
    item: int  # for a file whose frames we choose
    batch: int  # the most that are worth encoding at once
    prompt: int


class Extent(NamedTuple):
    frames: int
    height: int
    width: int


class DummyImage(NamedTuple):
    """A blank image's size, and the processor's options for it."""

    extent: Extent
    options: Options


class Brackets(NamedTuple):
    """The text on the two sides of a placeholder."""

    before: str = ""
    after: str = ""


NO_BRACKETS = Brackets()


class EncoderBuckets(ABC):
    """The inputs of a set of encode graphs, one for each bucket."""

    @abstractmethod
    def shapes(self, num_embeds: int) -> KwargShapes:
        """The kwargs that yield so many embeddings."""

    @abstractmethod
    def num_patches(self, num_embeds: int) -> int:
        """The length of the tower's input that yields so many embeddings. The memory plan needs it."""


class EncoderLayout(EncoderBuckets):
    """One modality of one model. Modalities whose shapes are the same share their graphs."""

    token_id: int  # the placeholder token that stands where an embedding goes
    pixels_kwarg = "pixel_values"  # for images and video
    own_options: tuple[str, ...] = ()  # what `options` takes beyond the processor's own options
    needed_options: tuple[str, ...] = ()  # where the user gives none of these, the layout gets the processor's own
    size_option = "size"  # the option that sets the largest bucket
    replaced_brackets = NO_BRACKETS  # the placeholder's expansion replaces these too
    layout_field = "image_sizes"  # the field beside precomputed embeddings that says what image they came from
    # How many embeddings at an item's end may go to no token. None if `gather` may leave out any.
    max_spare_embeds: int | None = 0
    max_items: int | None = None  # in a prompt, if the model has a limit
    depends_on_other_items = False  # whether an item is processed differently when the prompt has another
    fixed_sampling_fps: float | None = None  # for video whose processor takes frames at one rate, and reads no fps

    @abstractmethod
    def buckets(self, options: Options, budget: MediaBudget) -> list[int]:
        """The bucket sizes, ascending. The last holds any unit that these options allow."""

    @abstractmethod
    def split(self, processed: Arrays) -> list[EncoderUnit]:
        """Cuts the processor's output for one item into units."""

    def options(self, processor: Any, requested: Options, budget: MediaBudget, num_frames: int = 1) -> dict[str, Any]:
        """Completes and checks the options for this modality's processor.

        Where the size can vary and none is requested, it is the checkpoint's. It is lowered if `num_frames` frames
        would exceed MAX_EMBEDS_OPTION or the budget.
        """
        return dict(requested)

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        """For each token that the processor expanded one placeholder to, the index of its embedding, or TEXT."""
        return gather_in_order(token_ids == self.token_id)

    def positions(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray | None:
        """Those tokens' positions, [axes, tokens], counted from the first. None if they count up as text does."""
        return None

    def number_brackets(self, processor: Any) -> Brackets | None:
        """The tokens around an item's number, if the whole processor numbers a prompt's items of each modality."""
        return None

    def num_padding_embeds(self, unit: EncoderUnit) -> int:
        """For cross-attention: how many of a unit's last embeddings come from inputs that are all zeros."""
        return 0

    def pixel_channels(self) -> np.ndarray:
        """For images and video: the channel of each value in one tile or patch, in a shape that broadcasts to it."""
        raise NotImplementedError

    def embeds_per_frame(self, requested: Options, budget: MediaBudget, extent: Extent) -> float:
        """For video: an estimate, which decides how many frames are taken from a file."""
        raise NotImplementedError

    def dummy_image(self, layout: list[int] | None) -> DummyImage | None:
        """For precomputed image embeddings: an image that the processor expands to the same tokens.

        `layout` is the value of `layout_field`. The result is None if that value is needed and missing.
        """
        return DummyImage(Extent(1, *layout), {}) if layout else None


@dataclass
class PrecomputedEmbeddings(EncoderBuckets):
    """Embeddings that come with the request. Their graph only copies them into the encoder cache."""

    width: int

    def shapes(self, num_embeds: int) -> KwargShapes:
        return {PRECOMPUTED: KwargShape((num_embeds, self.width), "float32")}

    def num_patches(self, num_embeds: int) -> int:
        return 0

    def split(self, embeddings: np.ndarray) -> list[EncoderUnit]:
        return split_into_runs(PRECOMPUTED, embeddings, PRECOMPUTED_BUCKET)


def split_into_runs(kwarg: str, inputs: np.ndarray, max_embeds: int) -> list[EncoderUnit]:
    """Units for inputs that each yield one embedding, and do not depend on each other."""
    runs = np.split(inputs, range(max_embeds, len(inputs), max_embeds))
    return [EncoderUnit({kwarg: run}, len(run)) for run in runs]


def gather_in_order(is_embed: np.ndarray) -> np.ndarray:
    """The gather indices when the tokens in the mask take the embeddings one after another."""
    return np.where(is_embed, is_embed.cumsum() - 1, TEXT)


def gather_from(is_embed: np.ndarray, embed_indices: np.ndarray) -> np.ndarray:
    """The gather indices when the tokens in the mask take the embeddings at `embed_indices`."""
    num_tokens = int(is_embed.sum())
    if num_tokens != len(embed_indices):
        raise ValueError(
            f"it gives {num_tokens} placeholder tokens for {len(embed_indices)} embeddings; check its config files"
        )
    gather = np.full(len(is_embed), TEXT)
    gather[is_embed] = embed_indices
    return gather


def packed_buckets(max_embeds: int) -> list[int]:
    """The buckets for units of any size up to `max_embeds`."""
    largest = max(math.ceil(max_embeds / MIN_PACKED_BUCKET), 1) * MIN_PACKED_BUCKET
    doubling = [MIN_PACKED_BUCKET << power for power in range(largest.bit_length())]
    smaller = [bucket for bucket in sorted([*doubling, EXTRA_PACKED_BUCKET]) if bucket < largest]
    return [*smaller, largest]
