"""A job's output file. It is also the job's only state: a job resumes by reading it."""

import fcntl
import io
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
from tpu_mm.batch.folders import MediaFiles
from tpu_mm.batch.requests import Row, RowResult, reporting_io_errors, split, stream
from tpu_mm.batch.result_ids import Command, Contents, ResultId, id_prefix, split_marks
from tpu_mm.batch.row_files import ChangeDetector, MarkedRow, RowFiles
from tpu_mm.config.options import Config
from tpu_mm.errors import UserError

SAVE_SECONDS = 2
NUM_THREADS = 16  # that read or delete the parts in a bucket
BUSY = "another job is writing it"

LineFilter = Callable[[bytes], bool]


class RowSource(Protocol):
    """A job's input: a `RequestFile`, `MediaFiles` or `Recordings`."""

    @property
    def base(self) -> str:
        """The folder in which a row's relative paths start."""

    @property
    def max_tokens(self) -> int | None:
        """The limit that the command sets for every row."""

    def rows(self) -> Iterator[Row]:
        """Reads the input from its start."""

    def key_of_file(self, name: str) -> str | None:
        """Returns the key that this file's row would have if it existed, or None if it would get no row."""


class ResultStore(Protocol):
    """Where the lines of results are kept: a `LocalOutput` or a `BucketOutput`."""

    def lines(self) -> Iterator[bytes]:
        """Yields the stored lines. The last may be cut short, and some come twice after an interrupted `finish`."""

    def keep(self, wanted: LineFilter) -> None:
        """Drops the lines that are not wanted, atomically."""

    def add(self, lines: list[bytes]) -> None:
        """Appends lines, and saves every `SAVE_SECONDS`. So call it about once a second, even with no lines."""

    def save(self) -> None:
        """Makes the lines that were added survive the loss of this machine."""

    def finish(self, wanted: LineFilter) -> None:
        """Saves, and leaves the results as one file."""


class StoredResult(NamedTuple):
    """The fields of an output line that matter for resuming."""

    id: ResultId
    custom_id: str | int | None
    failed: bool
    was_cut: bool


class Ledger:
    """Knows which rows of the input have a result in the output, and records new results.

    The constructor reads both and changes neither. Then call `resume`, `record` as results come, and `finish`.
    """

    def __init__(self, location: str, source: RowSource, config: Config, retry_errors: bool) -> None:
        self._location = location
        self._source = source
        self._files = RowFiles(source.base, config)
        self._retry_errors = retry_errors
        self._command = Command.of(config, source.base)
        self._contents: Contents | None = None
        self._marks: dict[str, str] = {}  # by row key, for the finished rows that read files
        self._needs_rewrite = False  # the output has lines that are damaged, repeated or out of date
        self.finished: dict[str, bool] = {}  # each finished row's key -> whether it failed
        self.cut_keys: set[str] = set()  # of the finished rows whose answers a limit on tokens has cut
        self.num_errors = 0
        self.first_error: RowResult | None = None  # of this run

        no_rows = UserError(f"the input in {source.base} has no rows, or no files of media that match")
        input_is_empty = next(source.rows(), None) is None
        output_may_exist = location.startswith(GCS) or os.path.exists(location)
        if input_is_empty and not output_may_exist:  # before opening the output would create it
            raise no_rows
        with reporting_io_errors("write", location):
            self._store = open_output(location)
            self._read_output()
            self.num_rows = self._count_rows()
        if not self.num_rows:
            raise no_rows
        if retry_errors:
            self._forget([key for key, failed in self.finished.items() if failed])

    @property
    def needs_model(self) -> bool:
        """False only for a finished job of format 1, which has no row to run and no model fingerprints to compare."""
        return self._contents is not None or len(self.finished) < self.num_rows

    def resume(self, contents: Contents | None) -> None:
        """Refuses an output that another model wrote, and drops the results of the rows that must run again."""
        if contents:
            contents = contents.with_max_tokens(self._source.max_tokens)
            difference = self._contents and contents.difference(self._contents)
            if difference:
                raise self._refusal(f"it is another job's: {difference}")
        self._contents = contents
        if self._marks:
            changed = ChangeDetector(self._files).changed_keys(self._marked_rows())
            self._forget(list(changed))
            self._marks.clear()
        self.num_errors = sum(self.finished.values())
        if self._needs_rewrite:
            with reporting_io_errors("write", self._location):
                self._store.keep(self._one_line_per_row())

    def record(self, results: Iterable[RowResult]) -> None:
        lines = []
        for result in results:
            self.finished[result.key] = bool(result.error)
            if result.error:
                self.num_errors += 1
                self.first_error = self.first_error or result
            if _was_cut(result.reply):
                self.cut_keys.add(result.key)
            lines.append(self._format_line(result))
        with reporting_io_errors("write", self._location):
            self._store.add(lines)

    def save(self) -> None:
        with reporting_io_errors("write", self._location):
            self._store.save()

    def finish(self) -> None:
        with reporting_io_errors("write", self._location):
            self._store.finish(self._one_line_per_row())

    def _format_line(self, result: RowResult) -> bytes:
        result_id = ResultId(command=self._command, contents=self._contents, key=result.key, files=result.files)
        response = None
        if result.reply:
            response = {"status_code": 200, "request_id": result.reply.get("id", result.key), "body": result.reply}
        fields = {"id": str(result_id), "custom_id": result.custom_id, "response": response, "error": result.error}
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"

    def _read_output(self) -> None:
        for number, line in enumerate(self._store.lines(), 1):
            if not line.endswith(b"\n"):
                self._needs_rewrite = True
            if stored := _parse_line(line):
                self._check_same_job(stored.id)
                self._note_finished(stored)
            elif self._is_damaged(line):
                self._needs_rewrite = True
            else:
                raise self._refusal(f"its line {number} is not a result of tpu-mm batch")

    def _check_same_job(self, result_id: ResultId) -> None:
        if difference := self._command.difference(result_id.command):
            raise self._refusal(difference)
        if result_id.contents:
            self._contents = self._contents or result_id.contents
            if difference := result_id.contents.difference(self._contents):
                raise self._refusal(f"it has the results of two jobs, between which {difference}")

    def _note_finished(self, stored: StoredResult) -> None:
        """Of several lines for one row the first counts, except that an answer replaces an error."""
        key = stored.id.key
        if key in self.finished:
            self._needs_rewrite = True
            replaces_error = self.finished[key] and not stored.failed
            if not replaces_error:
                return
            self._marks.pop(key, None)
        self.finished[key] = stored.failed
        if stored.was_cut:
            self.cut_keys.add(key)
        if stored.id.files:
            self._marks[key] = stored.id.files

    def _is_damaged(self, line: bytes) -> bool:
        """Whether a line is blank, is one of this job's that was cut short, or has the zeros that a power cut left."""
        text = line.rstrip(b"\0\r\n ")
        for version in (1, 2):
            start = f'{{"id":"{id_prefix(version, self._command)}'.encode()
            if start.startswith(text) or text.startswith(start):
                return True
        return text.startswith(b"\0") and bool(self.finished)

    def _count_rows(self) -> int:
        """Counts the input's rows, and the results of deleted files of media, which stay in the output."""
        num_rows = 0
        orphans = set(self.finished)
        for row in self._source.rows():
            num_rows += 1
            orphans.discard(row.key)
        if not orphans:
            return num_rows

        custom_ids = {}
        for line in self._store.lines():
            stored = _parse_line(line)
            if stored and stored.id.key in orphans:
                custom_ids[stored.id.key] = stored.custom_id
        deleted = {key for key, custom_id in custom_ids.items() if self._source.key_of_file(str(custom_id)) == key}
        self._check_orphans({key: custom_id for key, custom_id in custom_ids.items() if key not in deleted})
        if isinstance(self._source, MediaFiles):  # a document that now has other pages loses the old ones' results
            outdated = {key for key in deleted if self._source.has_counted(str(custom_ids[key]))}
            self._forget(list(outdated))
            deleted -= outdated
        if self._retry_errors:  # it drops every error, and a deleted file cannot run again
            deleted = {key for key in deleted if not self.finished[key]}
        return num_rows + len(deleted)

    def _check_orphans(self, custom_ids: dict[str, str | int | None]) -> None:
        """Refuses results whose rows the input lacks. With --retry-errors an error may be one: its row was mended."""
        answered = [custom_id for key, custom_id in custom_ids.items() if not self.finished[key]]
        if answered:
            raise self._refusal(
                f"it is another job's: {len(answered)} of its answers are to requests that the input lacks, such as "
                f"{answered[0]!r}, whose row, pattern, --prompt, or flags for sampling or transcription differ"
            )
        if custom_ids and not self._retry_errors:
            raise self._refusal(
                f"{len(custom_ids)} of its errors are of rows that have changed, which needs --retry-errors"
            )

    def _marked_rows(self) -> Iterator[MarkedRow]:
        for row in self._source.rows():
            if row.key in self._marks and row.key in self.finished:
                yield MarkedRow(row, split_marks(self._marks[row.key]))

    def _forget(self, keys: list[str]) -> None:
        for key in keys:
            del self.finished[key]
            self.cut_keys.discard(key)
            self._needs_rewrite = True

    def _one_line_per_row(self) -> LineFilter:
        """Returns a filter that passes, for each finished row, the first line that has the row's outcome."""
        unseen = dict(self.finished)

        def wanted(line: bytes) -> bool:
            stored = _parse_line(line)
            if not stored or unseen.get(stored.id.key) != stored.failed:
                return False
            del unseen[stored.id.key]
            return True

        return wanted

    def _refusal(self, reason: str) -> UserError:
        output = self._location
        if output.startswith(GCS):
            output += f", with any parts in {self._location}.parts/,"
        return UserError(f"{output} is left as it is, since {reason}")


def _parse_line(line: bytes) -> StoredResult | None:
    try:
        fields = json.loads(line)
        result_id = ResultId.parse(fields["id"])
        if result_id is None:
            return None
        return StoredResult(
            id=result_id,
            custom_id=fields.get("custom_id"),
            failed=fields["error"] is not None,
            was_cut=_was_cut((fields.get("response") or {}).get("body")),
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _was_cut(reply: dict[str, Any] | None) -> bool:
    """A completion, a response and Anthropic's message each have their own way to say so."""
    if not reply:
        return False
    has_cut_choice = any(choice.get("finish_reason") == "length" for choice in reply.get("choices", ()))
    return has_cut_choice or reply.get("status") == "incomplete" or reply.get("stop_reason") == "max_tokens"


def open_output(location: str) -> ResultStore:
    if location.endswith(".gz"):
        raise OSError(0, "results are not compressed; name a .jsonl file")
    return BucketOutput(location) if location.startswith(GCS) else LocalOutput(location)


class LocalOutput:
    """A local file that is appended to. A lock on it keeps a second job out."""

    def __init__(self, location: str) -> None:
        is_special = os.path.exists(location) and not os.path.isfile(location)
        if is_special or location == "-" or location.endswith("/"):
            raise OSError(0, "it is not a plain file, which a job needs in order to resume")
        self._path = Path(location).resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = _open_locked(self._path)
        self._saved_at = time.monotonic()

    def lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from file

    def keep(self, wanted: LineFilter) -> None:
        new_path = self._path.with_name(f".{self._path.name}.partial")
        new_file = _open_locked(new_path)
        new_file.truncate(0)
        new_file.writelines(_kept_lines(self, wanted))
        old_file = self._file
        self._file = new_file
        self.save()
        shutil.copymode(self._path, new_path)
        new_path.replace(self._path)
        old_file.close()  # last, so that the output is never without a lock

    def add(self, lines: list[bytes]) -> None:
        self._file.writelines(lines)
        self._file.flush()
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())  # a machine that is preempted loses its page cache
        self._saved_at = time.monotonic()

    def finish(self, wanted: LineFilter) -> None:
        self.save()


class BucketOutput:
    """An object in Cloud Storage. It cannot grow, so new lines go to numbered parts beside it.

    `finish` joins the parts into the object, which uploads each line a second time. A write succeeds only if its object
    is still at the generation that this job knows, which keeps a second job out.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._folder: Any
        self._folder, self._name = split(location)
        listed = sorted(self._folder.list(f"{self._name}.parts"))
        self._parts = [f"{self._name}.parts/{name}" for name in listed if re.fullmatch(r"[0-9]{8}\.jsonl", name)]
        self._generation = self._folder.generation(self._name)  # 0 if there is no such object
        self._unsaved: list[bytes] = []
        self._saved_at = time.monotonic()

    def lines(self) -> Iterator[bytes]:
        if self._generation:
            with stream(self._location) as file:
                yield from file
        with ThreadPoolExecutor(NUM_THREADS) as threads:
            for start in range(0, len(self._parts), NUM_THREADS):
                for data in threads.map(self._folder.read, self._parts[start : start + NUM_THREADS]):
                    yield from io.BytesIO(data)

    def keep(self, wanted: LineFilter) -> None:
        with tempfile.TemporaryFile() as joined:
            joined.writelines(_kept_lines(self, wanted))
            generation = self._folder.replace(self._name, joined, self._generation)
        if not generation:
            raise OSError(0, BUSY)
        self._generation = generation
        with ThreadPoolExecutor(NUM_THREADS) as threads:
            list(threads.map(self._folder.delete, self._parts))
        self._parts = []

    def add(self, lines: list[bytes]) -> None:
        self._unsaved += lines
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            self._upload_part(self._unsaved)
        self._unsaved = []
        self._saved_at = time.monotonic()

    def finish(self, wanted: LineFilter) -> None:
        self.save()
        if self._parts:
            self.keep(wanted)

    def _upload_part(self, lines: list[bytes]) -> None:
        if self._folder.generation(self._name) != self._generation:
            raise OSError(0, BUSY)
        number = int(Path(self._parts[-1]).stem) + 1 if self._parts else 1
        name = f"{self._name}.parts/{number:08}.jsonl"
        part = io.BytesIO()
        part.writelines(lines)
        created = self._folder.replace(name, part, 0)
        # If an upload's reply is lost, the client tries again and finds our own part there.
        if not created and self._folder.read(name) != part.getvalue():
            raise OSError(0, BUSY)
        self._parts.append(name)


def _kept_lines(store: ResultStore, wanted: LineFilter) -> Iterator[bytes]:
    return (line.rstrip() + b"\n" for line in store.lines() if wanted(line))


def _open_locked(path: Path) -> IO[bytes]:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise OSError(0, BUSY) from None
    return file
