"""An image, or precomputed embeddings in its place, as a multimodal item."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from tpu_mm.errors import RequestError, suggest
from tpu_mm.inputs.containers import file_digest, read_bytes, reading
from tpu_mm.inputs.documents import Page
from tpu_mm.inputs.image_files import load_image
from tpu_mm.inputs.pixels import PixelProcessor
from tpu_mm.models.encoder_inputs.base import PRECOMPUTED, Extent, Options, PrecomputedEmbeddings, gather_in_order
from tpu_mm.request import TEXT, MultiModalItem

# A sliver is an image that is too thin for the model's processor.
MAX_ASPECT_RATIO = 16  # every processor takes this
MAX_SLIVER_LENGTH = 8192  # pixels
STRIP_PIXELS = 2**20  # hashed at a time

IMAGE_EMBEDS = "image_embeds"
LAYOUT_FIELDS = {"image_grid_thw": 3, "image_sizes": 2}  # what may come beside embeddings -> its numbers per image
MAX_LAYOUT_VALUE = 2**20
MAX_EMBED_VALUE = 1e15  # its square, summed over an embedding, still fits float32
MAX_PIXELS_PER_EMBED = 2**20  # no tower makes one embedding of more
MAX_BLANK_PIXELS = 2**27  # of the image that stands in for embeddings


@dataclass(frozen=True)
class ImageEmbeddings:
    """The precomputed embeddings of one image."""

    embeds: np.ndarray  # [tokens, width]
    fields: Mapping[str, list[int]]  # those of LAYOUT_FIELDS that came with them


class ImageProcessor(PixelProcessor):
    """In every method, `is_only_image` is whether the prompt has no other. Some models then tile it differently."""

    modality = "image"
    options_keyword = "images_kwargs"

    def make_item(self, source: Any, name: str, mm_kwargs: Options, is_only_image: bool = True) -> MultiModalItem:
        options = self.options(mm_kwargs)
        alone = self._is_processed_alone(is_only_image)

        def process(key: bytes, image: Image.Image) -> MultiModalItem:
            sized_name = f"{name} ({image.width}x{image.height})"
            return self._process_image(image, name=sized_name, key=key, options=options, alone=alone)

        if isinstance(source, Page):
            description = ["page", source.position, source.scale, options, alone]
            return self._cached(source.digest, description, lambda key: process(key, source.load(self.limits)))
        if isinstance(source, bytes | os.PathLike):
            with reading(name):
                data = read_bytes(source)

            def process_file(key: bytes) -> MultiModalItem:
                return process(key, load_image(data, name, self.limits))

            # A file is keyed by its bytes, so that a hit decodes nothing.
            return self._cached(file_digest(data), ["file", options, alone], process_file)
        image = load_image(source, name, self.limits)
        return self._cached(_pixel_digest(image), [image.size, options, alone], lambda key: process(key, image))

    def make_stand_in(self, source: Any, name: str, mm_kwargs: Options, is_only_image: bool) -> MultiModalItem:
        """To check a prompt, never to run it: the item of some image of this size, whose tokens are the same."""
        options = self.options(mm_kwargs)
        alone = self._is_processed_alone(is_only_image)
        image = source.load(self.limits) if isinstance(source, Page) else load_image(source, name, self.limits)

        def process(key: bytes) -> MultiModalItem:
            sized_name = f"{name} ({image.width}x{image.height})"
            return self._process_image(image, name=sized_name, key=key, options=options, alone=alone)

        return self._cached(b"", ["stand-in", image.size, options, alone], process)

    def make_item_from_embeddings(
        self,
        embeddings: ImageEmbeddings,
        name: str,
        mm_kwargs: Options,
        precomputed: PrecomputedEmbeddings,
        is_only_image: bool,
    ) -> MultiModalItem:
        """The processor lays out a blank image of the same size, and the embeddings replace that image's."""
        num_embeds, width = embeddings.embeds.shape
        if width != precomputed.width:
            raise RequestError(
                f"the embeddings of {name} must be [tokens, {precomputed.width}], not {[num_embeds, width]}; "
                "an image's own pixels must be uint8"
            )
        self._check_length(f"{name} has {num_embeds} embeddings", num_embeds, "raise that")
        extent, layout_options = self._blank_image_for(embeddings, name)
        options = self.options(mm_kwargs) | dict(layout_options)
        alone = self._is_processed_alone(is_only_image)

        def process(key: bytes) -> MultiModalItem:
            blank = Image.new("RGB", (extent.width, extent.height))
            item = self._process(name, key, image=blank, images_kwargs=options, alone=alone)
            if item.num_embedded_tokens != num_embeds:
                raise RequestError(
                    f"{name} has {num_embeds} embeddings, but the model makes {item.num_embedded_tokens} "
                    f"for {self._describe_layout(embeddings)}"
                )
            units = tuple(precomputed.split(embeddings.embeds))
            return replace(item, units=units, gather=gather_in_order(item.gather != TEXT), encoder=PRECOMPUTED)

        digest = hashlib.sha256(embeddings.embeds.data).digest()
        return self._cached(digest, [PRECOMPUTED, extent, options, alone], process)

    def dummy_source(self) -> Any:
        return Image.new("RGB", (64, 64))

    def _is_processed_alone(self, is_only_image: bool) -> bool:
        return is_only_image or not self.layout.depends_on_other_items

    def _process_image(
        self, image: Image.Image, name: str, key: bytes, options: Options, alone: bool
    ) -> MultiModalItem:
        """A sliver that is refused is widened and tried again."""
        try:
            item = self._process(name, key, image=image, images_kwargs=options, alone=alone)
            self._check_item(item, name)
            return item
        except RequestError:
            if max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
                raise
            return self._process_image(_widen(image), name=name, key=key, options=options, alone=alone)

    def _call_hf_processor(self, text: str, **hf_kwargs: Any) -> dict[str, np.ndarray]:
        image = hf_kwargs["image"]
        options = hf_kwargs["images_kwargs"]
        if hf_kwargs["alone"]:
            return super()._call_hf_processor(text, images=[image], images_kwargs=options)
        # Beside another image, every image has the same number of tokens, so the first half of each array is ours.
        both = super()._call_hf_processor(text * 2, images=[[image, self.dummy_source()]], images_kwargs=options)
        return {field: array[: len(array) // 2].copy() for field, array in both.items()}

    def _blank_image_for(self, embeddings: ImageEmbeddings, name: str) -> tuple[Extent, Options]:
        """The size and the processor options of an image whose tokens are laid out as the embeddings' fields say."""
        field = self.layout.layout_field
        for other_field in embeddings.fields:
            if other_field != field:
                raise RequestError(f"this model does not read {other_field} beside image_embeds; it reads {field}")
        stand_in = self.layout.dummy_image(embeddings.fields.get(field))
        if not stand_in:
            raise RequestError(f'the embeddings of {name} need {field}: pass {{"image_embeds": ..., "{field}": ...}}')
        extent, options = stand_in
        num_embeds = len(embeddings.embeds)
        if extent.height * extent.width > min(num_embeds * MAX_PIXELS_PER_EMBED, MAX_BLANK_PIXELS):
            raise RequestError(f"{name} has {num_embeds} embeddings, too few for {self._describe_layout(embeddings)}")
        return extent, options

    def _describe_layout(self, embeddings: ImageEmbeddings) -> str:
        field = self.layout.layout_field
        if embeddings.fields:
            return f"{field} {embeddings.fields[field]}"
        return f"one tile, as there is no {field}"


def _widen(image: Image.Image) -> Image.Image:
    """Pads a sliver with white. Processors round its short side down to nothing, or up to too many patches."""
    sliver = image.copy()
    sliver.thumbnail((MAX_SLIVER_LENGTH, MAX_SLIVER_LENGTH))
    min_side = math.ceil(max(sliver.size) / MAX_ASPECT_RATIO)
    canvas = Image.new("RGB", (max(sliver.width, min_side), max(sliver.height, min_side)), "white")
    canvas.paste(sliver)
    return canvas


def _pixel_digest(image: Image.Image) -> bytes:
    """A strip at a time: copying a huge photo whole would hold the GIL, and so stall every stream, for a second."""
    digest = hashlib.sha256()
    strip_height = max(STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, strip_height):
        bottom = min(top + strip_height, image.height)
        digest.update(image.crop((0, top, image.width, bottom)).tobytes())
    return digest.digest()


def are_embeddings(source: Any) -> bool:
    """Tells embeddings from an image, whose pixels are integers with at most 4 channels."""
    if isinstance(source, Mapping):
        return True
    return _is_float(source) and len(source.shape) in (2, 3) and source.shape[-1] > 4


def load_embeddings(source: Any) -> list[ImageEmbeddings]:
    """From [tokens, width], [images, tokens, width], or a dict that has one of those or a list under image_embeds."""
    entries = dict(source) if isinstance(source, Mapping) else {IMAGE_EMBEDS: source}
    known_names = [IMAGE_EMBEDS, *LAYOUT_FIELDS]
    for name in entries:
        if name not in known_names:
            raise RequestError(f"image embeddings have the unknown field {name}{suggest(str(name), known_names)}")
    embeds = entries.pop(IMAGE_EMBEDS, None)
    if embeds is None:
        raise RequestError(f"a dict in place of an image needs {IMAGE_EMBEDS}")
    fields = {name: _read_layout_field(name, value) for name, value in entries.items()}
    arrays = _split_by_image(embeds, fields.get("image_grid_thw"))
    for name, values in fields.items():
        if len(values) != len(arrays):
            raise RequestError(f"{name} describes {len(values)} image(s), and {IMAGE_EMBEDS} has {len(arrays)}")
    images = []
    for index, array in enumerate(arrays):
        image_fields = {name: values[index].tolist() for name, values in fields.items()}
        images.append(ImageEmbeddings(array, image_fields))
    return images


def _split_by_image(embeds: Any, grids: np.ndarray | None) -> list[np.ndarray]:
    is_batch = isinstance(embeds, list | tuple) or getattr(embeds, "ndim", 0) == 3
    tensors = embeds if is_batch else [embeds]
    arrays = [_read_embeds(tensor) for tensor in tensors]
    if len(arrays) != 1 or grids is None or len(grids) <= 1:
        return arrays
    # Several images are joined in one tensor, as the tower returns them. Each has a share in proportion to its patches.
    (joined,) = arrays
    num_patches = np.prod(grids, axis=1)
    boundaries = num_patches.cumsum()[:-1] * len(joined) // num_patches.sum()
    return np.split(joined, boundaries)


def _read_layout_field(name: str, value: Any) -> np.ndarray:
    """[images, LAYOUT_FIELDS[name]]"""
    error = RequestError(f"{name} must have {LAYOUT_FIELDS[name]} whole numbers above 0 for each image")
    try:
        array = np.atleast_2d(np.asarray(value))
    except (TypeError, ValueError):
        raise error from None
    if array.dtype.kind != "i" or array.shape[1:] != (LAYOUT_FIELDS[name],):
        raise error
    if (array <= 0).any() or (array >= MAX_LAYOUT_VALUE).any():
        raise error
    return array.astype(np.int64)


def _read_embeds(tensor: Any) -> np.ndarray:
    if not _is_float(tensor) or tensor.ndim != 2 or not all(tensor.shape):
        found = f"{tensor.dtype} {list(tensor.shape)}" if hasattr(tensor, "dtype") else f"a {type(tensor).__name__}"
        raise RequestError(f"an image's embeddings must be a float tensor of [tokens, width], not {found}")
    if hasattr(tensor, "detach"):  # torch's
        tensor = tensor.detach().float().cpu().numpy()
    embeds = np.array(tensor, np.float32, order="C")  # a copy, since the cache must not change with the caller's array
    if not (np.abs(embeds) < MAX_EMBED_VALUE).all():  # NaN in the KV cache would reach the next request on those pages
        raise RequestError(f"an image's embeddings must be finite, and less than {MAX_EMBED_VALUE:g}")
    return embeds


def _is_float(tensor: Any) -> bool:
    """It goes by the dtype's name, which works for NumPy, torch and JAX alike."""
    return "float" in str(getattr(tensor, "dtype", ""))
