"""Folders of files, on this machine or on Cloud Storage."""

import errno
import os
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple, Protocol

from precompile.extras import require_extra

GCS = "gs://"


class Listed(NamedTuple):
    size: int
    checksum: str | None  # where the store keeps one


class ServiceError(OSError):
    """A remote store refuses. Unlike one bad file, that will hold for the next too."""


class Denied(ServiceError):
    pass


class Folder(Protocol):
    location: str

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """A file, or as much of the range as it has."""

    def write(self, name: str, data: bytes) -> None:
        """A reader sees all of the file or none of it, whoever else is writing."""

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        """The files that lie directly in it. One that does not exist has none."""


class LocalFolder:
    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with Path(self.location, name).open("rb") as file:
            if start:  # a pipe cannot seek
                file.seek(start)
            return file.read(-1 if end is None else end - start)

    def write(self, name: str, data: bytes) -> None:
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        found = {}
        for path in Path(self.location, subfolder).glob("*"):
            try:
                if path.is_file():
                    found[path.name] = Listed(path.stat().st_size, None)
            except FileNotFoundError:  # another writer's draft
                continue
        return found


class HeldFolder(LocalFolder):
    """A held file can still be read once another has taken its name. One that is written over is an error."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._descriptors: dict[str, int] = {}
        self._statuses: dict[str, os.stat_result] = {}

    def hold(self, name: str) -> os.stat_result:
        """Returns the file's status when it was first held."""
        if name not in self._descriptors:
            descriptor = os.open(Path(self.location, name), os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._statuses[name] = os.fstat(descriptor)
            self._descriptors[name] = descriptor
        return self._statuses[name]

    def status(self, name: str) -> os.stat_result:
        """Of the held file, whatever has its name now."""
        self.hold(name)
        return os.fstat(self._descriptors[name])

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        held = self.hold(name)
        descriptor = self._descriptors[name]
        end = held.st_size if end is None else min(end, held.st_size)
        parts = []
        while start < end and (part := os.pread(descriptor, end - start, start)):  # one call gives at most 2 GiB
            parts.append(part)
            start += len(part)
        now = self.status(name)
        if (now.st_size, now.st_mtime_ns) != (held.st_size, held.st_mtime_ns):
            raise OSError(errno.ESTALE, "it has been written to since it was opened; try again")
        return b"".join(parts)


def open_folder(location: str) -> Folder:
    if not location.startswith(GCS):
        return LocalFolder(location)
    require_extra("gcs", "a gs:// address")
    from precompile.gcs import GcsFolder  # on demand: Google's client takes half a second to import

    return GcsFolder(location)


def pin_folder(location: str) -> Folder:
    """A gs:// folder whose objects are read as they are now, whatever is uploaded later."""
    require_extra("gcs", "a gs:// address")
    from precompile.gcs import PinnedFolder

    return PinnedFolder(location)


def read_file(location: str) -> bytes:
    if not location.startswith(GCS):
        return LocalFolder("").read(location)
    bucket, _, name = location.removeprefix(GCS).partition("/")
    if not name or name.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "it names a folder, not an object")
    return open_folder(GCS + bucket).read(name)
