"""Reading a job's input and media, here or on Cloud Storage."""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from precompile.errors import PrecompileError
from precompile.storage.folder import GCS, Denied, Folder
from precompile.storage.locations import open_folder
from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError, UserError
from tpu_mm.inputs.urls import MAX_BYTES, read_url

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


def read_media(base: str, config: Config, source: str, name: str) -> bytes:
    """`source` is a URL, a gs:// address, or a path, which starts at `base` if it is relative."""
    if source[:7].lower() == "file://":
        source = unquote(source[7:].removeprefix("localhost"))
    elif re.match(r"(?i)\s*(data:|(?!gs:)\w+://)", source):
        return read_url(source, name, config)
    location = source if source.startswith((GCS, "/")) else f"{base}/{source}"
    try:
        if len(source) > 4096:
            raise ValueError("it is too long for a path; base64 must follow data:;base64,")
        if location.startswith(GCS):
            path = location.removeprefix(GCS).replace("/./", "/")  # an object's name may have two slashes in a row
            location = GCS + (posixpath.normpath(path) if "/../" in path else path)
        elif (only := config.allowed_local_media_path) and not Path(location).resolve().is_relative_to(
            Path(only).resolve()
        ):
            raise ValueError("it is not under --allowed-local-media-path")
        elif os.path.exists(location) and not os.path.isfile(location):
            raise ValueError("it is not a plain file")
        folder, file = split(location)
        if len(data := folder.read(file, 0, MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        return data
    except (OSError, ValueError) as error:
        if isinstance(error, Denied) and "credentials" in str(error):  # every row would fail
            raise PrecompileError(f"cannot read {location}: {error.strerror}") from error
        where = f" at {location}" * (len(source) <= 300)
        raise RequestError(f"cannot read {name}{where}: {getattr(error, 'strerror', None) or error}") from error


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
