"""A job's rows, from a file of requests or a folder of media."""

import codecs
import gzip
import hashlib
import io
import json
import os
import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from precompile.storage import GCS, Folder, open_folder
from tpu_mm.api.errors import ApiError
from tpu_mm.api.protocol import Fields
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


ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}  # whether it is a chat


def fingerprint(value: Any, digits: int) -> str:
    """Stored results hold these, so they must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:digits]


class Row(NamedTuple):
    key: str  # a fingerprint of what it asks
    line: int | None  # None for a folder's file
    custom_id: str | int | None
    chat: bool = True
    body: Any = None
    size: int = 0  # of its text
    fault: str | None = None  # why it cannot be run


class RowResult(NamedTuple):
    key: str
    custom_id: str | int | None
    reply: dict[str, Any] | None
    error: dict[str, Any] | None
    files: str = ""  # fingerprints of what the row read, for its id

    @property
    def tokens(self) -> int:
        return self.reply["usage"]["completion_tokens"] if self.reply else 0


def request_row(line: int | None, custom_id: str | int, chat: bool, body: Any, size: int) -> Row:
    return Row(fingerprint([custom_id, chat, body], 24), line, custom_id, chat, body, size)


def faulty_row(line: int, custom_id: str | int | None, text: str, fault: str) -> Row:
    return Row(fingerprint(text, 24), line, custom_id, fault=fault)


def failed(row: Row, error: ApiError) -> RowResult:
    details, where = error.body["error"], f"line {row.line}: " if row.line else ""
    described = {"code": details["code"] or details["type"], "message": where + details["message"], "line": row.line}
    return RowResult(row.key, row.custom_id, None, described)


TOO_LONG = "it is longer than --max-body-bytes"
MARK_FAULTS = "tpu-mm-mark"  # as surrogateescape does for UTF-8 alone, so that bad bytes cost only their line
codecs.register_error(MARK_FAULTS, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class RequestFile:
    location: str
    longest: int  # of a line

    @property
    def base(self) -> str:
        return posixpath.dirname(absolute(self.location))

    @property
    def max_tokens(self) -> int | None:
        return None

    def rows(self) -> Iterator[Row]:
        first_lines: dict[str, int] = {}  # of each custom_id
        repeats, foreign = Counter[str](), False  # of each faulty row's text; whether this looks like no batch
        for number, text in self._lines():
            if not first_lines and text == "[":
                raise self._foreign()
            foreign = foreign or text.startswith("[{") or "\0" in text
            row = _parse(number, text) if len(text) <= self.longest else faulty_row(number, None, "", TOO_LONG)
            if row.custom_id is not None and (first := first_lines.setdefault(str(row.custom_id), number)) != number:
                # Without the id, so that a reader who looks results up by it finds the first row's.
                row = faulty_row(number, None, text, f"the custom_id {row.custom_id!r:.100} is on line {first} too")
            if row.fault:  # not by its line, which moves when the file is edited
                repeats[row.key] += 1
                row = row._replace(key=fingerprint([row.key, repeats[row.key]], 24))
            yield row
        if foreign and not first_lines:
            raise self._foreign()

    def key_of_file(self, name: str) -> None:
        """Its rows are lines, which stay when a file goes."""

    def _foreign(self) -> UserError:
        return UserError(
            f"{self.location} is a JSON array or not text; a batch has an object on each line, and media needs --prompt"
        )

    def _lines(self) -> Iterator[tuple[int, str]]:
        with naming("read", self.location), stream(self.location) as raw:
            try:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
                encoding = json.detect_encoding(data.peek(4)[:4])
                text = io.TextIOWrapper(data, encoding, MARK_FAULTS)
                for number, line in enumerate(iter(lambda: text.readline(self.longest + 2), ""), 1):
                    rest = line
                    while rest and not rest.endswith("\n"):  # skip what is past the limit
                        rest = text.readline(2**20)
                    if line := line.lstrip("\ufeff").strip():  # files that were joined have a mark each
                        yield number, line
            except zlib.error as error:
                raise OSError(0, "its gzip is damaged") from error


def _parse(number: int, text: str) -> Row:
    custom_id = None
    try:
        text.encode()
        fields = Fields(json.loads(text), what="a row")
        if type(given := fields.need("custom_id")) not in (str, int):
            raise fields.fault("custom_id", "must be a string or a whole number")
        custom_id = given
        body = fields.need("body", dict)
        url = fields.take("url", str, "/v1/completions" if "prompt" in body else "/v1/chat/completions")
        if (url := "/v1" + url.removeprefix("/v1")) not in ROUTES:  # Azure's files lack it
            raise fields.fault("url", f"must be {' or '.join(ROUTES)}")
        if fields.take("method", str, "POST").upper() != "POST":
            raise fields.fault("method", "must be POST")
        fields.finish()
        return request_row(number, custom_id, ROUTES[url], body, len(text))
    except UnicodeError:
        fault = "it is not UTF-8 or UTF-16; save the file as UTF-8"
    except json.JSONDecodeError as error:
        fault = f"it is not JSON: {error.msg}, at column {error.colno}"
    except (ValueError, RecursionError):
        fault = "it has too deep a nesting or too long a number"
    except ApiError as error:
        fault = str(error)
    return faulty_row(number, custom_id, text, fault)


ENDINGS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff wma",
}
MODALITY = {f".{ending}": modality for modality, endings in ENDINGS.items() for ending in endings.split()}
KEYED_MAX_TOKENS = 512  # what the keys in stored results hold where --max-tokens is not set


@dataclass
class MediaFiles:
    base: str
    pattern: Sequence[str]  # for each level below it
    prompt: str
    sampling: Mapping[str, Any]
    skipped: int = 0  # files whose names are not those of media, in the latest reading
    last_skipped: str = ""

    @classmethod
    def at(cls, location: str, prompt: str, sampling: Mapping[str, Any]) -> "MediaFiles":
        names = (location := absolute(location).rstrip("/")).split("/")
        wild = [n for n, name in enumerate(names) if re.search(r"[*?]|\[.+\]", name) and not _exists(names[: n + 1])]
        if wild:
            return cls("/".join(names[: wild[0]]) or "/", names[wild[0] :], prompt, sampling)
        if _modality(location) and not os.path.isdir(location):
            return cls(posixpath.dirname(location), [names[-1].replace("[", "[[]")], prompt, sampling)
        return cls(location, ["**"], prompt, sampling)

    @property
    def max_tokens(self) -> int | None:
        return self.sampling.get("max_tokens")

    def rows(self) -> Iterator[Row]:
        self.skipped = 0
        with naming("list", self.base):
            for name in self._names():
                if not self._takes(name):
                    continue
                if kind := _modality(name):
                    yield self._row(name, kind)
                else:
                    self.skipped, self.last_skipped = self.skipped + 1, name

    def key_of_file(self, name: str) -> str | None:
        kind = _modality(name)
        return self._row(name, kind).key if kind and self._takes(name) else None

    def _takes(self, name: str) -> bool:
        levels = name.split("/")
        return not any(level.startswith(".") for level in levels) and _matches(levels, self.pattern)

    def _row(self, name: str, kind: str) -> Row:
        media = {"type": f"{kind}_url", f"{kind}_url": {"url": f"./{name}"}}
        messages = [{"role": "user", "content": [media, {"type": "text", "text": self.prompt}]}]
        body = {"messages": messages, **self.sampling}
        return request_row(None, name, True, {"max_tokens": KEYED_MAX_TOKENS} | body, 0)._replace(body=body)

    def _names(self) -> Iterator[str]:
        if self.base.startswith(GCS):
            return open_folder(self.base).walk()  # type: ignore[attr-defined]
        return _walk(self.base, "", -1 if "**" in self.pattern else len(self.pattern) - 1)


def _exists(names: Sequence[str]) -> bool:
    if not (location := "/".join(names)).startswith(GCS):
        return os.path.exists(location)
    bucket: Any = open_folder("/".join(names[:-1]))
    inside: Any = open_folder(location)
    with naming("list", location):
        return len(names) > 3 and bool(bucket.generation(names[-1]) or next(inside.walk(), None))


def _modality(name: str) -> str | None:
    return MODALITY.get(posixpath.splitext(name)[1].lower())


def _walk(folder: str, prefix: str, depth: int, above: Sequence[str] = ()) -> Iterator[str]:
    """Unsorted, since a folder may hold millions. A link back to a folder above is not followed."""
    real = os.path.realpath(folder)
    if any(f"{each}/".startswith(f"{real}/") for each in above):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                yield prefix + entry.name
            elif depth and not entry.name.startswith("."):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", depth - 1, [*above, real])


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern:
        return not names
    if pattern[0] == "**":
        return any(_matches(names[skipped:], pattern[1:]) for skipped in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
