"""Ready embeddings in place of images, in vLLM's forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_mm.errors import RequestError, suggest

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
