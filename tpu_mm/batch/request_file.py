"""The rows of a file in OpenAI's batch format."""

import codecs
import gzip
import io
import json
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import Fields
from tpu_mm.batch.places import absolute, naming, stream
from tpu_mm.batch.rows import ROUTES, Row, faulty_row, fingerprint, request_row
from tpu_mm.errors import UserError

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
