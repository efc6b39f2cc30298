"""A job's input: its rows, which come from a file of requests or from a folder of media."""

import codecs
import gzip
import hashlib
import io
import json
import math
import os
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

from pydantic import model_validator

from precompile.storage import GCS, Folder, open_folder
from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.errors import UserError

BLOCK = 2**23  # read from a bucket at a time
KEY_DIGITS = 24
CHAT_ROUTE = "/v1/chat/completions"
COMPLETION_ROUTE = "/v1/completions"
GZIP_MAGIC = b"\x1f\x8b"

# A decoding error handler that puts a lone surrogate in place of bad bytes, so that they fail only their own line.
# Python's surrogateescape does that for UTF-8, but not for UTF-16.
MARK_BAD_BYTES = "tpu-mm-mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end", 0)))

EXTENSIONS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff wma",
}
MODALITY_OF_EXTENSION = {
    f".{extension}": modality for modality, extensions in EXTENSIONS.items() for extension in extensions.split()
}
# Without --max-tokens, a media file's key is computed as if it were this. Stored results depend on that.
MAX_TOKENS_IN_KEY = 512


class Row(NamedTuple):
    """One request of a job."""

    key: str  # a fingerprint of the request, by which its result is found when the job resumes
    line: int | None  # None for a file of media
    custom_id: str | int | None
    chat: bool = True  # False for /v1/completions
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

    @property
    def num_output_tokens(self) -> int:
        return self.reply["usage"]["completion_tokens"] if self.reply else 0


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


def _request_key(custom_id: str | int, chat: bool, body: Any) -> str:
    return fingerprint([custom_id, chat, body], KEY_DIGITS)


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
        chat = request.route == CHAT_ROUTE
        key = _request_key(custom_id, chat, body)
        return Row(key=key, line=number, custom_id=custom_id, chat=chat, body=body, size=len(text))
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
        return "/v1" + self.url.removeprefix("/v1")  # Azure's files lack the prefix

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        if self.route not in (CHAT_ROUTE, COMPLETION_ROUTE):
            raise field_error("url", f"must be {CHAT_ROUTE} or {COMPLETION_ROUTE}")
        if self.method.upper() != "POST":
            raise field_error("method", "must be POST")
        return self


def _faulty_row(number: int, text: str, fault: str, custom_id: str | int | None = None) -> Row:
    return Row(key=fingerprint(text, KEY_DIGITS), line=number, custom_id=custom_id, fault=fault)


@dataclass
class MediaFiles:
    """One row for each file of media that matches a pattern. Every row asks the same prompt."""

    base: str
    pattern: Sequence[str]  # one glob for each level of folders below `base`
    prompt: str
    sampling: Mapping[str, Any]
    num_skipped: int = 0  # the files that match but are not named as media, in the latest pass over the rows
    last_skipped: str = ""

    @classmethod
    def at(cls, location: str, prompt: str, sampling: Mapping[str, Any]) -> Self:
        """`location` is a pattern, one file, or a folder."""
        location = absolute(location).rstrip("/")
        levels = location.split("/")
        first_glob = _first_glob(levels)
        if first_glob is not None:
            base = "/".join(levels[:first_glob]) or "/"
            pattern = levels[first_glob:]
        elif _modality(location) and not os.path.isdir(location):
            base = posixpath.dirname(location)
            pattern = [levels[-1].replace("[", "[[]")]
        else:
            base = location
            pattern = ["**"]
        return cls(base=base, pattern=pattern, prompt=prompt, sampling=sampling)

    @property
    def max_tokens(self) -> int | None:
        return self.sampling.get("max_tokens")

    def rows(self) -> Iterator[Row]:
        self.num_skipped = 0
        with reporting_io_errors("list", self.base):
            for name in filter(self._selects, self._names()):
                if modality := _modality(name):
                    yield self._row(name, modality)
                else:
                    self.num_skipped += 1
                    self.last_skipped = name

    def key_of_file(self, name: str) -> str | None:
        modality = _modality(name)
        if modality and self._selects(name):
            return self._row(name, modality).key
        return None

    def _selects(self, name: str) -> bool:
        levels = name.split("/")
        is_hidden = any(level.startswith(".") for level in levels)
        return not is_hidden and _matches(levels, self.pattern)

    def _row(self, name: str, modality: str) -> Row:
        media = {"type": f"{modality}_url", f"{modality}_url": {"url": f"./{name}"}}
        messages = [{"role": "user", "content": [media, {"type": "text", "text": self.prompt}]}]
        body = {"messages": messages, **self.sampling}
        key = _request_key(name, chat=True, body={"max_tokens": MAX_TOKENS_IN_KEY} | body)
        return Row(key=key, line=None, custom_id=name, body=body)

    def _names(self) -> Iterator[str]:
        if self.base.startswith(GCS):
            return open_folder(self.base).walk()  # type: ignore[attr-defined]
        max_depth = math.inf if "**" in self.pattern else len(self.pattern) - 1
        return _walk(self.base, max_depth)


def _modality(name: str) -> str | None:
    extension = posixpath.splitext(name)[1]
    return MODALITY_OF_EXTENSION.get(extension.lower())


def _first_glob(levels: Sequence[str]) -> int | None:
    """Returns the index of the first level with wildcards. A name such as "in [1]" is literal if it exists."""
    for index, level in enumerate(levels):
        if re.search(r"[*?]|\[.+\]", level) and not _exists(levels[: index + 1]):
            return index
    return None


def _exists(levels: Sequence[str]) -> bool:
    location = "/".join(levels)
    if not location.startswith(GCS):
        return os.path.exists(location)
    parent: Any = open_folder("/".join(levels[:-1]))
    folder: Any = open_folder(location)
    if len(levels) <= 3:  # "gs:", "" and the bucket
        return False
    with reporting_io_errors("list", location):
        is_object = parent.generation(levels[-1])
        return bool(is_object or next(folder.walk(), None))


def _walk(folder: str, max_depth: float, prefix: str = "", ancestors: Sequence[str] = ()) -> Iterator[str]:
    """Yields the files' relative paths, unsorted since there may be millions. Links to an ancestor are not followed."""
    real_path = os.path.realpath(folder)
    if any(f"{ancestor}/".startswith(f"{real_path}/") for ancestor in ancestors):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            # DirEntry.is_dir raises for a link that loops, and os.path.isdir does not.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                yield prefix + entry.name
            elif max_depth > 0 and not entry.name.startswith("."):
                yield from _walk(
                    entry.path, max_depth - 1, prefix=f"{prefix}{entry.name}/", ancestors=[*ancestors, real_path]
                )


def _matches(levels: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not levels
    if pattern[0] == "**":
        return any(_matches(levels[num_skipped:], pattern[1:]) for num_skipped in range(len(levels) + 1))
    return bool(levels) and fnmatchcase(levels[0], pattern[0]) and _matches(levels[1:], pattern[1:])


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
