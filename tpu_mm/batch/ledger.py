"""Which of a job's rows its output has. Each result's id says whose it is, so there is no other state to lose."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from precompile.storage.folder import GCS
from tpu_mm.batch.identity import Command, Contents
from tpu_mm.batch.outputs import Filter, open_output
from tpu_mm.batch.places import naming
from tpu_mm.batch.result_ids import ResultId, parse_id, prefix, split_marks
from tpu_mm.batch.row_files import Changes, RowFiles
from tpu_mm.batch.rows import Result, Row
from tpu_mm.config.options import Config
from tpu_mm.errors import UserError


class Source(Protocol):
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
    def __init__(self, location: str, source: Source, config: Config, retry_errors: bool) -> None:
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

    def record(self, results: Iterable[Result]) -> None:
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
