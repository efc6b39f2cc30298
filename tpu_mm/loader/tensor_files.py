"""A checkpoint's weight files: their digests, and rows of their tensors by byte range."""

import hashlib
import io
import json
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

from precompile.storage import GCS, Folder, Listed, LocalFolder
from tpu_mm.config.options import cache_folder
from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import ZERO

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


BLOCK_BYTES = 2**25
READERS = 8  # files at a time
# A file's times may be this coarse, so a second write within that long of the first could leave them as they are.
SETTLED_SECONDS = 2


class Version(NamedTuple):
    """What can be told about a file without reading it."""

    location: str
    stamp: str  # changes whenever the contents do


def checksums(files: Sequence[TensorFile]) -> dict[str, str] | None:
    """What the store itself has computed of each whole file, if it has that for all. No file is read."""
    if not all(file.listed.checksum for file in files):
        return None
    return {file.prefix + file.name: f"crc32c {file.listed.checksum} of {file.listed.size} bytes" for file in files}


def digests(files: Sequence[TensorFile]) -> dict[str, str]:
    """Each file's SHA-256."""
    versions = [_version(file) for file in files]  # all at once, before a name can come to mean another file
    with ThreadPoolExecutor(READERS) as threads:
        found = threads.map(_digest, files, versions)
        return {file.prefix + file.name: digest for file, digest in zip(files, found)}


def _version(file: TensorFile) -> Version | None:
    """None if a change could go unnoticed."""
    location = f"{file.folder.location}/{file.name}"
    if location.startswith(GCS):
        return Version(location, repr(file.listed)) if file.listed.checksum else None
    try:
        status = os.stat(location)
    except OSError:
        return None
    if abs(time.time() - status.st_ctime) < SETTLED_SECONDS or status.st_size != file.listed.size:
        return None
    # A copy can keep the size and the time of modification, but not the time of the change.
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Version(os.path.realpath(location), repr(stamp))


def _digest(file: TensorFile, version: Version | None) -> str:
    if version is None:
        return _read_whole(file)
    kept = LocalFolder(str(cache_folder() / "digests"))
    entry = hashlib.sha256(os.fsencode(version.location)).hexdigest()
    with suppress(OSError, ValueError):
        digest, stamp = kept.read(entry).decode().splitlines()
        if stamp == version.stamp:
            return digest
    digest = _read_whole(file)
    with suppress(OSError):  # a cache that cannot be written costs only time
        kept.write(entry, f"{digest}\n{version.stamp}\n".encode())
    return digest


def _read_whole(file: TensorFile) -> str:
    digest = hashlib.sha256()
    for start in range(0, file.listed.size, BLOCK_BYTES):
        digest.update(file.read(start, min(start + BLOCK_BYTES, file.listed.size)))
    return digest.hexdigest()
