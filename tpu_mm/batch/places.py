"""Reading a job's input and output, here or on Cloud Storage."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from precompile.storage.folder import GCS, Folder
from precompile.storage.locations import open_folder
from tpu_mm.errors import UserError

BLOCK = 2**23  # read from a bucket at a time


def absolute(location: str) -> str:
    return location if location.startswith(GCS) else os.path.abspath(location)


def split(location: str) -> tuple[Folder, str]:
    folder, _, name = absolute(location).rpartition("/")
    if not name or folder == GCS[:-1]:
        raise IsADirectoryError(0, "it names a folder, not a file")
    return open_folder(folder or "/"), name


def stream(location: str) -> io.BufferedReader:
    if location.startswith(GCS):
        return io.BufferedReader(_Ranges(*split(location)), BLOCK)
    if os.path.exists(location) and not os.path.isfile(location):
        raise OSError(0, "it is not a plain file, which a job needs in order to resume")
    return open(location, "rb")


@contextmanager
def naming(verb: str, location: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError) as error:
        raise UserError(f"cannot {verb} {location}: {getattr(error, 'strerror', None) or error}") from error


class _Ranges(io.RawIOBase):
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._place, self._ended = folder, name, 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b"" if self._ended else self._folder.read(self._name, self._place, self._place + len(buffer))
        buffer[: len(data)] = data
        self._place, self._ended = self._place + len(data), len(data) < len(buffer)
        return len(data)
