"""A job's output, which is also its only state."""

import fcntl
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from precompile.storage import GCS
from tpu_mm.batch.requests import Row, RowResult, naming, split, stream
from tpu_mm.batch.result_ids import Command, Contents, ResultId, parse_id, prefix, split_marks
from tpu_mm.batch.row_files import Changes, RowFiles
from tpu_mm.config.options import Config
from tpu_mm.errors import UserError

SAVE_SECONDS = 2
THREADS = 16  # for a bucket's parts
BUSY = "another job is writing it"

Filter = Callable[[bytes], bool]


class ResultStore(Protocol):
    def lines(self) -> Iterator[bytes]:
        """What is there. The last may be torn, and after a join that was cut short some come twice."""

    def keep(self, wanted: Filter) -> None:
        """Drop the other lines, all at once."""

    def add(self, lines: list[bytes]) -> None:
        """Call it every second or so, with none if there are none."""

    def save(self) -> None: ...

    def finish(self, wanted: Filter) -> None:
        """Leave one file."""


def open_output(location: str) -> ResultStore:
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


class RowSource(Protocol):
    @property
    def base(self) -> str:
        """Where relative paths start."""

    @property
    def max_tokens(self) -> int | None:
        """The limit that the command sets for every row."""

    def rows(self) -> Iterator[Row]: ...

    def key_of_file(self, name: str) -> str | None:
        """The key that a file's row would have, if the input's rows are files and would take in this one."""


class Line(NamedTuple):
    id: ResultId
    custom_id: str | int | None
    failed: bool


class Ledger:
    def __init__(self, location: str, source: RowSource, config: Config, retry_errors: bool) -> None:
        """Reads the input and the output, and changes neither."""
        self._location = location
        self._source = source
        self._files = RowFiles(source.base, config)
        self._retry_errors = retry_errors
        self._command = Command.of(config, source.base)
        self._contents: Contents | None = None
        self._marks: dict[str, str] = {}  # of each finished row that read files
        self._untidy = False
        self.finished: dict[str, bool] = {}  # each row's key -> whether it failed
        self.errors = 0
        self.first_error: str | None = None  # of this run

        no_rows = UserError(f"the input in {source.base} has no rows, or no files of media that match")
        if next(source.rows(), None) is None and not (location.startswith(GCS) or os.path.exists(location)):
            raise no_rows
        with naming("write", location):
            self._output = open_output(location)
            self._read()
            self.total = self._compare()
        if not self.total:
            raise no_rows
        if retry_errors:
            self._forget([key for key, failed in self.finished.items() if failed])

    @property
    def needs_model(self) -> bool:
        """Only a finished job of format 1 does not: it has nothing to run, and nothing to compare."""
        return self._contents is not None or len(self.finished) < self.total

    def resume(self, contents: Contents | None) -> None:
        """Refuses another model's output. Otherwise it drops the results of the rows that must run again."""
        contents = contents and contents.limited_to(self._source.max_tokens)
        if contents and self._contents and (difference := contents.difference(self._contents)):
            raise self._foreign(f"it is another job's: {difference}")
        self._contents = contents
        if self._marks:
            rows = (row for row in self._source.rows() if row.key in self._marks and row.key in self.finished)
            marked = ((row, split_marks(self._marks[row.key])) for row in rows)
            self._forget(list(Changes(self._files).among(marked)))
            self._marks.clear()
        self.errors = sum(self.finished.values())
        if self._untidy:
            with naming("write", self._location):
                self._output.keep(self._once())

    def record(self, results: Iterable[RowResult]) -> None:
        lines = []
        for result in results:
            self.finished[result.key] = bool(result.error)
            self.errors += bool(result.error)
            self.first_error = self.first_error or (result.error or {}).get("message")
            name = str(ResultId(self._command, self._contents, result.key, result.files))
            response = result.reply and {"status_code": 200, "request_id": result.reply["id"], "body": result.reply}
            fields = {"id": name, "custom_id": result.custom_id, "response": response, "error": result.error}
            lines.append(json.dumps(fields, separators=(",", ":")).encode() + b"\n")
        with naming("write", self._location):
            self._output.add(lines)

    def save(self) -> None:
        with naming("write", self._location):
            self._output.save()

    def finish(self) -> None:
        with naming("write", self._location):
            self._output.finish(self._once())

    def _read(self) -> None:
        for number, text in enumerate(self._output.lines(), 1):
            self._untidy |= not text.endswith(b"\n")
            if line := _parse(text):
                self._take(line)
            elif self._is_damaged(text):
                self._untidy = True
            else:
                raise self._foreign(f"its line {number} is not a result of tpu-mm batch")

    def _take(self, line: Line) -> None:
        if difference := self._command.difference(line.id.command):
            raise self._foreign(difference)
        if contents := line.id.contents:
            self._contents = self._contents or contents
            if difference := contents.difference(self._contents):
                raise self._foreign(f"it has the results of two jobs, between which {difference}")
        key = line.id.key
        if key in self.finished:
            self._untidy = True
            if line.failed or not self.finished[key]:  # the first line counts, but an answer beats an error
                return
            self._marks.pop(key, None)
        self.finished[key] = line.failed
        if line.id.files:
            self._marks[key] = line.id.files

    def _is_damaged(self, line: bytes) -> bool:
        """Blank, or one of this job's that was cut short. A machine that lost power may have left zeros in it."""
        text = line.rstrip(b"\0\r\n ")
        starts = [f'{{"id":"{prefix(version, self._command)}'.encode() for version in (1, 2)]
        is_ours = any(start.startswith(text[: len(start)]) for start in starts)
        return is_ours or (text.startswith(b"\0") and bool(self.finished))

    def _compare(self) -> int:
        """Counts the rows. An error may have lost its row, since a user mends the input and then retries."""
        total = 0
        strays = set(self.finished)
        for row in self._source.rows():
            total += 1
            strays.discard(row.key)
        if not strays:
            return total

        lines = filter(None, map(_parse, self._output.lines()))
        names = {line.id.key: line.custom_id for line in lines if line.id.key in strays}
        deleted = {key for key, name in names.items() if self._source.key_of_file(str(name)) == key}
        strays -= deleted
        if answers := [name for key, name in names.items() if key in strays and not self.finished[key]]:
            raise self._foreign(
                f"it is another job's: {len(answers)} of its answers are to requests that the input lacks, such as "
                f"{answers[0]!r}, whose row, pattern, --prompt or sampling flags differ"
            )
        if strays and not self._retry_errors:
            raise self._foreign(
                f"{len(strays)} of its errors are of rows that have changed, which needs --retry-errors"
            )
        kept = [key for key in deleted if not (self._retry_errors and self.finished[key])]
        return total + len(kept)

    def _forget(self, keys: list[str]) -> None:
        for key in keys:
            del self.finished[key]
            self._untidy = True

    def _once(self) -> Filter:
        """Passes the first line of each finished row."""
        left = dict(self.finished)

        def wanted(text: bytes) -> bool:
            line = _parse(text)
            if not line or left.get(line.id.key) != line.failed:
                return False
            del left[line.id.key]
            return True

        return wanted

    def _foreign(self, why: str) -> UserError:
        parts = f", with any parts in {self._location}.parts/," * self._location.startswith(GCS)
        return UserError(f"{self._location}{parts} is left as it is, since {why}")


def _parse(text: bytes) -> Line | None:
    try:
        fields = json.loads(text)
        result_id = parse_id(fields["id"])
        return result_id and Line(result_id, fields.get("custom_id"), fields["error"] is not None)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
