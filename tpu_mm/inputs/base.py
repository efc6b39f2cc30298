"""What the modalities share: limits, the cache, and turning a processor's output into an item that fits the graphs."""

import copy
import hashlib
import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from cachetools import LRUCache
from PIL import Image

from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError
from tpu_mm.inputs.containers import File, file_digest, reading
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.base import EncoderLayout, MediaBudget, Options
from tpu_mm.request import MultiModalItem
from tpu_mm.scheduling.output import CacheStats

USUAL_PIXELS = 2**28  # a phone's largest photo has 200 million, which Pillow by itself refuses


@dataclass(frozen=True)
class MediaLimits:
    pixels: int | None = None  # of an image or a frame
    seconds: int | None = None
    video_pixels: int | None = None  # of the frames that are taken

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.max_image_pixels, config.max_media_seconds, config.max_video_pixels)

    @property
    def most_pixels(self) -> float:
        """A program that has raised Pillow's own limit keeps it."""
        return self.pixels or max(USUAL_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or math.inf))

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.most_pixels:
            raise self.too_large(f"{width}x{height}")

    def too_large(self, size: str) -> ValueError:
        return ValueError(f"it is {size}, over the limit of {self.most_pixels:,} pixels (--max-image-pixels)")

    def check_seconds(self, seconds: float) -> None:
        if self.seconds and seconds > self.seconds:
            raise ValueError(f"it lasts over the limit of {self.seconds:,} s (--max-media-seconds)")

    def check_frames(self, count: int, height: int, width: int) -> None:
        if self.video_pixels and count * height * width > self.video_pixels:
            raise ValueError(
                f"{count} frames of {width}x{height} are over the limit of {self.video_pixels:,} pixels "
                "(--max-video-pixels); take fewer, as with num_frames in mm_processor_kwargs"
            )


USUAL = MediaLimits()


class ItemCache:
    def __init__(self, capacity: int) -> None:
        self._items: LRUCache[bytes, MultiModalItem] = LRUCache(capacity, lambda item: item.nbytes)
        self._lock, self.hits = threading.Lock(), CacheStats()

    def get(self, key: bytes, make: Callable[[bytes], MultiModalItem]) -> MultiModalItem:
        with self._lock:
            item = self._items.get(key)
            self.hits.add(1, item is not None)
        if item is not None:
            return item
        if (made := make(key)).nbytes <= self._items.maxsize:
            with self._lock:
                self._items[key] = made
        return made

    def clear(self) -> None:
        with self._lock:
            self._items.clear()


Process = Callable[[bytes], MultiModalItem]  # from the item's key


def keyed(file: File, name: str, process: Process) -> tuple[bytes, Process]:
    """The file's digest, and a `process` that never stores another content's item under it. `name` is for errors."""
    with reading(name):
        digest = file_digest(file)

    def process_unchanged(key: bytes) -> MultiModalItem:
        item = process(key)
        with reading(name):
            if not isinstance(file, bytes) and file_digest(file) != digest:
                raise RequestError(f"cannot read {name}: it changed while it was being read")
        return item

    return digest, process_unchanged


# Processor options that say how to hand over the media, which is our business.
RESERVED = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info", "image_seq_length"}
RESERVED |= {"video_metadata", "return_metadata"}


class ModalityProcessor(ABC):
    """`given` is always this modality's share of mm_processor_kwargs."""

    modality: ClassVar[str]

    def __init__(
        self, checkpoint: Checkpoint, encoder: EncoderLayout, room: MediaBudget, cache: ItemCache, limits: MediaLimits
    ) -> None:
        self.checkpoint, self.layout, self.budget, self.limits, self._cache = checkpoint, encoder, room, limits, cache
        self.graphs, self.largest_bucket = self.modality, 0  # set once all the modalities' buckets are known
        self._cache_salt = ""
        self._by_salt = {"": self}

    def salted(self, cache_salt: str) -> "ModalityProcessor":
        """The same, but its items have other keys, so that no cache serves them to a prompt with another salt."""
        if cache_salt not in self._by_salt:
            twin = copy.copy(self)
            twin._cache_salt = cache_salt
            self._by_salt[cache_salt] = twin
        return self._by_salt[cache_salt]

    @abstractmethod
    def make(self, source: Any, name: str, given: Options) -> MultiModalItem:
        """`source` is what the caller passed, and `name` is for errors."""

    @abstractmethod
    def sample(self) -> Any:
        """A small source, to try options on."""

    @cached_property
    def hf_preprocessor(self) -> Any:
        return self.checkpoint.preprocessor(self.modality)

    @property
    def known_options(self) -> Set[str]:
        return {*self.hf_preprocessor.valid_kwargs.__annotations__, *self.layout.own_options} - RESERVED

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        return self.layout.options(self.hf_preprocessor, given, self.budget, frames)

    def _cached(self, content: bytes, description: Any, process: Callable[[bytes], MultiModalItem]) -> MultiModalItem:
        header = json.dumps([self._cache_salt, self.modality, description], sort_keys=True)
        key = hashlib.sha256(header.encode() + content).digest()
        return self._cache.get(key, process)

    def _process(self, name: str, key: bytes, count: int = 1, **arguments: Any) -> MultiModalItem:
        """Runs the processor on `count` placeholders that make up one item."""
        processor, encoder = self.checkpoint.processor, self.layout
        text = str(getattr(processor, f"{self.modality}_token")) * count
        try:
            processed = self._run(text, **arguments)
            token_ids, around = self._trimmed(processed["input_ids"].astype(np.int32))
            pieces, gather = tuple(encoder.split(processed)), encoder.gather(processed, token_ids)
            positions = encoder.positions(processed, token_ids)
        except Exception as error:  # a processor raises errors of every type for a bad size or option
            raise RequestError(f"the model's processor refused {name}: {str(error)[:300]}") from error
        return MultiModalItem(self.modality, key, pieces, token_ids, gather, self.graphs, positions, around)

    def _run(self, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        return self.checkpoint.hf_adapter.process(self.checkpoint.processor, text, **arguments)

    def _trimmed(self, token_ids: np.ndarray) -> tuple[np.ndarray, tuple[str, str]]:
        """From the first special token to the last, and the text around that. Text may merge with its neighbours."""
        special = np.flatnonzero(np.isin(token_ids, self._special_ids))
        start, end, decode = special[0], special[-1] + 1, self.checkpoint.tokenizer.decode
        before, after = (
            decode(part, clean_up_tokenization_spaces=False) for part in np.split(token_ids, [start, end])[::2]
        )
        return token_ids[start:end], (before, after)

    @cached_property
    def _special_ids(self) -> list[int]:
        """Gemma's runs of newlines are added tokens too, but merge as text does."""
        added = [token for token, each in self.checkpoint.tokenizer.added_tokens_decoder.items() if str(each).strip()]
        own = getattr(self.checkpoint.processor, "image_token_ids", ())
        return [*added, *filter(None, own), self.layout.token_id]

    def _checked(self, item: MultiModalItem, name: str) -> MultiModalItem:
        """Whatever the options, an item must fit the compiled graphs."""
        for piece in item.units:
            if piece.num_embeds > self.largest_bucket:
                self._check_length(f"{name} becomes {len(item.token_ids)} tokens", len(item.token_ids), "scale it down")
                each = "" if len(item.units) == 1 else " at a time"
                raise RequestError(
                    f"{name} becomes {piece.num_embeds} tokens{each}, "
                    f"and the encoder is compiled for {self.largest_bucket}; "
                    f"scale it down, or raise {self.layout.size_option} in --mm-processor-kwargs"
                )
            self._check_arrays(piece.kwargs, piece.num_embeds, name)
        spare, tokens = self.layout.spare_rows, item.num_embedded_tokens
        if spare is not None and not 0 <= item.num_embeds - tokens <= spare:
            raise RequestError(
                f"the processor gives {name} {tokens} placeholder tokens, "
                f"but the model makes {item.num_embeds} embeddings; check processor_config.json"
            )
        return item

    def _check_arrays(self, kwargs: Mapping[str, np.ndarray], rows: int, name: str) -> None:
        shapes = self.layout.shapes(rows)
        for field, array in kwargs.items():
            if array.shape != shapes[field][0]:
                raise RequestError(
                    f"the processor options give {name} {field} of shape {list(array.shape)}, "
                    f"and the model takes {list(shapes[field][0])}"
                )
            if not np.isfinite(array).all():  # it would poison whichever request had its pages next
                raise RequestError(f"the processor gives {name} {field} that are not finite")

    def _check_length(self, what: str, rows: float, remedy: str) -> None:
        """Before the processor runs, which would take long and much memory only for the prompt to be refused."""
        if rows > self.budget.prompt:
            raise RequestError(
                f"{what}, which is more than --max-model-len ({self.budget.prompt}) has tokens for; {remedy}"
            )
