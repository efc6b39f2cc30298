"""Shares the context among a prompt's images and videos, for models that take any size.

Images keep their published size if the prompt then fits. If not, the largest are scaled down to one common bound.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tpu_mm.inputs.base import ModalityProcessor
from tpu_mm.inputs.image import LONGEST_SLIVER, THINNEST, Embeddings
from tpu_mm.inputs.image_files import load_image
from tpu_mm.models.encoder_inputs.base import MOST_ROWS, Extent, Options
from tpu_mm.models.encoder_inputs.patches import Patches
from tpu_mm.request import MultiModalItem

ANSWER_SHARE = 8  # scaled media leave one part in so many of the context to the answer
GRAIN = 16  # the text counts in parts of the context, so that a chat's next turn mostly finds its images cached
LEAST_ROWS = 16  # a prompt that leaves an image less is refused as too long


def largest_image(maker: ModalityProcessor, given: Options) -> int:
    """In rows. 0 if the model takes only fixed sizes."""
    return maker.layout.most_rows(maker.options(given)) if isinstance(maker.layout, Patches) else 0


def video_room(length: int) -> int:
    """The most for one video. As much is left for the text as for the answer."""
    return length - 2 * (length // ANSWER_SHARE)


def _placeholder_ids(maker: ModalityProcessor) -> list[int]:
    """They are no text, and a prompt's ids may have them expanded already."""
    return [maker.layout.token_id, *getattr(maker.checkpoint.processor, "image_token_ids", ())]


class PromptBudget:
    """The tokens that one prompt has for media. Make its items in `order`, and `spend` each."""

    def __init__(
        self,
        makers: Mapping[str, ModalityProcessor],
        sources: Mapping[str, Sequence[Any]],
        given: Mapping[str, Options],
        token_ids: Sequence[int],
    ) -> None:
        self._makers, self._sources, self._given = makers, sources, given
        # A video's tokens are known only once it is made, so the images come last and take what is left.
        self.order = sorted(sources, key=lambda modality: modality == "image")
        placeholders = {token for maker in makers.values() for token in _placeholder_ids(maker)}
        self._text = sum(token not in placeholders for token in token_ids)
        self._spent = 0

    def spend(self, item: MultiModalItem) -> None:
        self._spent += len(item.token_ids)

    def bounded(self, modality: str, givens: Sequence[Options]) -> Iterator[Options]:
        """Each source's options, with a bound if it must be scaled down. A size that the user gave overrides that."""
        if not givens or not isinstance(self._makers[modality].layout, Patches):
            yield from givens
        elif modality == "image":
            bounds = self._images.bounds(self._left(), self._left_beside_answer())
            yield from ({**given, **bound} for given, bound in zip(givens, bounds, strict=True))
        else:
            for made, given in enumerate(givens):
                rows = self._rows_per_video(len(givens) - made)
                yield {**given, MOST_ROWS: rows} if rows < self._makers[modality].budget.video else given

    def _rows_per_video(self, videos: int) -> int:
        """An equal share for each video and image that is still to come, or more if the images do not need theirs."""
        images = len(self._sources.get("image", ()))
        left = self._left_beside_answer()
        for_images = min(self._images.tokens({}), left * images // (images + videos)) if images else 0
        return max((left - for_images) // videos, 1)

    @cached_property
    def _images(self) -> "Images":
        return Images(self._makers["image"], self._sources["image"], self._given["image"])

    @property
    def _length(self) -> int:
        return next(iter(self._makers.values())).budget.prompt

    def _left(self) -> int:
        """With one token for the answer, which is all that a prompt must leave."""
        return self._length - self._text - self._spent - 1

    def _left_beside_answer(self) -> int:
        """A long text leaves the answer and the grain less, rather than the media nothing."""
        left = self._left()
        grain = max(self._length // GRAIN, 1)
        usual = (left - self._length // ANSWER_SHARE) // grain * grain
        return max(usual, left // 2)


class Images:
    """A prompt's images. Their tokens are worked out from their sizes, since processing a large one takes seconds."""

    def __init__(self, maker: ModalityProcessor, sources: Sequence[Any], given: Options) -> None:
        assert isinstance(maker.layout, Patches)
        self._maker, self._encoder, self._sources, self._given = maker, maker.layout, sources, given

    def tokens(self, bound: Options) -> int:
        return sum(self._counts(bound))

    def bounds(self, left: int, wanted: int) -> list[Options]:
        """Nothing if they fit in `left` tokens. Else the highest bound under which they fit in `wanted`."""
        unbounded: list[Options] = [{}] * len(self._sources)
        largest = largest_image(self._maker, self._given)
        most_tokens = largest + math.isqrt(largest) + 1  # with one that ends each row
        if self._fit([most_tokens] * len(self._sources), left):  # no image needs to be read for this
            return unbounded
        published = self._counts({})
        if self._fit(published, left):
            return unbounded

        tried = range(LEAST_ROWS, largest + 1)
        too_high = bisect_left(tried, True, key=lambda rows: not self._fit(self._counts({MOST_ROWS: rows}), wanted))
        bound = {MOST_ROWS: LEAST_ROWS + max(too_high - 1, 0)}
        # An image that is under the bound anyway keeps its options, and so its place in the caches.
        return [bound if scaled < whole else {} for scaled, whole in zip(self._counts(bound), published)]

    def _fit(self, counts: Sequence[int], tokens: int) -> bool:
        return sum(counts) <= tokens and max(counts) <= self._maker.budget.image

    def _counts(self, bound: Options) -> list[int]:
        options = self._maker.options({**self._given, **bound})
        return [
            len(source.rows) if extent is None else self._count(options, extent)
            for source, extent in zip(self._sources, self._extents)
        ]

    def _count(self, options: Options, extent: Extent) -> int:
        try:
            return self._encoder.image_tokens(options, extent)
        except ValueError:  # it is too thin, and will be widened
            long_side = min(max(extent.height, extent.width), LONGEST_SLIVER)
            short_side = math.ceil(long_side / THINNEST)
            sides = (long_side, short_side) if extent.height > extent.width else (short_side, long_side)
            return self._encoder.image_tokens(options, Extent(1, *sides))

    @cached_property
    def _extents(self) -> list[Extent | None]:
        """None for ready embeddings. Only one image is in memory at a time."""
        return [self._extent(source, f"image {number}") for number, source in enumerate(self._sources, 1)]

    def _extent(self, source: Any, name: str) -> Extent | None:
        if isinstance(source, Embeddings):
            return None
        width, height = load_image(source, name, self._maker.limits).size
        return Extent(1, height, width)
