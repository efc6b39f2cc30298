"""Reads rows of tensors out of safetensors files, by byte range. The safetensors library reads only local files."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from precompile.storage.folder import Folder, Listed
from tpu_mm.errors import CheckpointError
from tpu_mm.models.parameters import ZERO

FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
SAFETENSORS = ".safetensors"


@dataclass(frozen=True)
class TensorFile:
    folder: Folder
    name: str
    listed: Listed
    prefix: str = ""  # for the tensors of a checkpoint that is a part of another

    def __str__(self) -> str:
        return f"{self.folder.location}/{self.name}"

    def tensors(self) -> list["Stored"]:
        start = 8 + int.from_bytes(self.read(0, 8), "little")
        if start > min(self.listed.size, 10**8):
            raise CheckpointError(f"cannot read {self}: it is cut short, or is not a safetensors file")
        text = self.read(8, start)
        try:
            header = {name: each for name, each in json.loads(text).items() if name != "__metadata__"}
            found = [
                Stored(self, name, each["dtype"], tuple(each["shape"]), *(start + at for at in each["data_offsets"]))
                for name, each in header.items()
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"cannot read {self}: its header is damaged ({error})") from error
        if (size := max((each.end for each in found), default=start)) != self.listed.size:
            raise CheckpointError(f"cannot read {self}: it has {self.listed.size} bytes, and its header implies {size}")
        for each in found:
            if each.dtype in FLOATS and each.end - each.start != math.prod(each.shape) * FLOATS[each.dtype].itemsize:
                raise CheckpointError(f"cannot read {self}: its header is damaged at the tensor {each.name}")
        return found

    def read(self, start: int, end: int) -> bytes:
        try:
            data = self.folder.read(self.name, start, end)
        except OSError as error:
            raise CheckpointError(f"cannot read {self}: {error.strerror}") from error
        if len(data) < end - start:
            raise CheckpointError(f"cannot read {self}: it is cut short")
        return data


@dataclass(frozen=True)
class Stored:
    """One published tensor."""

    file: TensorFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    rest: "Stored | None" = None  # another that holds the last of `shape`'s rows

    def continued(self, rest: "Stored") -> "Stored":
        if (rest.dtype, rest.shape[1:]) != (self.dtype, self.shape[1:]):
            raise CheckpointError(f"the tensors {self.name} and {rest.name} differ in their type or their width")
        return replace(self, shape=(self.shape[0] + rest.shape[0], *self.shape[1:]), rest=rest)

    def rows(self, indices: np.ndarray) -> torch.Tensor:
        """These rows, with zeros for ZERO. Only the span from the lowest to the highest is read."""
        if self.rest:
            own = self.shape[0] - self.rest.shape[0]
            first, later = replace(self, shape=(own, *self.shape[1:]), rest=None), indices >= own
            rows = first.rows(np.where(later, ZERO, indices))
            if later.any():
                rows[torch.from_numpy(later)] = self.rest.rows(indices[later] - own)
            return rows
        width, wanted = (self.end - self.start) // self.shape[0], indices != ZERO
        raw = np.zeros((len(indices), width), np.uint8)
        if wanted.any():
            low, high = int(indices[wanted].min()), int(indices.max()) + 1
            data = self.file.read(self.start + low * width, self.start + high * width)
            span = np.frombuffer(data, np.uint8).reshape(-1, width)
            if np.array_equal(indices[: high - low], np.arange(low, high)) and wanted.sum() == high - low:
                raw[: high - low] = span  # the usual case, without a second copy
            else:
                raw[wanted] = span[indices[wanted] - low]
        return torch.from_numpy(raw).view(FLOATS[self.dtype]).reshape(len(indices), *self.shape[1:])
