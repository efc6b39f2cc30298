"""Shares the context among a prompt's images and videos, for models that take any size.

Images keep their published size if the prompt then fits. If not, the largest are scaled down to one common bound.
A bound is a processor option of ours that caps an item's embeddings.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tpu_mm.inputs.base import ModalityProcessor
from tpu_mm.inputs.documents import Page
from tpu_mm.inputs.image import MAX_ASPECT_RATIO, MAX_SLIVER_LENGTH, ImageEmbeddings
from tpu_mm.inputs.image_files import Size, image_size
from tpu_mm.models.encoder_inputs.base import MAX_EMBEDS_OPTION, Extent, Options
from tpu_mm.models.encoder_inputs.patches import Patches
from tpu_mm.request import MultiModalItem

ANSWER_DIVISOR = 8  # scaled media leave an eighth of the context to the answer
# The budget is rounded down to sixteenths of the context. A chat's next turn then mostly gives its images the same
# size as before, and finds them in the cache.
ROUNDING_DIVISOR = 16
MIN_IMAGE_EMBEDS = 16  # a prompt that leaves an image fewer is refused as too long


def largest_image(processor: ModalityProcessor, mm_kwargs: Options) -> int:
    """The most embeddings that these options give an image. It is 0 if the model takes only fixed sizes."""
    if not isinstance(processor.layout, Patches):
        return 0
    return processor.layout.max_unit_embeds(processor.options(mm_kwargs))


def budget_for_video(max_model_len: int) -> int:
    """The most tokens for one video. As much is left for the text as for the answer."""
    return max_model_len - 2 * (max_model_len // ANSWER_DIVISOR)


class PromptBudget:
    """The tokens that one prompt has for media. Make its items in `order`, and `spend` each one.

    `processors`, `sources` and `mm_kwargs` are by modality.
    """

    def __init__(
        self,
        processors: Mapping[str, ModalityProcessor],
        sources: Mapping[str, Sequence[Any]],
        mm_kwargs: Mapping[str, Options],
        token_ids: Sequence[int],
    ) -> None:
        self._processors = processors
        self._sources = sources
        self._mm_kwargs = mm_kwargs
        # A video's tokens are known only once it is made, so the images come last and take what is left.
        self.order = sorted(sources, key=lambda modality: modality == "image")
        # Placeholders are not text, and the ids may have them expanded already.
        placeholder_ids = set()
        for processor in processors.values():
            placeholder_ids.add(processor.layout.token_id)
            placeholder_ids.update(getattr(processor.checkpoint.processor, "image_token_ids", ()))
        self._num_text_tokens = sum(token_id not in placeholder_ids for token_id in token_ids)
        self._num_spent_tokens = 0

    def spend(self, item: MultiModalItem) -> None:
        self._num_spent_tokens += len(item.token_ids)

    def bounded(self, modality: str, kwargs_per_item: Sequence[Options]) -> Iterator[Options]:
        """Each item's options, with a bound if it must be scaled down. A size that the user gave overrides that."""
        if not kwargs_per_item or not isinstance(self._processors[modality].layout, Patches):
            yield from kwargs_per_item
        elif modality == "image":
            bounds = self._images.bounds(self._num_free_tokens(), self._num_tokens_for_scaled_media())
            for mm_kwargs, bound in zip(kwargs_per_item, bounds, strict=True):
                yield {**mm_kwargs, **bound}
        else:
            for index, mm_kwargs in enumerate(kwargs_per_item):
                max_embeds = self._max_embeds_per_video(num_videos=len(kwargs_per_item) - index)
                if max_embeds < self._processors[modality].budget.video:
                    yield {**mm_kwargs, MAX_EMBEDS_OPTION: max_embeds}
                else:
                    yield mm_kwargs

    def _max_embeds_per_video(self, num_videos: int) -> int:
        """An equal share for each video and image that is still to come, or more if the images do not need theirs."""
        num_tokens = self._num_tokens_for_scaled_media()
        num_images = len(self._sources.get("image", ()))
        if num_images:
            share_of_images = num_tokens * num_images // (num_images + num_videos)
            num_tokens -= min(sum(self._images.token_counts(bound={})), share_of_images)
        return max(num_tokens // num_videos, 1)

    @cached_property
    def _images(self) -> "_PromptImages":
        return _PromptImages(self._processors["image"], self._sources["image"], self._mm_kwargs["image"])

    @property
    def _max_model_len(self) -> int:
        any_processor = next(iter(self._processors.values()))
        return any_processor.budget.prompt

    def _num_free_tokens(self) -> int:
        """It leaves one token for the answer, which is all that a prompt must leave."""
        return self._max_model_len - self._num_text_tokens - self._num_spent_tokens - 1

    def _num_tokens_for_scaled_media(self) -> int:
        """It leaves the answer its share. After a long text, the media still get half of what is free."""
        num_free = self._num_free_tokens()
        num_for_answer = self._max_model_len // ANSWER_DIVISOR
        multiple = max(self._max_model_len // ROUNDING_DIVISOR, 1)
        rounded = (num_free - num_for_answer) // multiple * multiple
        return max(rounded, num_free // 2)


class _PromptImages:
    """A prompt's images. Their tokens are worked out from their sizes, since processing a large one takes seconds."""

    def __init__(self, processor: ModalityProcessor, sources: Sequence[Any], mm_kwargs: Options) -> None:
        assert isinstance(processor.layout, Patches)
        self._processor = processor
        self._layout = processor.layout
        self._sources = sources
        self._mm_kwargs = mm_kwargs

    def bounds(self, num_free_tokens: int, num_tokens_if_scaled: int) -> list[Options]:
        """Each image's bound. All are empty if the images fit the free tokens at their published size.

        Otherwise it is the highest bound under which they fit `num_tokens_if_scaled`.
        """
        unbounded: list[Options] = [{}] * len(self._sources)
        max_embeds = largest_image(self._processor, self._mm_kwargs)
        max_tokens = max_embeds + math.isqrt(max_embeds) + 1  # with a token that ends each row of patches
        if self._fit([max_tokens] * len(self._sources), num_free_tokens):  # no image needs to be read for this
            return unbounded
        published_counts = self.token_counts(bound={})
        if self._fit(published_counts, num_free_tokens):
            return unbounded

        def is_too_high(num_embeds: int) -> bool:
            return not self._fit(self.token_counts({MAX_EMBEDS_OPTION: num_embeds}), num_tokens_if_scaled)

        num_fitting = bisect_left(range(MIN_IMAGE_EMBEDS, max_embeds + 1), True, key=is_too_high)
        bound = {MAX_EMBEDS_OPTION: MIN_IMAGE_EMBEDS + max(num_fitting - 1, 0)}
        # An image that is under the bound anyway keeps its options, and so its place in the caches.
        scaled_counts = self.token_counts(bound)
        return [bound if scaled < published else {} for scaled, published in zip(scaled_counts, published_counts)]

    def token_counts(self, bound: Options) -> list[int]:
        options = self._processor.options({**self._mm_kwargs, **bound})
        counts = []
        for source, size in zip(self._sources, self._sizes):
            counts.append(len(source.embeds) if size is None else self._num_tokens(options, size))
        return counts

    def _fit(self, token_counts: Sequence[int], max_tokens: int) -> bool:
        return sum(token_counts) <= max_tokens and max(token_counts) <= self._processor.budget.image

    def _num_tokens(self, options: Options, size: Size) -> int:
        try:
            return self._layout.num_image_tokens(options, Extent(1, size.height, size.width))
        except ValueError:  # it is too thin, and will be widened
            long_side = min(max(size), MAX_SLIVER_LENGTH)
            short_side = math.ceil(long_side / MAX_ASPECT_RATIO)
            if size.height > size.width:
                return self._layout.num_image_tokens(options, Extent(1, long_side, short_side))
            return self._layout.num_image_tokens(options, Extent(1, short_side, long_side))

    @cached_property
    def _sizes(self) -> list[Size | None]:
        """None for precomputed embeddings."""
        sizes: list[Size | None] = []
        for number, source in enumerate(self._sources, 1):
            if isinstance(source, ImageEmbeddings):
                sizes.append(None)
            elif isinstance(source, Page):
                sizes.append(source.size)
            else:
                sizes.append(image_size(source, f"image {number}", self._processor.limits))
        return sizes
