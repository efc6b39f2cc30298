"""Reads safetensors files into a model's layout, one tensor at a time."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import Model
from tpu_mm.models.parameters import recipes

HEAD, TABLE = "decoder.lm_head.weight", "decoder.embed_tokens.weight"
SHOWN = 4  # names in an error


class Source(NamedTuple):
    """Where one parameter lies in a checkpoint."""

    file: Any
    name: str
    part: int
    parts: int

    def read(self) -> torch.Tensor:
        return self.file.get_tensor(self.name).chunk(self.parts)[self.part]


def read_weights(model: Model, files: Sequence[Path], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    """Every name, shape and type is checked before the first tensor is read."""
    wanted, sources = recipes(model), _sources(model, files)
    tied_head = None if HEAD in wanted else sources.pop(HEAD, None)
    if unused := [source.name for name, source in sources.items() if name not in wanted]:
        raise CheckpointError(f"the checkpoint has tensors that {type(model).__name__} does not use: {_some(unused)}")
    if missing := [model.names.published(name) for name in wanted if name not in sources]:
        raise CheckpointError(f"the checkpoint lacks tensors that {type(model).__name__} needs: {_some(missing)}")
    for name, source in sources.items():
        header, (rows, *rest) = source.file.get_slice(source.name), wanted[name].stored
        if (shape := header.get_shape()) != (expected := [rows * source.parts, *rest]):
            raise CheckpointError(f"the tensor {source.name} has shape {shape}, but config.json implies {expected}")
        if not header.get_dtype().startswith(("F", "BF")):
            raise CheckpointError(f"the tensor {source.name} is {header.get_dtype()}, not a float type")
    if tied_head and not torch.equal(tied_head.read().float(), sources[TABLE].read().float()):
        raise CheckpointError(
            f"config.json ties the head to the embedding table, but the tensor {tied_head.name} differs from it; "
            "set tie_word_embeddings to false"
        )
    for name, recipe in wanted.items():
        tensor = recipe.apply(sources[name].read().to(getattr(torch, dtype))).contiguous()
        yield name, tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if dtype == "bfloat16" else tensor.numpy()


def _sources(model: Model, files: Sequence[Path]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {path}, which may be cut short: {error}") from error
        for published in file.keys():  # noqa: SIM118
            names = model.names.ours(published)
            if any(re.fullmatch(pattern, names[0]) for pattern in model.skipped):
                continue
            for part, name in enumerate(names):
                if name in sources:
                    raise CheckpointError(f"the tensors {sources[name].name} and {published} are the same weight")
                sources[name] = Source(file, published, part, len(names))
    return sources


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))  # the parts of a fused tensor share a name
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")
