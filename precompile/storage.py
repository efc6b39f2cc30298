"""Folders of files, on this machine or on Cloud Storage."""

import errno
import io
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from precompile.extras import require_extra

GCS = "gs://"


class Listed(NamedTuple):
    """What a folder's listing says about one file."""

    size: int
    checksum: str | None  # None if the store keeps no checksums


class ServiceError(OSError):
    """A remote store refused a request. Unlike a fault in one file, this will also hold for the next file."""


class Denied(ServiceError):
    """The credentials are missing, unusable or insufficient."""


class NoCredentials(Denied):
    """The credentials are missing or unusable, so every request will fail."""


class Folder(Protocol):
    location: str

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """The whole file, or as much of the range [start, end) as the file has."""

    def open(self, name: str, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        """A seekable file that fetches `buffer_size` bytes at a time. It raises the same errors as `read`."""

    def write(self, name: str, data: bytes) -> None:
        """Write atomically: a reader sees all of the file or none of it, whoever else is writing."""

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        """The files that lie directly in the subfolder. A subfolder that does not exist has none."""


class LocalFolder:
    def __init__(self, location: str) -> None:
        self.location = location

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with Path(self.location, name).open("rb") as file:
            if start:  # a pipe cannot seek
                file.seek(start)
            return file.read(-1 if end is None else end - start)

    def open(self, name: str, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        return io.BufferedReader(open(Path(self.location, name), "rb", buffering=0), buffer_size)

    def write(self, name: str, data: bytes) -> None:
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"{uuid.uuid4().hex}.partial")  # a longer one might be too long
        try:
            temporary.write_bytes(data)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        files = {}
        for path in Path(self.location, subfolder).glob("*"):
            try:
                if path.is_file():
                    files[path.name] = Listed(path.stat().st_size, checksum=None)
            except FileNotFoundError:  # another writer has just renamed its temporary file
                continue
        return files


class HeldFolder(LocalFolder):
    """Keeps its files open, so that one can still be read after another file has taken its name.

    Reading a file that has been overwritten in place is an error.
    """

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._descriptors: dict[str, int] = {}
        self._first_statuses: dict[str, os.stat_result] = {}

    def hold(self, name: str) -> os.stat_result:
        """Open the file, unless it is held already. Returns its status when it was first held."""
        if name not in self._descriptors:
            descriptor = os.open(Path(self.location, name), os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._first_statuses[name] = os.fstat(descriptor)
            self._descriptors[name] = descriptor
        return self._first_statuses[name]

    def status(self, name: str) -> os.stat_result:
        """The present status of the held file, whichever file has its name now."""
        self.hold(name)
        return os.fstat(self._descriptors[name])

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        size = self.hold(name).st_size
        end = size if end is None else min(end, size)
        parts = []
        with self._unchanged(name):
            while start < end:  # one call returns at most 2 GiB
                part = os.pread(self._descriptors[name], end - start, start)
                if not part:
                    break
                parts.append(part)
                start += len(part)
        return b"".join(parts)

    def open(self, name: str, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        self.hold(name)
        # This opens the held file again with a position of its own. A duplicated descriptor would share one.
        file = open(f"/proc/self/fd/{self._descriptors[name]}", "rb", buffering=0)  # noqa: SIM115
        return io.BufferedReader(GuardedFile(file, partial(self._unchanged, name)), buffer_size)

    @contextmanager
    def _unchanged(self, name: str) -> Iterator[None]:
        """Raise after the body if the file has been written to since it was first held."""
        first = self.hold(name)
        yield
        now = self.status(name)
        if now.st_size != first.st_size or now.st_mtime_ns != first.st_mtime_ns:
            raise OSError(errno.ESTALE, "it has been written to since it was opened; try again")


class GuardedFile(io.RawIOBase):
    """Runs each read of a file inside `guard()`, which is where a folder raises its own errors."""

    def __init__(self, file: IO[bytes], guard: Callable[[], AbstractContextManager[None]]) -> None:
        self._file = file
        self._guard = guard

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self._guard():
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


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
    """The contents of a local path or a gs:// object."""
    if not location.startswith(GCS):
        return LocalFolder("").read(location)
    bucket, _, name = location.removeprefix(GCS).partition("/")
    if not name or name.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "it names a folder, not an object")
    return open_folder(GCS + bucket).read(name)
