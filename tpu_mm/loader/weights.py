"""Finds each of a model's parameters in a checkpoint, and reads any rows of it."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import ZERO, ParamSource, param_sources
from tpu_mm.loader.tensor_files import FLOATS, Stored, TensorFile
from tpu_mm.models.interfaces import Model
from tpu_mm.models.names import Names

HEAD, TABLE = "decoder.lm_head.weight", "decoder.embed_tokens.weight"
SHOWN = 4  # names in an error
COMPARED_ROWS = 1024  # at a time
READERS = 8  # threads; one stream from Cloud Storage is far slower than a host's network


class TensorSlice(NamedTuple):
    """Where one parameter lies: all of a tensor, or a part of a fused one."""

    tensor: Stored
    parts: Sequence[str]  # the parameters that share the tensor
    first: int = 0  # of its rows
    run: int = 0  # if the parts take turns, the rows of a turn
    transposed: bool = False

    def rows(self, indices: np.ndarray) -> torch.Tensor:
        stored = indices + self.first + (indices // self.run * self.run * (len(self.parts) - 1) if self.run else 0)
        if not self.transposed:
            return self.tensor.rows(np.where(indices == ZERO, ZERO, stored))
        whole = self.tensor.rows(np.arange(self.tensor.shape[0])).T
        return torch.cat([whole, torch.zeros_like(whole[:1])])[np.where(indices == ZERO, len(whole), stored)]


class Weights:
    """Every name, shape and type is checked at once, from the files' headers."""

    def __init__(self, model: Model, files: Sequence[TensorFile]) -> None:
        self._files, sources, wanted, family = files, _sources(model, files), param_sources(model), type(model).__name__
        tied = HEAD not in wanted
        if tied and HEAD in sources and TABLE not in sources:
            sources[TABLE] = sources.pop(HEAD)._replace(parts=[TABLE])
        self._tied_head = tied and HEAD in sources  # and stored all the same
        if self._tied_head:
            wanted[HEAD] = wanted[TABLE]
        if unused := [source.tensor.name for name, source in sources.items() if name not in wanted]:
            raise CheckpointError(f"the checkpoint has tensors that {family} does not use: {some(unused)}")
        if missing := [model.all_names.published(name) for name in wanted if name not in sources]:
            raise CheckpointError(f"the checkpoint lacks tensors that {family} needs: {some(missing)}")
        self._sources = {name: _located(name, each, wanted, model.all_names) for name, each in sources.items()}

    def read(self, name: str, recipe: ParamSource, dtype: str, rows: slice = slice(None)) -> np.ndarray:
        """Rows of the parameter as the recipe makes it. Those past its end are zeros."""
        indices = recipe.select[0] if 0 in recipe.select else np.arange(recipe.stored[0])
        indices = np.append(indices, np.full(max((rows.stop or 0) - len(indices), 0), ZERO))[rows]
        tensor = self._sources[name].rows(indices)
        head = self._sources[HEAD] if self._tied_head and name == TABLE else None
        if head and not torch.equal(head.rows(indices).float(), tensor.float()):
            raise CheckpointError(
                f"the tensor {head.tensor.name} differs from the embedding table that config.json ties it to, and it "
                "could not be read when the graphs were chosen; start again"
            )
        tensor = (tensor.flatten(1) if recipe.matrix else tensor).to(getattr(torch, dtype))
        if (columns := recipe.select.get(1)) is not None:
            tensor = tensor.index_select(1, torch.from_numpy(np.maximum(columns, 0)))
            tensor.index_fill_(1, torch.from_numpy(np.flatnonzero(columns == ZERO)), 0)
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if dtype == "bfloat16" else tensor.numpy()

    def checksums(self) -> dict[str, str | None]:
        """Each file's, where its store keeps one."""
        return {file.prefix + file.name: file.listed.checksum for file in self._files}


def has_own_head(model: Model, files: Sequence[TensorFile]) -> bool:
    """Whether a head is stored beside the embedding table, with other values."""
    sources = _sources(model, files)
    if HEAD not in sources or TABLE not in sources:
        return False
    recipe = param_sources(model)[TABLE]
    wanted = {HEAD: recipe, TABLE: recipe}
    head, table = (_located(name, sources[name], wanted, model.all_names).tensor for name in wanted)
    if (head.file, head.start) == (table.file, table.start):  # PyTorch's format stores a shared tensor once
        return False

    def differs(start: int) -> bool:
        rows = np.arange(start, min(start + COMPARED_ROWS, recipe.stored[0]))
        return not torch.equal(head.rows(rows).float(), table.rows(rows).float())

    threads = ThreadPoolExecutor(READERS)
    try:
        return any(threads.map(differs, range(0, recipe.stored[0], COMPARED_ROWS)))
    finally:
        threads.shutdown(cancel_futures=True)


def _sources(model: Model, files: Sequence[TensorFile]) -> dict[str, TensorSlice]:
    sources, spelling = dict[str, TensorSlice](), model.all_names
    skipped = [pattern for part in model.modules() for pattern in getattr(part, "skipped", ())]
    for tensor in _joined([tensor for file in files for tensor in file.tensors()], spelling):
        names = spelling.ours(tensor.file.prefix + tensor.name)
        if any(re.fullmatch(pattern, names[0]) for pattern in skipped):
            continue
        for name in names:
            # A checkpoint's own tensor comes first, and replaces its companion's.
            first = sources.setdefault(name, TensorSlice(tensor, names)).tensor
            if first is not tensor and first.file.prefix == tensor.file.prefix:
                raise CheckpointError(f"the tensors {first.name} and {tensor.name} are the same weight")
    return sources


def _joined(tensors: list[Stored], names: Names) -> list[Stored]:
    for first, second in names.continued.items():
        by_name = {tensor.name: tensor for tensor in tensors}
        for name in [name for name in by_name if first in name and name.replace(first, second) in by_name]:
            by_name[name] = by_name[name].continued(by_name.pop(name.replace(first, second)))
        tensors = list(by_name.values())
    return tensors


def _located(name: str, source: TensorSlice, wanted: Mapping[str, ParamSource], names: Names) -> TensorSlice:
    """Axes of size 1 do not count in a shape: they change no byte."""
    tensor, recipe, part = source.tensor, wanted[name], source.parts.index(name)
    sizes = [wanted[each].stored[0] for each in source.parts]
    transposed = len(recipe.stored) == 2 and any(middle in tensor.name for middle in names.transposed)
    expected = [sum(sizes), *recipe.stored[1:]][:: -1 if transposed else 1]
    if [size for size in tensor.shape if size != 1] != [size for size in expected if size != 1]:
        raise CheckpointError(
            f"the tensor {tensor.name} has shape {list(tensor.shape)}, but config.json implies {expected}"
        )
    if tensor.dtype not in FLOATS:
        raise CheckpointError(f"the tensor {tensor.name} is {tensor.dtype}, not a float type")
    run = recipe.heads.dim if recipe.heads and any(middle in tensor.name for middle in names.by_head) else 0
    first = part * run if run else sum(sizes[:part])
    return TensorSlice(replace(tensor, shape=tuple(expected)), source.parts, first, run, transposed)


def some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))  # the parts of a fused tensor share a name
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")
