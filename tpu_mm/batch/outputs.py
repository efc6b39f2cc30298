"""Where a job's lines go. A line that has been added survives a kill within seconds."""

import fcntl
import io
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Protocol

from precompile.storage.folder import GCS
from tpu_mm.batch.places import split, stream

SAVE_SECONDS = 2
THREADS = 16  # for a bucket's parts
BUSY = "another job is writing it"

Filter = Callable[[bytes], bool]


class Output(Protocol):
    def lines(self) -> Iterator[bytes]:
        """What is there. The last may be torn, and after a join that was cut short some come twice."""

    def keep(self, wanted: Filter) -> None:
        """Drop the other lines, all at once."""

    def add(self, lines: list[bytes]) -> None:
        """Call it every second or so, with none if there are none."""

    def save(self) -> None: ...

    def finish(self, wanted: Filter) -> None:
        """Leave one file."""


def open_output(location: str) -> Output:
    if location.endswith(".gz"):
        raise OSError(0, "results are not compressed; name a .jsonl file")
    return BucketOutput(location) if location.startswith(GCS) else LocalOutput(location)


class LocalOutput:
    def __init__(self, location: str) -> None:
        if location == "-" or location.endswith("/") or (os.path.exists(location) and not os.path.isfile(location)):
            raise OSError(0, "it is not a plain file, which a job needs in order to resume")
        self._path, self._saved = Path(location).resolve(), time.monotonic()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = _locked(self._path)

    def lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from file

    def keep(self, wanted: Filter) -> None:
        draft = _locked(path := self._path.with_name(f".{self._path.name}.partial"))
        draft.truncate(0)
        draft.writelines(line.rstrip() + b"\n" for line in self.lines() if wanted(line))
        previous, self._file = self._file, draft
        self.save()
        shutil.copymode(self._path, path)
        path.replace(self._path)
        previous.close()

    def add(self, lines: list[bytes]) -> None:
        self._file.writelines(lines)
        self._file.flush()
        if time.monotonic() > self._saved + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())  # a machine that is preempted loses its page cache
        self._saved = time.monotonic()

    def finish(self, wanted: Filter) -> None:
        self.save()


def _locked(path: Path) -> IO[bytes]:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise OSError(0, BUSY) from None
    return file


class BucketOutput:
    """An object cannot grow, so lines go to numbered parts beside it. Each is uploaded once more when they join."""

    def __init__(self, location: str) -> None:
        self._folder: Any
        (self._folder, self._name), self._location = split(location), location
        listed = sorted(self._folder.list(f"{self._name}.parts"))
        self._parts = [f"{self._name}.parts/{name}" for name in listed if re.fullmatch(r"[0-9]{8}\.jsonl", name)]
        self._generation = self._folder.generation(self._name)
        self._waiting, self._saved = list[bytes](), time.monotonic()

    def lines(self) -> Iterator[bytes]:
        if self._generation:
            with stream(self._location) as file:
                yield from file
        with ThreadPoolExecutor(THREADS) as threads:
            for start in range(0, len(self._parts), THREADS):
                parts = threads.map(self._folder.read, self._parts[start : start + THREADS])
                yield from itertools.chain.from_iterable(map(io.BytesIO, parts))

    def keep(self, wanted: Filter) -> None:
        with tempfile.TemporaryFile() as joined:
            joined.writelines(line.rstrip() + b"\n" for line in self.lines() if wanted(line))
            if not (written := self._folder.replace(self._name, joined, self._generation)):
                raise OSError(0, BUSY)
        self._generation = written
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self._folder.delete, self._parts))
        self._parts = []

    def add(self, lines: list[bytes]) -> None:
        self._waiting += lines
        if time.monotonic() > self._saved + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._waiting:
            if self._folder.generation(self._name) != self._generation:
                raise OSError(0, BUSY)
            number = int(Path(self._parts[-1]).stem) + 1 if self._parts else 1
            (part := io.BytesIO()).writelines(self._waiting)
            name = f"{self._name}.parts/{number:08}.jsonl"
            # An upload that was tried again, because its reply was lost, finds itself there.
            if not self._folder.replace(name, part, 0) and self._folder.read(name) != part.getvalue():
                raise OSError(0, BUSY)
            self._parts.append(name)
        self._waiting, self._saved = [], time.monotonic()

    def finish(self, wanted: Filter) -> None:
        self.save()
        if self._parts:
            self.keep(wanted)
