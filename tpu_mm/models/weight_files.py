"""Which of a model's files hold its weights, by transformers' rule."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from tpu_mm.errors import CheckpointError
from tpu_mm.models.origins import Origin
from tpu_mm.models.pickled_files import PickledFile
from tpu_mm.models.tensor_files import SAFETENSORS, TensorFile

INDEX = ".index.json"
WHOLE = ("model.safetensors", "pytorch_model.bin")
USUAL = [name + ending for name in WHOLE for ending in ("", INDEX)]  # the first that is there counts


class WeightFiles:
    """Chosen and held at once, so that they go with the config. A fault waits, since compiling needs no weights."""

    def __init__(self, origin: Origin, config: Mapping[str, Any]) -> None:
        self._origin = origin
        self._names: list[str] = []
        self._fault: CheckpointError | None = None
        try:
            self._names = self._choose(config.get("transformers_weights"))
            origin.hold(self._names)
        except CheckpointError as fault:
            self._fault = fault

    def to_load(self) -> list[TensorFile]:
        if self._fault:
            raise self._fault
        return list(map(_in_its_format, self._origin.weight_files(self._names)))

    def to_inspect(self) -> list[TensorFile]:
        """For a look at a few tensors: nothing is downloaded."""
        if self._fault:
            raise self._fault
        return list(map(_in_its_format, self._origin.files_in_place(self._names)))

    def _choose(self, named: Any) -> list[str]:
        origin = self._origin
        if named is None:
            first = next(filter(origin.has, USUAL), None)
            if first is None:
                raise origin.lacking(" or ".join(WHOLE))
        elif str(named).endswith((SAFETENSORS, SAFETENSORS + INDEX)):
            first = self._found(named)
        else:
            raise CheckpointError(f"transformers_weights in config.json of {origin.name} names no safetensors file")
        return list(map(self._found, self._shards(first))) if first.endswith(INDEX) else [first]

    def _shards(self, index: str) -> list[str]:
        try:
            listed = json.loads((self._origin.folder / index).read_bytes())["weight_map"]
            return sorted(set(map(str, listed.values())))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"cannot read {index} of {self._origin.name}: {error}") from error

    def _found(self, name: str) -> str:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{self._origin.name} names weights outside its folder: {name}")
        if not self._origin.has(str(path)):
            raise self._origin.lacking(name)
        return str(path)


def _in_its_format(file: TensorFile) -> TensorFile:
    return file if file.name.endswith(SAFETENSORS) else PickledFile(**vars(file))
