"""Finds each of a model's parameters in a checkpoint, and reads any rows of it."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import Model
from tpu_mm.models.parameters import ZERO, Recipe, recipes
from tpu_mm.models.tensor_files import FLOATS, Stored, TensorFile

HEAD, TABLE = "decoder.lm_head.weight", "decoder.embed_tokens.weight"
SHOWN = 4  # names in an error
READERS = 8  # threads; one stream from Cloud Storage is far slower than a host's network


class Source(NamedTuple):
    """Where one parameter lies: all of a tensor, or one of the equal parts of a fused one."""

    tensor: Stored
    part: int
    parts: int

    def rows(self, indices: np.ndarray) -> torch.Tensor:
        first = self.tensor.shape[0] // self.parts * self.part
        return self.tensor.rows(np.where(indices == ZERO, ZERO, indices + first))


class Weights:
    """Every name, shape and type is checked at once, from the files' headers."""

    def __init__(self, model: Model, files: Sequence[TensorFile]) -> None:
        self._files, self._sources = files, _sources(model, files)
        wanted, sources, family = recipes(model), self._sources, type(model).__name__
        if HEAD in sources and HEAD not in wanted:  # tied, and stored all the same
            wanted[HEAD] = wanted[TABLE]
        self._tied_head = sources[HEAD] if wanted.get(HEAD) is wanted[TABLE] else None
        if unused := [source.tensor.name for name, source in sources.items() if name not in wanted]:
            raise CheckpointError(f"the checkpoint has tensors that {family} does not use: {some(unused)}")
        if missing := [model.names.published(name) for name in wanted if name not in sources]:
            raise CheckpointError(f"the checkpoint lacks tensors that {family} needs: {some(missing)}")
        for name, (tensor, _, parts) in sources.items():
            rows, *rest = wanted[name].stored
            if (shape := list(tensor.shape)) != (expected := [rows * parts, *rest]):
                raise CheckpointError(f"the tensor {tensor.name} has shape {shape}, but config.json implies {expected}")
            if tensor.dtype not in FLOATS:
                raise CheckpointError(f"the tensor {tensor.name} is {tensor.dtype}, not a float type")

    def read(self, name: str, recipe: Recipe, dtype: str, rows: slice = slice(None)) -> np.ndarray:
        """Rows of the parameter as the recipe makes it. Those past its end are zeros."""
        indices = recipe.select[0] if 0 in recipe.select else np.arange(recipe.stored[0])
        indices = np.append(indices, np.full(max((rows.stop or 0) - len(indices), 0), ZERO))[rows]
        tensor = self._sources[name].rows(indices)
        if name == TABLE and (head := self._tied_head) and not torch.equal(head.rows(indices).float(), tensor.float()):
            raise CheckpointError(
                f"config.json ties the head to the embedding table, but the tensor {head.tensor.name} differs from it; "
                "set tie_word_embeddings to false"
            )
        tensor = (tensor.flatten(1) if recipe.matrix else tensor).to(getattr(torch, dtype))
        if (columns := recipe.select.get(1)) is not None:
            tensor = tensor.index_select(1, torch.from_numpy(np.maximum(columns, 0)))
            tensor.index_fill_(1, torch.from_numpy(np.flatnonzero(columns == ZERO)), 0)
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if dtype == "bfloat16" else tensor.numpy()

    def checksums(self) -> dict[str, str | None]:
        """Each file's, where its store keeps one."""
        return {file.prefix + file.name: file.listed.checksum for file in self._files}

    def samples(self) -> dict[str, str]:
        """For each tensor, what tells it from another model's or another training step's, at little cost."""
        tensors = {each.tensor.file.prefix + each.tensor.name: each.tensor for each in self._sources.values()}
        with ThreadPoolExecutor(READERS) as threads:
            return dict(zip(tensors, threads.map(Stored.sample, tensors.values())))


def _sources(model: Model, files: Sequence[TensorFile]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for tensor in [tensor for file in files for tensor in file.tensors()]:
        names = model.names.ours(tensor.file.prefix + tensor.name)
        if any(re.fullmatch(pattern, names[0]) for pattern in model.skipped):
            continue
        for part, name in enumerate(names):
            # A checkpoint's own tensor comes first, and replaces its companion's.
            first = sources.setdefault(name, Source(tensor, part, len(names))).tensor
            if first is not tensor and first.file.prefix == tensor.file.prefix:
                raise CheckpointError(f"the tensors {first.name} and {tensor.name} are the same weight")
    return sources


def some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))  # the parts of a fused tensor share a name
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")
