"""A job's input: its rows, and the file of requests that they may come from."""

import codecs
import gzip
import hashlib
import io
import json
import os
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from precompile.storage import GCS, Folder, open_folder
from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.routes import CHAT_ROUTE, COMPLETION_ROUTE, JSON_ROUTES, find_json_route
from tpu_mm.errors import UserError

BLOCK = 2**23  # read from a bucket at a time
KEY_DIGITS = 24
GZIP_MAGIC = b"\x1f\x8b"

# A decoding error handler that puts a lone surrogate in place of bad bytes, so that they fail only their own line.
# Python's surrogateescape does that for UTF-8, but not for UTF-16.
MARK_BAD_BYTES = "tpu-mm-mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end", 0)))


class Row(NamedTuple):
    """One request of a job."""

    key: str  # a fingerprint of the request, by which its result is found when the job resumes
    line: int | None  # None for a file of media
    custom_id: str | int | None
    route: str = CHAT_ROUTE
    body: Any = None
    size: int = 0  # the length of its line
    fault: str | None = None  # why it cannot be run


class RowResult(NamedTuple):
    """A row's reply, or its error."""

    key: str
    custom_id: str | int | None
    reply: dict[str, Any] | None
    error: dict[str, Any] | None
    files: str = ""  # fingerprints of the files that the row read, which end its result's id
    num_output_tokens: int = 0


def fingerprint(value: Any, digits: int) -> str:
    """Stored results hold these, so the way that they are computed must never change."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def failed(row: Row, error: ApiError) -> RowResult:
    """Returns the result of a row that ended in this error."""
    details = error.body["error"]
    place = f"line {row.line}: " if row.line else ""
    described = {"code": details["code"] or details["type"], "message": place + details["message"], "line": row.line}
    return RowResult(key=row.key, custom_id=row.custom_id, reply=None, error=described)


def request_key(custom_id: str | int, route: str, body: Any) -> str:
    """Stored keys tell a chat from a completion by a boolean."""
    kind = route == CHAT_ROUTE if route in (CHAT_ROUTE, COMPLETION_ROUTE) else route
    return fingerprint([custom_id, kind, body], KEY_DIGITS)


@dataclass(frozen=True)
class RequestFile:
    """The rows of a JSON Lines file in OpenAI's batch format."""

    location: str
    max_line_length: int

    @property
    def base(self) -> str:
        return posixpath.dirname(absolute(self.location))

    @property
    def max_tokens(self) -> int | None:
        return None

    def rows(self) -> Iterator[Row]:
        line_of_id: dict[str, int] = {}  # where each custom_id came first
        num_faulty: Counter[str] = Counter()  # by the fingerprint of the line's text
        looks_like_other_format = False
        for number, text in self._lines():
            if text == "[" and not line_of_id:
                raise self._wrong_format()
            if text.startswith("[{") or "\0" in text:
                looks_like_other_format = True

            if len(text) > self.max_line_length:
                row = _faulty_row(number, text="", fault="it is longer than --max-body-bytes")
            else:
                row = _parse_row(number, text)
            if row.custom_id is not None:
                first_line = line_of_id.setdefault(str(row.custom_id), number)
                if first_line != number:
                    # This row loses its id, so that looking the id up among the results finds the first row's.
                    fault = f"the custom_id {row.custom_id!r:.100} is on line {first_line} too"
                    row = _faulty_row(number, text, fault)
            if row.fault:
                # Equal faulty lines are told apart by a count. A line number would change when the file is edited.
                num_faulty[row.key] += 1
                row = row._replace(key=fingerprint([row.key, num_faulty[row.key]], KEY_DIGITS))
            yield row
        if looks_like_other_format and not line_of_id:
            raise self._wrong_format()

    def key_of_file(self, name: str) -> None:
        """Always None: these rows are lines, and deleting a file of media removes none of them."""

    def _wrong_format(self) -> UserError:
        return UserError(
            f"{self.location} is a JSON array or not text; a batch has an object on each line, and media needs --prompt"
        )

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yields the number and the text of each line that is not blank."""
        with reporting_io_errors("read", self.location), stream(self.location) as raw:
            try:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
                # The encoding that json.loads would choose. The file is decoded as a stream, since it may be huge.
                text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), MARK_BAD_BYTES)
                for number, line in enumerate(_cut_lines(text, self.max_line_length + 2), 1):
                    line = line.lstrip("\ufeff").strip()  # files that were concatenated have a byte-order mark each
                    if line:
                        yield number, line
            except zlib.error as error:
                raise OSError(0, "its gzip is damaged") from error


def _cut_lines(text: io.TextIOWrapper, max_length: int) -> Iterator[str]:
    """Yields each line's first `max_length` characters, without holding the rest in memory."""
    while line := text.readline(max_length):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(2**20)
        yield line


def _parse_row(number: int, text: str) -> Row:
    custom_id = None
    try:
        text.encode()  # fails if MARK_BAD_BYTES has marked the line
        fields = json.loads(text)
        custom_id = _custom_id(fields)  # read first, so that a row with another fault still has its id
        request = BatchRequest.parse(fields)
        body = request.body
        key = request_key(custom_id, request.route, body)
        return Row(key=key, line=number, custom_id=custom_id, route=request.route, body=body, size=len(text))
    except UnicodeError:
        fault = "it is not UTF-8 or UTF-16; save the file as UTF-8"
    except json.JSONDecodeError as error:
        fault = f"it is not JSON: {error.msg}, at column {error.colno}"
    except (ValueError, RecursionError):
        fault = "it has too deep a nesting or too long a number"
    except ApiError as error:
        fault = str(error)
    return _faulty_row(number, text, fault, custom_id=custom_id)


def _custom_id(fields: Any) -> str | int:
    if not isinstance(fields, dict):
        raise ApiError(400, "a row must be a JSON object")
    custom_id = fields.get("custom_id")
    if custom_id is None:
        raise field_error("custom_id", "is missing")
    if type(custom_id) not in (str, int):
        raise field_error("custom_id", "must be a string or a whole number")
    return custom_id


class BatchRequest(RequestModel):
    """A line of a file in OpenAI's batch format."""

    custom_id: Any  # see `_custom_id`
    body: dict[Any, Any]
    url: str | None = None
    method: str = "POST"

    @property
    def route(self) -> str:
        if self.url is None:
            return COMPLETION_ROUTE if "prompt" in self.body else CHAT_ROUTE
        route = find_json_route(self.url)
        if route is None:
            raise field_error("url", f"must be one of {', '.join(JSON_ROUTES)}")
        return route

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method.upper() != "POST":
            raise field_error("method", "must be POST")
        return self


def _faulty_row(number: int, text: str, fault: str, custom_id: str | int | None = None) -> Row:
    return Row(key=fingerprint(text, KEY_DIGITS), line=number, custom_id=custom_id, fault=fault)


def absolute(location: str) -> str:
    return location if location.startswith(GCS) else os.path.abspath(location)


def split(location: str) -> tuple[Folder, str]:
    """Returns a file's folder and its name there."""
    folder, _, name = absolute(location).rpartition("/")
    is_bucket = folder + "/" == GCS
    if not name or is_bucket:
        raise IsADirectoryError(0, "it names a folder, not a file")
    return open_folder(folder or "/"), name


def stream(location: str) -> io.BufferedReader:
    if location.startswith(GCS):
        folder, name = split(location)
        return folder.open(name, BLOCK)
    if os.path.exists(location) and not os.path.isfile(location):
        raise OSError(0, "it is not a plain file, which a job needs in order to resume")
    return open(location, "rb")


@contextmanager
def reporting_io_errors(verb: str, location: str) -> Iterator[None]:
    """Turns a failure to read or write into a UserError such as "cannot read in.jsonl: Permission denied"."""
    try:
        yield
    except (OSError, EOFError, UnicodeError) as error:
        raise UserError(f"cannot {verb} {location}: {getattr(error, 'strerror', None) or error}") from error
