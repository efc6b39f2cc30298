"""What the modalities share: options, the cache, and turning a processor's output into an item that fits the graphs."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tpu_mm.errors import RequestError
from tpu_mm.inputs.items.cache import ItemCache
from tpu_mm.inputs.limits import MediaLimits
from tpu_mm.models.checkpoint import Checkpoint
from tpu_mm.models.encoders.encoder import Encoder, Options, Room
from tpu_mm.records.request import Item

# Processor options that say how to hand over the media, which is our business.
RESERVED = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info", "image_seq_length"}
RESERVED |= {"video_metadata", "return_metadata"}


class Maker(ABC):
    """`given` is always this modality's share of mm_processor_kwargs."""

    modality: ClassVar[str]

    def __init__(
        self, checkpoint: Checkpoint, encoder: Encoder, room: Room, cache: ItemCache, limits: MediaLimits
    ) -> None:
        self.checkpoint, self.encoder, self.room, self.limits, self._cache = checkpoint, encoder, room, limits, cache
        self.graphs, self.largest_bucket = self.modality, 0  # set once all the modalities' buckets are known
        self._cache_salt = ""
        self._by_salt = {"": self}

    def salted(self, cache_salt: str) -> "Maker":
        """The same, but its items have other keys, so that no cache serves them to a prompt with another salt."""
        if cache_salt not in self._by_salt:
            twin = copy.copy(self)
            twin._cache_salt = cache_salt
            self._by_salt[cache_salt] = twin
        return self._by_salt[cache_salt]

    @abstractmethod
    def make(self, source: Any, name: str, given: Options) -> Item:
        """`source` is what the caller passed, and `name` is for errors."""

    @abstractmethod
    def sample(self) -> Any:
        """A small source, to try options on."""

    @cached_property
    def preprocessor(self) -> Any:
        return self.checkpoint.preprocessor(self.modality)

    @property
    def known_options(self) -> Set[str]:
        return {*self.preprocessor.valid_kwargs.__annotations__, *self.encoder.own_options} - RESERVED

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        return self.encoder.options(self.preprocessor, given, self.room, frames)

    def _cached(self, content: bytes, description: Any, process: Callable[[bytes], Item]) -> Item:
        header = json.dumps([self._cache_salt, self.modality, description], sort_keys=True)
        key = hashlib.sha256(header.encode() + content).digest()
        return self._cache.get(key, process)

    def _process(self, name: str, key: bytes, count: int = 1, **arguments: Any) -> Item:
        """Runs the processor on `count` placeholders that make up one item."""
        processor, encoder = self.checkpoint.processor, self.encoder
        text = str(getattr(processor, f"{self.modality}_token")) * count
        try:
            processed = self._run(text, **arguments)
            token_ids, around = self._trimmed(processed["input_ids"].astype(np.int32))
            pieces, gather = tuple(encoder.split(processed)), encoder.gather(processed, token_ids)
            positions = encoder.positions(processed, token_ids)
        except Exception as error:  # a processor raises errors of every type for a bad size or option
            raise RequestError(f"the model's processor refused {name}: {str(error)[:300]}") from error
        return Item(self.modality, key, pieces, token_ids, gather, self.graphs, positions, around)

    def _run(self, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        return self.checkpoint.reader.process(self.checkpoint.processor, text, **arguments)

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
        return [*added, *filter(None, own), self.encoder.token_id]

    def _checked(self, item: Item, name: str) -> Item:
        """Whatever the options, an item must fit the compiled graphs."""
        for piece in item.pieces:
            if piece.rows > self.largest_bucket:
                self._check_length(f"{name} becomes {len(item.token_ids)} tokens", len(item.token_ids), "scale it down")
                each = "" if len(item.pieces) == 1 else " at a time"
                raise RequestError(
                    f"{name} becomes {piece.rows} tokens{each}, and the encoder is compiled for {self.largest_bucket}; "
                    f"scale it down, or raise {self.encoder.size_option} in --mm-processor-kwargs"
                )
            self._check_arrays(piece.kwargs, piece.rows, name)
        spare, tokens = self.encoder.spare_rows, item.embedded
        if spare is not None and not 0 <= item.rows - tokens <= spare:
            raise RequestError(
                f"the processor gives {name} {tokens} placeholder tokens, "
                f"but the model makes {item.rows} embeddings; check processor_config.json"
            )
        return item

    def _check_arrays(self, kwargs: Mapping[str, np.ndarray], rows: int, name: str) -> None:
        shapes = self.encoder.shapes(rows)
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
        if rows > self.room.prompt:
            raise RequestError(
                f"{what}, which is more than --max-model-len ({self.room.prompt}) has tokens for; {remedy}"
            )
