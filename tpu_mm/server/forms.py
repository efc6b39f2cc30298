"""Reads a multipart form as it arrives. Its file goes to disk, so an upload's size costs no memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import MAX_NAME_CHARS, field_error

FILE_FIELD = "file"
MAX_TEXT_BYTES = 2**16  # of all the parts' headers, and of the other fields' values


class Form:
    """Call `feed` with each piece of the body, then `finish`, and in any case `close`."""

    def __init__(self, content_type: str) -> None:
        media_type, options = parse_options_header(content_type)
        if media_type != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(415, "the body must be multipart/form-data, with the recording in the field file")
        self._num_text_bytes = 0
        self._header_name = b""
        self._header_value = b""
        self._headers: dict[bytes, bytes] = {}  # of the part that is being read
        self._texts: list[tuple[str, bytearray]] = []
        self._text: bytearray | None = None  # of the part that is being read, unless that is the file
        self._file: IO[bytes] | None = None
        self._is_whole = False
        with _reporting():
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._start_part,
                    "on_part_data": self._on_content,
                    "on_end": self._on_end,
                },
            )

    def feed(self, data: bytes) -> None:
        with _reporting():
            self._parser.write(data)

    def finish(self) -> tuple[dict[str, Any], Path]:
        """Returns the other fields, and a path by which this user's processes can read the file until `close`."""
        if not self._is_whole:
            raise ApiError(400, "the form is cut short, or its boundary is not the one in its Content-Type")
        if self._file is None:
            raise field_error(FILE_FIELD, "is missing")
        return self._fields(), Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += self._counted(data[start:end])

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += self._counted(data[start:end])

    def _on_header_end(self) -> None:
        self._headers[self._header_name.lower()] = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _start_part(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        name = options.get(b"name", b"").decode(errors="replace")
        self._headers = {}
        self._text = None
        if not name:
            raise ApiError(400, "a part of the form has no name")
        is_upload = b"filename" in options
        if name == FILE_FIELD and not is_upload:
            raise field_error(FILE_FIELD, "is text, and must be an upload, as curl sends with -F file=@talk.wav")
        if name != FILE_FIELD and is_upload:
            raise _bad_field(name, f"is an upload; a recording goes in the field {FILE_FIELD}")
        if name != FILE_FIELD:
            self._text = bytearray()
            self._texts.append((name, self._text))
        elif self._file:
            raise field_error(FILE_FIELD, "is given twice; send a request for each recording")
        else:
            self._write_file(b"")

    def _on_content(self, data: bytes, start: int, end: int) -> None:
        if self._text is None:
            self._write_file(data[start:end])
        else:
            self._text += self._counted(data[start:end])

    def _on_end(self) -> None:
        self._is_whole = True

    def _write_file(self, content: bytes) -> None:
        """The file has no name, so it is gone however the server ends."""
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise ApiError(507, f"the server cannot store the upload: {error.strerror}") from error

    def _counted(self, text: bytes) -> bytes:
        self._num_text_bytes += len(text)
        if self._num_text_bytes > MAX_TEXT_BYTES:
            raise ApiError(400, f"the form has over {MAX_TEXT_BYTES >> 10} KiB outside its field {FILE_FIELD}")
        return text

    def _fields(self) -> dict[str, Any]:
        """A name that ends in [] makes a list. An empty value is the same as none."""
        fields: dict[str, Any] = {}
        lists: dict[str, list[str]] = {}
        for name, data in self._texts:
            try:
                value = data.decode()
            except UnicodeError:
                raise _bad_field(name, f"is not UTF-8; a recording goes in the field {FILE_FIELD}") from None
            if name.endswith("[]") or name == "timestamp_granularities":
                lists.setdefault(name.removesuffix("[]"), []).append(value)
            elif name in fields:
                raise _bad_field(name, "is given twice")
            else:
                fields[name] = value or None
        return fields | lists


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise ApiError(400, f"the form is malformed: {error}") from None


def _bad_field(name: str, problem: str) -> ApiError:
    """The name is the client's own text, which the log must not get."""
    name = name[:MAX_NAME_CHARS]
    return ApiError(400, f"the field {name} {problem}", param=name, summary="a field of the form cannot be read")
