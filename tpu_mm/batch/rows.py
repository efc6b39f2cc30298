"""One request of a job, and its result."""

import hashlib
import json
from typing import Any, NamedTuple

from tpu_mm.api.errors import ApiError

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


class Result(NamedTuple):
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


def failed(row: Row, error: ApiError) -> Result:
    details, where = error.body["error"], f"line {row.line}: " if row.line else ""
    described = {"code": details["code"] or details["type"], "message": where + details["message"], "line": row.line}
    return Result(row.key, row.custom_id, None, described)
