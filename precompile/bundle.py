"""Executables on disk. An entry is one file: a checksum line, a JSON header line, then the payload."""

import hashlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precompile.key import Key, differences, digest


class DamagedEntry(Exception):
    pass


@dataclass(frozen=True)
class Entry:
    facts: dict[str, Any]  # what the compile measured
    payload: bytes


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, graph: str, key: Key) -> Entry | None:
        path = self._path(graph, key)
        try:
            checksum, _, body = path.read_bytes().partition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise DamagedEntry(f"{path} cannot be read: {error.strerror}") from error
        if checksum != _checksum(body):
            raise DamagedEntry(f"{path} is damaged: its checksum does not match")
        line, _, payload = body.partition(b"\n")
        header = json.loads(line)
        if header["key"] != key:
            raise DamagedEntry(f"{path} is damaged: it holds another graph")
        return Entry(header["facts"], payload)

    def write(self, graph: str, key: Key, entry: Entry) -> None:
        """A reader sees all of the entry or none of it, whoever else is writing."""
        path = self._path(graph, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        body = json.dumps({"key": key, "facts": entry.facts}).encode() + b"\n" + entry.payload
        draft = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            draft.write_bytes(_checksum(body) + b"\n" + body)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def explain_miss(self, graph: str, key: Key) -> str:
        """How the nearest stored entry of this graph differs."""
        stored = filter(None, map(_stored_key, (self.folder / graph).glob("*.graph")))
        nearest = min((differences(other, key) for other in stored), key=len, default=None)
        if not nearest:
            return f"{self.folder} has no build of it"
        return "; ".join(nearest[:3]) + (f"; and {len(nearest) - 3} more fields differ" if len(nearest) > 3 else "")

    def _path(self, graph: str, key: Key) -> Path:
        return self.folder / graph / f"{digest(json.dumps(key, sort_keys=True))}.graph"


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _stored_key(path: Path) -> Key | None:
    try:
        with path.open("rb") as file:
            file.readline()
            return dict(json.loads(file.readline())["key"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
