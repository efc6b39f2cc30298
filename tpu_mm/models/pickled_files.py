"""Finds the tensors in PyTorch's own weight files, which some older checkpoints have alone. No code in them is run."""

import io
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from tpu_mm.errors import CheckpointError
from tpu_mm.models.tensor_files import FLOATS, Stored, TensorFile

DTYPES = {dtype: name for name, dtype in FLOATS.items()}


@dataclass(frozen=True)
class PickledFile(TensorFile):
    """A zip archive that stores each tensor's bytes as they are, so they are read by range as a safetensors file's."""

    def tensors(self) -> list[Stored]:
        if self.read(0, 2) != b"PK":
            raise CheckpointError(f"cannot read {self}: it is damaged, or older than PyTorch 1.6; save it again")
        try:
            with FakeTensorMode():  # which reads no tensor, and notes where each lies
                loaded = torch.load(io.BufferedReader(_Ranges(self)), weights_only=True)
                found = {name: (each, each.untyped_storage()._checkpoint_offset) for name, each in loaded.items()}
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"cannot read {self}: it is damaged, or holds more than tensors") from error
        stored = []
        for name, (tensor, storage) in found.items():
            if not tensor.is_contiguous():
                raise CheckpointError(f"cannot read {self}: the tensor {name} is a view; save it as safetensors")
            start, dtype = storage + tensor.storage_offset() * tensor.itemsize, DTYPES.get(tensor.dtype, tensor.dtype)
            stored.append(Stored(self, name, str(dtype), tuple(tensor.shape), start, start + tensor.nbytes))
        return stored


class _Ranges(io.RawIOBase):
    def __init__(self, file: TensorFile) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._file.listed.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._file.listed.size - self._place)) <= 0:
            return 0
        buffer[:count] = self._file.read(self._place, self._place + count)
        self._place += count
        return count
