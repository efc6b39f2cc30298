"""The files that rows name: which may be read, and whether one has changed since its row was answered."""

import base64
import hashlib
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from precompile.errors import PrecompileError
from precompile.storage import GCS, Denied, Listed, open_folder
from tpu_mm.batch.requests import Row, fingerprint, split
from tpu_mm.config.options import Config
from tpu_mm.errors import RequestError
from tpu_mm.inputs.fetch import MAX_BYTES, read_url

DIGITS = 8  # of a name's fingerprint, and of its contents'
LONGEST_PATH = 4096
READERS = 16
ROWS_AT_ONCE = 256
READS_BEFORE_LISTING = 64  # in one folder of a bucket, which may hold far more than the job names

Marks = Mapping[str, str]  # a fingerprint of each name that a row read -> one of the contents


class RowFiles:
    """A source is a URL, a gs:// address, or a path, which starts at `base` if it is relative."""

    def __init__(self, base: str, config: Config) -> None:
        self._base = base
        self._config = config
        roots = [base, *filter(None, [config.allowed_local_media_path])]
        self._folders = [os.path.realpath(root) for root in roots if not root.startswith(GCS)]
        self._prefixes = [_object_address(root.rstrip("/") + "/") for root in roots if root.startswith(GCS)]

    def read(self, source: str, name: str) -> bytes:
        location = self.locate(source)
        if location is None:
            return read_url(source, name, self._config)
        try:
            if len(source) > LONGEST_PATH:
                raise ValueError("it is too long for a path; base64 must follow data:;base64,")
            folder, file = split(self._allowed(location))
            data = folder.read(file, 0, MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
            return data
        except (OSError, ValueError) as error:
            if isinstance(error, Denied) and "credentials" in str(error):  # every row would fail
                raise PrecompileError(f"cannot read {location}: {error.strerror}") from error
            where = f" at {location}" if len(source) <= 300 else ""
            raise RequestError(f"cannot read {name}{where}: {getattr(error, 'strerror', None) or error}") from error

    def locate(self, source: str) -> str | None:
        """Its path or gs:// address. None for any other URL."""
        if source[:7].lower() == "file://":
            source = unquote(source[7:].removeprefix("localhost"))
        elif re.match(r"(?i)\s*(data:|(?!gs:)\w+://)", source):
            return None
        location = source if source.startswith((GCS, "/")) else f"{self._base}/{source}"
        return _object_address(location) if location.startswith(GCS) else location

    def mark(self, source: str, data: bytes) -> Marks:
        if _is_inline(source):  # it is a part of the row's key
            return {}
        if (self.locate(source) or "").startswith(GCS):
            import google_crc32c  # comes with Google's client

            contents = f"{google_crc32c.value(data):08x}"  # the checksum that a listing tells
        else:
            contents = hashlib.sha256(data).hexdigest()[:DIGITS]
        return {fingerprint(source, DIGITS): contents}

    def _allowed(self, location: str) -> str:
        """What to open. The refusal is the same whether or not the file exists."""
        if location.startswith(GCS):
            if location.startswith(tuple(self._prefixes)):
                return location
        elif self._is_inside(os.path.realpath(location)):
            real = os.path.realpath(location, strict=True)  # the lenient one stops following links at a loop
            if self._is_inside(real):
                if not os.path.isfile(real):
                    raise ValueError("it is not a plain file")
                return real
        raise ValueError("it is not below the input's folder, nor under --allowed-local-media-path")

    def _is_inside(self, path: str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self._folders)


class Changes:
    """Finds the finished rows that would now read other contents. A file that is gone has not changed."""

    def __init__(self, files: RowFiles) -> None:
        self._files = files
        self._reads: Counter[str] = Counter()
        self._listings: dict[str, dict[str, Listed]] = {}

    def among(self, finished: Iterable[tuple[Row, Marks]]) -> Iterator[str]:
        """The rows' keys."""
        finished = iter(finished)
        with ThreadPoolExecutor(READERS) as threads:
            while True:
                checks = {
                    row.key: threads.submit(self._differs, self._in_doubt(row, marks), marks)
                    for row, marks in islice(finished, ROWS_AT_ONCE)
                }
                if not checks:
                    return
                yield from (key for key, check in checks.items() if check.result())

    def _in_doubt(self, row: Row, marks: Marks) -> list[str]:
        """The row's sources that only reading can vouch for."""
        sources = {fingerprint(text, DIGITS): text for text in _strings(row.body) if not _is_inline(text)}
        return [source for name, source in sources.items() if name in marks and self._listed(source) != marks[name]]

    def _differs(self, sources: list[str], marks: Marks) -> bool:
        for source in sources:
            with suppress(RequestError):
                now = self._files.mark(source, self._files.read(source, "a row's file"))
                if not now.items() <= marks.items():
                    return True
        return False

    def _listed(self, source: str) -> str | None:
        """An object's checksum. One request tells a thousand."""
        folder, _, name = (self._files.locate(source) or "").rpartition("/")
        if not folder.startswith(GCS):
            return None
        self._reads[folder] += 1
        if self._reads[folder] == READS_BEFORE_LISTING:
            with suppress(OSError):  # an account may read objects that it may not list
                self._listings[folder] = open_folder(folder).list()
        listed = self._listings.get(folder, {}).get(name)
        return base64.b64decode(listed.checksum).hex() if listed and listed.checksum else None


def _object_address(location: str) -> str:
    path = re.sub(r"/\.(?=/)", "", location.removeprefix(GCS))  # an object's name may have two slashes in a row
    if "/../" not in path:
        return GCS + path
    return GCS + posixpath.normpath(path) + ("/" if path.endswith("/") else "")


def _is_inline(source: str) -> bool:
    return re.match(r"(?i)\s*data:", source) is not None


def _strings(body: Any) -> Iterator[str]:
    """Every one, in whichever form of part it stands."""
    waiting = [body]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
