"""Which of a job's rows its output has. Each result's id says whose it is, so there is no other state to lose."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

from precompile.storage.folder import GCS
from tpu_mm.batch.outputs import Filter, open_output
from tpu_mm.batch.places import naming
from tpu_mm.batch.rows import Result, Row, fingerprint
from tpu_mm.config.options import Config, flag
from tpu_mm.errors import UserError

ID = re.compile(r"batch_req_1_([0-9a-f]{8})_([0-9a-f]{8})_([0-9a-f]{24})")  # the version, the model, settings, the row
SETTINGS = ("dtype", "seed", "chat_template", "mm_processor_kwargs")  # these change the answers
PRECISION = ("quantization", "kv_cache_dtype")  # so do these. Format 1 counts them only where they are set


class Source(Protocol):
    @property
    def base(self) -> str:
        """Where relative paths start."""

    def rows(self) -> Iterator[Row]: ...


class Ledger:
    def __init__(self, location: str, source: Source, config: Config, retry_errors: bool) -> None:
        """Reads the input and the output, and changes neither unless the output is this job's."""
        model = _real(config.model) if os.path.exists(config.model) else config.model.rstrip("/")
        self._model = fingerprint([model, config.revision], 8)
        lowered = [value for name in PRECISION if (value := getattr(config, name)) != getattr(Config, name)]
        self._settings = fingerprint([_real(source.base), *(getattr(config, name) for name in SETTINGS), *lowered], 8)
        self._prefix = f"batch_req_1_{self._model}_{self._settings}_"
        self.first_error: str | None = None  # of this run
        self._location, self._untidy = location, False
        self.finished: dict[str, bool] = {}  # each row's key -> whether it failed
        if next(source.rows(), None) is None:
            raise UserError(f"the input in {source.base} has no rows, or no files of media that match")
        with naming("write", location):
            self._output = open_output(location)
            self._read()
        self.total = self._compare(source.rows(), retry_errors)
        if retry_errors and any(self.finished.values()):
            self.finished, self._untidy = {key: False for key, bad in self.finished.items() if not bad}, True
        self.errors = sum(self.finished.values())
        if self._untidy:
            with naming("write", location):
                self._output.keep(self._once())

    def record(self, results: Iterable[Result]) -> None:
        lines = []
        for result in results:
            self.finished[result.key] = bool(result.error)
            self.errors += bool(result.error)
            self.first_error = self.first_error or (result.error or {}).get("message")
            name = self._prefix + result.key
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
        for number, line in enumerate(self._output.lines(), 1):
            self._untidy |= not line.endswith(b"\n")
            if found := _identify(line):
                (model, settings, key), bad = found
                if model != self._model:
                    raise self._foreign("it has another model's results")
                if settings != self._settings:
                    options = ", ".join(map(flag, SETTINGS + PRECISION))
                    raise self._foreign(f"it is another job's: the input's folder differs, or one of {options}")
                self._untidy |= key in self.finished
                self.finished[key] = bad and self.finished.get(key, True)  # an answer beats an error
            elif self._is_damaged(line):
                self._untidy = True
            else:
                raise self._foreign(f"its line {number} is not a result of tpu-mm batch")

    def _is_damaged(self, line: bytes) -> bool:
        """Blank, or one of this job's that was cut short. A machine that lost power may have left zeros in it."""
        start, text = f'{{"id":"{self._prefix}'.encode(), line.rstrip(b"\0\r\n ")
        return start.startswith(text[: len(start)]) or (text.startswith(b"\0") and bool(self.finished))

    def _compare(self, rows: Iterable[Row], retry_errors: bool) -> int:
        """Counts the rows. An error may have lost its row, since a user mends the input and then retries."""
        total, strays = 0, set(self.finished)
        for row in rows:
            total += 1
            strays.discard(row.key)
        if answers := {key for key in strays if not self.finished[key]}:
            found = (
                json.loads(x)["custom_id"] for x in self._output.lines() if (y := _identify(x)) and y[0][2] in answers
            )
            raise self._foreign(
                f"it is another job's: {len(answers)} of its answers are to requests that the input lacks, such as "
                f"{next(found)!r}, whose row, file, --prompt or sampling flags differ"
            )
        if strays and not retry_errors:
            raise self._foreign(
                f"{len(strays)} of its errors are of rows that have changed, which needs --retry-errors"
            )
        return total

    def _once(self) -> Filter:
        """Passes the first line of each finished row."""
        left = dict(self.finished)

        def wanted(line: bytes) -> bool:
            found = _identify(line)
            return bool(found and left.get(found[0][2]) == found[1] and left.pop(found[0][2]) is not None)

        return wanted

    def _foreign(self, why: str) -> UserError:
        parts = f", with any parts in {self._location}.parts/," * self._location.startswith(GCS)
        return UserError(f"{self._location}{parts} is left as it is, since {why}")


def _real(location: str) -> str:
    return location if location.startswith(GCS) else os.path.realpath(location)


def _identify(line: bytes) -> tuple[tuple[str, ...], bool] | None:
    """The parts of its id, and whether it is an error."""
    try:
        fields = json.loads(line)
        match = ID.fullmatch(fields["id"])
        return match and (match.groups(), fields["error"] is not None)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
