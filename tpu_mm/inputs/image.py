"""An image, or precomputed embeddings in its place, as a multimodal item."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.base import ModalityProcessor
from tpu_mm.inputs.containers import file_digest, reading
from tpu_mm.inputs.image_files import load_image
from tpu_mm.models.encoder_inputs.base import PRECOMPUTED, Options, PrecomputedEmbeddings, in_order
from tpu_mm.request import TEXT, MultiModalItem

EMBEDS = "image_embeds"
FIELDS = {"image_grid_thw": 3, "image_sizes": 2}  # what may come beside them, and its numbers for each image
LARGEST = 1e15  # a square of it, summed over a row, still fits float32


@dataclass(frozen=True)
class Embeddings:
    """One image's."""

    rows: np.ndarray  # [tokens, width]
    fields: Mapping[str, list[int]]


def are_embeddings(source: Any) -> bool:
    """An image's pixels are whole numbers, with at most 4 channels."""
    floats = "float" in str(getattr(source, "dtype", ""))
    return isinstance(source, Mapping) or (floats and len(source.shape) in (2, 3) and source.shape[-1] > 4)


def load_embeddings(source: Any) -> list[Embeddings]:
    """From [tokens, width], [images, tokens, width], or a dict that has those or a list under image_embeds."""
    given = dict(source) if isinstance(source, Mapping) else {EMBEDS: source}
    for name in [name for name in given if name not in (EMBEDS, *FIELDS)]:
        raise RequestError(f"image embeddings have the unknown field {name}{suggest(str(name), [EMBEDS, *FIELDS])}")
    if (embeds := given.pop(EMBEDS, None)) is None:
        raise RequestError(f"a dict in place of an image needs {EMBEDS}")
    fields = {name: _field(name, value) for name, value in given.items()}
    listed = isinstance(embeds, list | tuple) or getattr(embeds, "ndim", 0) == 3
    arrays = [_rows(each) for each in (embeds if listed else [embeds])]
    if len(arrays) == 1 and len(grids := fields.get("image_grid_thw", ())) > 1:  # joined, as the tower returns them
        patches = np.prod(grids, axis=1)
        arrays = np.split(arrays[0], patches.cumsum()[:-1] * len(arrays[0]) // patches.sum())
    for name, values in fields.items():
        if len(values) != len(arrays):
            raise RequestError(f"{name} describes {len(values)} image(s), and {EMBEDS} has {len(arrays)}")
    return [
        Embeddings(rows, {name: each[n].tolist() for name, each in fields.items()}) for n, rows in enumerate(arrays)
    ]


def _field(name: str, value: Any) -> np.ndarray:
    try:
        array = np.atleast_2d(np.asarray(value))
    except (TypeError, ValueError):
        array = np.zeros(0)
    if array.dtype.kind != "i" or array.shape[1:] != (FIELDS[name],) or not ((array > 0) & (array < 2**20)).all():
        raise RequestError(f"{name} must have {FIELDS[name]} whole numbers above 0 for each image")
    return array.astype(np.int64)


def _rows(embeds: Any) -> np.ndarray:
    if "float" not in str(getattr(embeds, "dtype", "")) or embeds.ndim != 2 or not all(embeds.shape):
        what = f"{embeds.dtype} {list(embeds.shape)}" if hasattr(embeds, "dtype") else f"a {type(embeds).__name__}"
        raise RequestError(f"an image's embeddings must be a float tensor of [tokens, width], not {what}")
    # A copy, since the cache must not change with the caller's array.
    rows = np.array(
        embeds.detach().float().cpu().numpy() if hasattr(embeds, "detach") else embeds, np.float32, order="C"
    )
    if not (np.abs(rows) < LARGEST).all():  # it would poison whichever request had its pages next
        raise RequestError(f"an image's embeddings must be finite, and less than {LARGEST:g}")
    return rows


MOST_ROW_PIXELS = 2**20  # no tower makes one row of more
MOST_BLANK_PIXELS = 2**27
STRIP_PIXELS = 2**20
THINNEST, LONGEST_SLIVER = 16, 8192  # the ratio of sides that every processor takes; pixels


class ImageProcessor(ModalityProcessor):
    modality = "image"

    def make(self, source: Any, name: str, given: Options, alone: bool = True) -> MultiModalItem:
        """`alone` is whether it is the prompt's only image."""
        options, alone = self.options(given), alone or not self.layout.depends_on_other_items

        def process(key: bytes, image: Image.Image) -> MultiModalItem:
            return self._item(image, f"{name} ({image.width}x{image.height})", key, options, alone)

        if isinstance(source, os.PathLike):
            with reading(name):
                source = Path(source).read_bytes()
        if isinstance(source, bytes):  # keyed as it is, so that a hit need not decode it
            return self._cached(
                file_digest(source),
                ["file", options, alone],
                lambda key: process(key, load_image(source, name, self.limits)),
            )
        image = load_image(source, name, self.limits)
        return self._cached(_digest(image), [image.size, options, alone], lambda key: process(key, image))

    def _item(self, image: Image.Image, name: str, key: bytes, options: Options, alone: bool) -> MultiModalItem:
        try:
            return self._checked(self._process(name, key, image=image, options=options, alone=alone), name)
        except RequestError:
            if max(image.size) <= THINNEST * min(image.size):
                raise
            return self._item(_widened(image), name, key, options, alone)

    def sample(self) -> Any:
        return Image.new("RGB", (64, 64))

    def from_embeddings(
        self, embeddings: Embeddings, name: str, given: Options, ready: PrecomputedEmbeddings, alone: bool
    ) -> MultiModalItem:
        """The processor lays out a blank image of the same size, and the rows take the places of its."""
        rows, width = embeddings.rows.shape
        if width != ready.width:
            raise RequestError(
                f"the embeddings of {name} must be [tokens, {ready.width}], not {[rows, width]}; "
                "an image's own pixels must be uint8"
            )
        self._check_length(f"{name} has {rows} embeddings", rows, "raise that")
        field = self.layout.layout_field
        for other in embeddings.fields.keys() - {field}:
            raise RequestError(f"this model does not read {other} beside image_embeds; it reads {field}")
        if not (stand_in := self.layout.stand_in(embeddings.fields.get(field))):
            raise RequestError(f'the embeddings of {name} need {field}: pass {{"image_embeds": ..., "{field}": ...}}')
        extent, layout = stand_in
        described = f"{field} {embeddings.fields[field]}" if embeddings.fields else f"one tile, as there is no {field}"
        if extent.height * extent.width > min(rows * MOST_ROW_PIXELS, MOST_BLANK_PIXELS):
            raise RequestError(f"{name} has {rows} embeddings, too few for {described}")
        options, alone = self.options(given) | dict(layout), alone or not self.layout.depends_on_other_items

        def process(key: bytes) -> MultiModalItem:
            blank = Image.new("RGB", (extent.width, extent.height))
            item = self._process(name, key, image=blank, options=options, alone=alone)
            if item.num_embedded_tokens != rows:
                raise RequestError(
                    f"{name} has {rows} embeddings, but the model makes {item.num_embedded_tokens} for {described}"
                )
            pieces = tuple(ready.split(embeddings.rows))
            return replace(item, units=pieces, gather=in_order(item.gather != TEXT), encoder=PRECOMPUTED)

        return self._cached(
            hashlib.sha256(embeddings.rows.data).digest(), [PRECOMPUTED, extent, options, alone], process
        )

    def _run(self, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        image, options = arguments["image"], arguments["options"]
        if arguments["alone"]:
            return super()._run(text, images=[image], images_kwargs=options)
        # In company, every image has as many tokens as any other.
        both = super()._run(text * 2, images=[[image, self.sample()]], images_kwargs=options)
        return {field: value[: len(value) // 2] for field, value in both.items()}


def _widened(image: Image.Image) -> Image.Image:
    """On white. Processors round a sliver's short side down to nothing, or up until it has too many patches."""
    (sliver := image.copy()).thumbnail((LONGEST_SLIVER, LONGEST_SLIVER))
    least = -(-max(sliver.size) // THINNEST)
    canvas = Image.new("RGB", (max(sliver.width, least), max(sliver.height, least)), "white")
    canvas.paste(sliver)
    return canvas


def _digest(image: Image.Image) -> bytes:
    """A strip at a time: copying a huge photo whole would hold Python's lock, and so every stream, for a second."""
    digest, rows = hashlib.sha256(), max(STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    return digest.digest()
