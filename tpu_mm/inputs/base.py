"""What the modalities share: limits, the cache, and turning a processor's output into an item that fits the graphs."""

import copy
import hashlib
import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from tpu_mm.config.options import Config
from tpu_mm.errors import MediaError, RequestError
from tpu_mm.inputs.containers import File, file_digest, reading
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import EncoderBuckets, EncoderLayout, MediaBudget, Options
from tpu_mm.request import EncoderUnit, MultiModalItem
from tpu_mm.scheduling.output import CacheStats

DEFAULT_MAX_PIXELS = 2**28  # a phone's largest photo has 200 million, which Pillow by itself refuses

# Processor options that say how the media is handed over. We set these, so a user cannot.
RESERVED_OPTIONS = {
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
    "return_row_col_info",
    "image_seq_length",
    "video_metadata",
    "return_metadata",
}

MakeItem = Callable[[bytes], MultiModalItem]  # takes the item's key, and is called on a cache miss

# It is told how many pixels or audio samples are about to be decoded.
decode_listener: ContextVar[Callable[[int], None]] = ContextVar("decode_listener", default=lambda count: None)


@dataclass(frozen=True)
class MediaLimits:
    """The user's limits on what is decoded. None means that the option is not set."""

    pixels: int | None = None  # of an image or a frame
    seconds: int | None = None
    video_pixels: int | None = None  # of all the frames that are taken from a video

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(
            pixels=config.max_image_pixels, seconds=config.max_media_seconds, video_pixels=config.max_video_pixels
        )

    @property
    def max_pixels(self) -> float:
        """By default, a program that has raised or removed Pillow's own limit keeps its setting."""
        if self.pixels:
            return self.pixels
        pillow_limit = 2 * (Image.MAX_IMAGE_PIXELS or math.inf)
        return max(DEFAULT_MAX_PIXELS, pillow_limit)

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise self.size_error(f"{width}x{height}")
        decode_listener.get()(width * height)

    def size_error(self, size: str) -> ValueError:
        return ValueError(f"it is {size}, over the limit of {self.max_pixels:,} pixels (--max-image-pixels)")

    def check_seconds(self, seconds: float) -> None:
        if self.seconds and seconds > self.seconds:
            raise ValueError(f"it lasts over the limit of {self.seconds:,} s (--max-media-seconds)")

    def check_frames(self, num_frames: int, height: int, width: int) -> None:
        if self.video_pixels and num_frames * height * width > self.video_pixels:
            raise ValueError(
                f"{num_frames} frames of {width}x{height} are over the limit of {self.video_pixels:,} pixels "
                "(--max-video-pixels); take fewer, as with num_frames in mm_processor_kwargs"
            )


DEFAULT_LIMITS = MediaLimits()


class ItemCache:
    """Processed items by their keys. Threads that ask for the same item wait for the first one's result."""

    def __init__(self, max_bytes: int) -> None:
        self._items: LRUCache[bytes, MultiModalItem] = LRUCache(max_bytes, getsizeof=lambda item: item.nbytes)
        self._lock = threading.Condition()
        condition = self._lock if max_bytes else None  # with the cache off, there is no result to wait for

        @cached(self._items, key=lambda key, make_item: key, lock=self._lock, condition=condition, info=True)
        def get(key: bytes, make_item: MakeItem) -> MultiModalItem:
            return make_item(key)

        self.get = get

    @property
    def stats(self) -> CacheStats:
        info = self.get.cache_info()
        return CacheStats(queries=info.hits + info.misses, hits=info.hits)

    def discard(self, key: bytes) -> None:
        with self._lock:
            self._items.pop(key, None)

    def clear(self) -> None:
        """Unlike `cache_clear`, this keeps the counts, which are exported as counters."""
        with self._lock:
            self._items.clear()


class ModalityProcessor(ABC):
    """Makes one modality's items with transformers' processor, and checks that they fit the compiled graphs.

    In every method, `mm_kwargs` is this modality's share of mm_processor_kwargs, and `name` is what errors call the
    item, such as "image 2".
    """

    modality: ClassVar[str]

    def __init__(
        self, checkpoint: Checkpoint, layout: EncoderLayout, budget: MediaBudget, cache: ItemCache, limits: MediaLimits
    ) -> None:
        self.checkpoint = checkpoint
        self.layout = layout
        self.budget = budget
        self.limits = limits
        # MultiModalProcessor sets these three once it knows every modality's options.
        self.inputs: EncoderBuckets = layout  # the shapes of this modality's units
        self.graphs = self.modality  # the name of the encode graphs that take this modality's units
        self.largest_bucket = 0
        self._cache = cache
        self._cache_salt = ""
        self._by_salt = {"": self}

    @abstractmethod
    def make_item(self, source: Any, name: str, mm_kwargs: Options) -> MultiModalItem:
        """`source` is what the caller passed."""

    @abstractmethod
    def dummy_source(self) -> Any:
        """A small source, to try options on."""

    def with_salt(self, cache_salt: str) -> "ModalityProcessor":
        """A copy whose items have other keys, so that no cache serves them to a prompt with another salt."""
        if cache_salt not in self._by_salt:
            salted = copy.copy(self)
            salted._cache_salt = cache_salt
            self._by_salt[cache_salt] = salted
        return self._by_salt[cache_salt]

    @cached_property
    def hf_preprocessor(self) -> Any:
        return self.checkpoint.preprocessor(self.modality)

    @property
    def known_options(self) -> Set[str]:
        hf_options = self.hf_preprocessor.valid_kwargs.__annotations__
        return {*hf_options, *self.layout.own_options} - RESERVED_OPTIONS

    def options(self, mm_kwargs: Options, num_frames: int = 1) -> dict[str, Any]:
        """The options that transformers' processor gets."""
        return self.layout.options(self.hf_preprocessor, self.with_needed_options(mm_kwargs), self.budget, num_frames)

    def with_needed_options(self, mm_kwargs: Options) -> Options:
        published = {name: getattr(self.hf_preprocessor, name) for name in self.layout.needed_options}
        return {**published, **mm_kwargs}

    def numbered(self, item: MultiModalItem, index: int) -> MultiModalItem:
        """The item as the prompt's `index`th of its modality. An item is made and cached as the first.

        The number is in the text around the item, so it reaches the prompt's tokens and no cache of items.
        """
        brackets = self.layout.number_brackets(self.checkpoint.processor)
        if not brackets:
            return item
        before, after = item.around
        renumbered = before.replace("0".join(brackets), str(index).join(brackets))
        return replace(item, around=(renumbered, after))

    def choose_inputs(self, options: Options) -> EncoderBuckets:
        """What the encode graphs take, given the engine's options for transformers' processor."""
        return self.layout

    def _cached(self, digest: bytes, description: Any, make_item: MakeItem) -> MultiModalItem:
        """`digest` is of the content, and `description` is whatever else changes the item, in a form for JSON."""
        header = json.dumps([self._cache_salt, self.modality, description], sort_keys=True)
        key = hashlib.sha256(header.encode() + digest).digest()
        return self._cache.get(key, make_item)

    def _cached_file(self, file: File, name: str, description: Any, make_item: MakeItem) -> MultiModalItem:
        """Keys a file by its bytes, so that a hit decodes nothing.

        A path is read more than once. It is hashed again afterwards, or a file that was rewritten meanwhile would be
        stored under its old content's key.
        """
        with reading(name):
            digest = file_digest(file)

        def make_if_unchanged(key: bytes) -> MultiModalItem:
            item = make_item(key)
            with reading(name):
                if not isinstance(file, bytes) and file_digest(file) != digest:
                    raise MediaError(f"cannot read {name}: it changed while it was being read")
            return item

        return self._cached(digest, description, make_if_unchanged)

    def _process(self, name: str, key: bytes, num_placeholders: int = 1, **hf_kwargs: Any) -> MultiModalItem:
        """Runs transformers' processor on the placeholders that make up one item."""
        placeholder = str(getattr(self.checkpoint.processor, f"{self.modality}_token"))
        with self._refusing(name):
            processed = self._call_hf_processor(placeholder * num_placeholders, **hf_kwargs)
            token_ids, around = self._split_off_text(processed["input_ids"].astype(np.int32))
            units = tuple(self.layout.split(processed))
            return MultiModalItem(
                modality=self.modality,
                key=key,
                units=units,
                token_ids=token_ids,
                gather=self.layout.gather(processed, token_ids),
                encoder=self.graphs,
                positions=self.layout.positions(processed, token_ids),
                around=around,
                num_padding_embeds=sum(map(self.layout.num_padding_embeds, units)),
            )

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a processor raises errors of every type for a bad size or option
            raise RequestError(f"the model's processor refused {name}: {str(error)[:300]}") from error

    def _call_hf_processor(self, text: str, **hf_kwargs: Any) -> dict[str, np.ndarray]:
        return self.checkpoint.hf_adapter.process(self.checkpoint.processor, text, **hf_kwargs)

    def _split_off_text(self, token_ids: np.ndarray) -> tuple[np.ndarray, tuple[str, str]]:
        """The ids from the first special token to the last, and the plain text before and after them.

        That text is tokenised later with the rest of the prompt, since it may merge with its neighbours.
        """
        special_indices = np.flatnonzero(np.isin(token_ids, self._special_ids))
        start = special_indices[0]
        end = special_indices[-1] + 1
        tokenizer = self.checkpoint.tokenizer
        before = tokenizer.decode(token_ids[:start], clean_up_tokenization_spaces=False)
        after = tokenizer.decode(token_ids[end:], clean_up_tokenization_spaces=False)
        return token_ids[start:end], (before, after)

    @cached_property
    def _special_ids(self) -> list[int]:
        """Whitespace is left out: Gemma's runs of newlines are added tokens too, but they merge as text does.

        So are the brackets around an item's number.
        """
        added_tokens = self.checkpoint.tokenizer.added_tokens_decoder
        left_out = {"", *(self.layout.number_brackets(self.checkpoint.processor) or ())}
        added_ids = [token_id for token_id, token in added_tokens.items() if str(token).strip() not in left_out]
        image_token_ids = getattr(self.checkpoint.processor, "image_token_ids", ())
        return [*added_ids, *filter(None, image_token_ids), self.layout.token_id]

    def _check_item(self, item: MultiModalItem, name: str) -> None:
        """Whatever the options, an item must fit the compiled graphs."""
        for unit in item.units:
            if unit.num_embeds > self.largest_bucket:
                num_tokens = len(item.token_ids)
                self._check_length(f"{name} becomes {num_tokens} tokens", num_tokens, "scale it down")
                at_a_time = " at a time" if len(item.units) > 1 else ""
                raise RequestError(
                    f"{name} becomes {unit.num_embeds} tokens{at_a_time}, "
                    f"and the encoder is compiled for {self.largest_bucket}; "
                    f"scale it down, or raise {self.layout.size_option} in --mm-processor-kwargs"
                )
            self._check_arrays(unit, name)
        max_unused_embeds = self.layout.max_spare_embeds
        num_unused_embeds = item.num_embeds - item.num_embedded_tokens
        if max_unused_embeds is not None and not 0 <= num_unused_embeds <= max_unused_embeds:
            raise RequestError(
                f"the processor gives {name} {item.num_embedded_tokens} placeholder tokens, "
                f"but the model makes {item.num_embeds} embeddings; check processor_config.json"
            )

    def _check_arrays(self, unit: EncoderUnit, name: str) -> None:
        shapes = self.inputs.shapes(unit.num_embeds)
        for field, array in unit.kwargs.items():
            shape, _dtype = shapes[field]
            if array.shape != shape:
                raise RequestError(
                    f"the processor options give {name} {field} of shape {list(array.shape)}, "
                    f"and the model takes {list(shape)}"
                )
            if not np.isfinite(array).all():  # NaN in the KV cache would reach the next request to use those pages
                raise RequestError(f"the processor gives {name} {field} that are not finite")

    def _check_length(self, problem: str, num_tokens: float, remedy: str) -> None:
        """Call it before the processor, which would take time and memory only for the prompt to be refused."""
        if num_tokens > self.budget.prompt:
            raise RequestError(
                f"{problem}, which is more than --max-model-len ({self.budget.prompt}) has tokens for; {remedy}"
            )
