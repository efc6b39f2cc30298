"""An image -> an item, through the model's own processor."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from cachetools import LRUCache
from PIL import Image

from tpu_mm.errors import CheckpointError, OptionError, RequestError, suggest
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.contract import Encoder
from tpu_mm.records.request import Item

# Processor options that say how to hand over the pixels, which is our business.
RESERVED = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info", "image_seq_length"}


class ImageItems:
    def __init__(
        self,
        checkpoint: Checkpoint,
        encoder: Encoder,
        given: Mapping[str, Any],
        most_rows: int,
        batch_rows: int,
        cache_bytes: int,
    ) -> None:
        self._checkpoint, self._encoder, self._given = checkpoint, encoder, given
        self._cache: LRUCache[bytes, Item] = LRUCache(cache_bytes, getsizeof=lambda item: item.nbytes)
        self._image_processor = checkpoint.image_processor
        try:
            self.options = self._options(given, most_rows)
            self.buckets = encoder.buckets(self.options, batch_rows)
            self._most_rows = most_rows
            if given:
                self.make(Image.new("RGB", (64, 64)), "a trial image", {})
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(f"--mm-processor-kwargs: {error}") from error

    def make(self, image: Image.Image, name: str, overrides: Mapping[str, Any]) -> Item:
        try:
            options = self._options({**self._given, **overrides}, self._most_rows) if overrides else self.options
            description = json.dumps([image.mode, image.size, options], sort_keys=True)
        except (TypeError, ValueError) as error:
            raise RequestError(f"mm_processor_kwargs: {error}") from error
        key = hashlib.sha256(description.encode() + image.tobytes()).digest()
        if (item := self._cache.get(key)) is None:
            item = self._process(image, name, options, key)
            if item.nbytes <= self._cache.maxsize:
                self._cache[key] = item
        return item

    def forget(self) -> None:
        self._cache.clear()

    def _options(self, given: Mapping[str, Any], most_rows: int) -> dict[str, Any]:
        known = self._image_processor.valid_kwargs.__annotations__.keys() - RESERVED
        for name in given.keys() - known:  # transformers would only warn
            raise ValueError(f"this model's processor has no option {name}{suggest(str(name), known)}")
        return self._encoder.options(self._image_processor, given, most_rows)

    def _process(self, image: Image.Image, name: str, options: Mapping[str, Any], key: bytes) -> Item:
        processor, encoder = self._checkpoint.processor, self._encoder
        name = f"{name} ({image.width}x{image.height})"
        try:
            output = processor(
                text=[processor.image_token], images=[image], add_special_tokens=False, return_tensors="pt", **options
            )
            processed = {field: tensor.numpy() for field, tensor in output.items()}
            token_ids = processed["input_ids"][0].astype(np.int32)
            pieces, gather = tuple(encoder.split(processed)), encoder.gather(token_ids, processed)
        except Exception as error:  # a processor raises errors of every type for a bad size or option
            raise RequestError(f"the model's processor refused {name}: {str(error)[:300]}") from error
        item = Item("image", key, pieces, token_ids, gather, encoder.grid(processed))
        self._check(item, name)
        return item

    def _check(self, item: Item, name: str) -> None:
        """Whatever the options, an item must fit the compiled graphs."""
        for piece in item.pieces:
            if piece.rows > self.buckets[-1]:
                raise RequestError(
                    f"{name} becomes {piece.rows} tokens, and the encoder is compiled for {self.buckets[-1]}; "
                    "scale it down, or raise max_pixels in --mm-processor-kwargs"
                )
            shapes = self._encoder.shapes(piece.rows)
            for field, array in piece.kwargs.items():
                if array.shape != shapes[field][0]:
                    raise RequestError(
                        f"the processor options give {name} {field} of shape {list(array.shape)}, "
                        f"and the model takes {list(shapes[field][0])}"
                    )
                if not np.isfinite(array).all():  # it would poison whichever request had its pages next
                    raise RequestError(f"the processor options give {name} {field} that are not finite")
        if item.gather.max() + 1 != item.rows:
            raise RequestError(
                f"the processor gives {name} {item.gather.max() + 1} placeholder tokens, "
                f"but the model makes {item.rows} embeddings; check processor_config.json"
            )
