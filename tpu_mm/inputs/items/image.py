"""An image, or ready embeddings in its place -> an item."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.errors import RequestError
from tpu_mm.inputs.containers import file_digest, reading
from tpu_mm.inputs.embeddings import Embeddings
from tpu_mm.inputs.images import load_image
from tpu_mm.inputs.items.maker import Maker
from tpu_mm.models.encoders.encoder import Options, in_order
from tpu_mm.models.encoders.ready import READY, Ready
from tpu_mm.records.request import TEXT, Item

MOST_ROW_PIXELS = 2**20  # no tower makes one row of more
MOST_BLANK_PIXELS = 2**27
STRIP_PIXELS = 2**20
THINNEST, LONGEST_SLIVER = 16, 8192  # the ratio of sides that every processor takes; pixels


class ImageMaker(Maker):
    modality = "image"

    def make(self, source: Any, name: str, given: Options, alone: bool = True) -> Item:
        """`alone` is whether it is the prompt's only image."""
        options, alone = self.options(given), alone or not self.encoder.minds_company

        def process(key: bytes, image: Image.Image) -> Item:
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

    def _item(self, image: Image.Image, name: str, key: bytes, options: Options, alone: bool) -> Item:
        try:
            return self._checked(self._process(name, key, image=image, options=options, alone=alone), name)
        except RequestError:
            if max(image.size) <= THINNEST * min(image.size):
                raise
            return self._item(_widened(image), name, key, options, alone)

    def sample(self) -> Any:
        return Image.new("RGB", (64, 64))

    def from_embeddings(self, embeddings: Embeddings, name: str, given: Options, ready: Ready, alone: bool) -> Item:
        """The processor lays out a blank image of the same size, and the rows take the places of its."""
        rows, width = embeddings.rows.shape
        if width != ready.width:
            raise RequestError(
                f"the embeddings of {name} must be [tokens, {ready.width}], not {[rows, width]}; "
                "an image's own pixels must be uint8"
            )
        self._check_length(f"{name} has {rows} embeddings", rows, "raise that")
        field = self.encoder.layout_field
        for other in embeddings.fields.keys() - {field}:
            raise RequestError(f"this model does not read {other} beside image_embeds; it reads {field}")
        if not (stand_in := self.encoder.stand_in(embeddings.fields.get(field))):
            raise RequestError(f'the embeddings of {name} need {field}: pass {{"image_embeds": ..., "{field}": ...}}')
        extent, layout = stand_in
        described = f"{field} {embeddings.fields[field]}" if embeddings.fields else f"one tile, as there is no {field}"
        if extent.height * extent.width > min(rows * MOST_ROW_PIXELS, MOST_BLANK_PIXELS):
            raise RequestError(f"{name} has {rows} embeddings, too few for {described}")
        options, alone = self.options(given) | dict(layout), alone or not self.encoder.minds_company

        def process(key: bytes) -> Item:
            blank = Image.new("RGB", (extent.width, extent.height))
            item = self._process(name, key, image=blank, options=options, alone=alone)
            if item.embedded != rows:
                raise RequestError(f"{name} has {rows} embeddings, but the model makes {item.embedded} for {described}")
            pieces = tuple(ready.split(embeddings.rows))
            return replace(item, pieces=pieces, gather=in_order(item.gather != TEXT), encoder=READY)

        return self._cached(hashlib.sha256(embeddings.rows.data).digest(), [READY, extent, options, alone], process)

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
