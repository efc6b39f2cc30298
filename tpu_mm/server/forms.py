"""Reads a multipart form as it arrives. Its file goes to disk, so an upload's size costs no memory."""

import os
import tempfile
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from enum import Enum, auto
from pathlib import Path
from typing import IO, Any

from tpu_mm.api.errors import ApiError
from tpu_mm.api.fields import MAX_NAME_CHARS, field_error

FILE_FIELD = "file"
MAX_TEXT_BYTES = 2**16  # of all the parts' headers, and of the other fields' values
MAX_BOUNDARY_CHARS = 200
BLANK_LINE = b"\r\n\r\n"


class Place(Enum):
    PREAMBLE = auto()
    HEADERS = auto()
    CONTENT = auto()
    EPILOGUE = auto()


class Form:
    """Call `feed` with each piece of the body, then `finish`, and in any case `close`."""

    def __init__(self, content_type: str) -> None:
        headers = Message()
        headers["Content-Type"] = content_type
        boundary = headers.get_boundary("")
        if headers.get_content_type() != "multipart/form-data" or not 0 < len(boundary) <= MAX_BOUNDARY_CHARS:
            raise ApiError(415, "the body must be multipart/form-data, with the recording in the field file")
        self._delimiter = b"\r\n--" + boundary.encode("latin-1", errors="replace")
        self._unread = b"\r\n"  # so that the first delimiter looks like the others
        self._place = Place.PREAMBLE
        self._num_text_bytes = 0
        self._texts: list[tuple[str, bytearray]] = []
        self._text: bytearray | None = None  # of the part that is being read, unless that is the file
        self._file: IO[bytes] | None = None

    def feed(self, data: bytes) -> None:
        self._unread += data
        while self._read_headers() if self._place is Place.HEADERS else self._read_content():
            pass

    def finish(self) -> tuple[dict[str, Any], Path]:
        """Returns the other fields, and a path by which this user's processes can read the file until `close`."""
        if self._place is not Place.EPILOGUE:
            raise ApiError(400, "the form is cut short, or its boundary is not the one in its Content-Type")
        if self._file is None:
            raise field_error(FILE_FIELD, "is missing")
        return self._fields(), Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _read_headers(self) -> bool:
        """Returns whether there may be more to read, as `_read_content` does."""
        if self._unread.startswith(b"--"):
            self._place = Place.EPILOGUE
            return True
        head, blank_line, rest = self._unread.partition(BLANK_LINE)
        self._check_text(len(head))
        if not blank_line:
            return False
        self._num_text_bytes += len(head)
        self._unread = rest
        self._place = Place.CONTENT
        name = BytesHeaderParser().parsebytes(head.lstrip()).get_param("name", header="content-disposition")
        if not name:
            raise ApiError(400, "a part of the form has no name")
        self._start_part(collapse_rfc2231_value(name))
        return True

    def _start_part(self, name: str) -> None:
        self._text = None
        if name != FILE_FIELD:
            self._text = bytearray()
            self._texts.append((name, self._text))
        elif self._file:
            raise field_error(FILE_FIELD, "is given twice; send a request for each recording")
        else:
            self._write_file(b"")

    def _read_content(self) -> bool:
        if self._place is Place.EPILOGUE:
            self._unread = b""
            return False
        content, delimiter, rest = self._unread.partition(self._delimiter)
        if not delimiter:  # one may have begun in the last bytes
            content = self._unread[: -len(self._delimiter)]
            rest = self._unread[len(content) :]
        self._unread = rest
        if self._text is not None:
            self._check_text(len(content))
            self._num_text_bytes += len(content)
            self._text += content
        elif self._place is Place.CONTENT:
            self._write_file(content)
        if delimiter:
            self._place = Place.HEADERS
        return bool(delimiter)

    def _write_file(self, content: bytes) -> None:
        """The file has no name, so it is gone however the server ends."""
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise ApiError(507, f"the server cannot store the upload: {error.strerror}") from error

    def _check_text(self, num_more_bytes: int) -> None:
        if self._num_text_bytes + num_more_bytes > MAX_TEXT_BYTES:
            raise ApiError(400, f"the form has over {MAX_TEXT_BYTES >> 10} KiB outside its field {FILE_FIELD}")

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


def _bad_field(name: str, problem: str) -> ApiError:
    """The name is the client's own text, which the log must not get."""
    name = name[:MAX_NAME_CHARS]
    return ApiError(400, f"the field {name} {problem}", param=name, summary="a field of the form cannot be read")
