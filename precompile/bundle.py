"""Stored executables. An entry is one file: a checksum line, a JSON header line, then the payload."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from precompile.errors import PrecompileError
from precompile.graph import Key, differences, digest
from precompile.storage import Denied, ServiceError, open_folder

HEADER_BYTES = 2**16  # far more than a key takes


class DamagedEntry(Exception):
    pass


@dataclass(frozen=True)
class Entry:
    facts: dict[str, Any]  # what the compile measured
    payload: bytes


class Bundle:
    def __init__(self, location: str) -> None:
        self._folder = open_folder(location)
        self.location = self._folder.location

    def read(self, graph: str, key: Key) -> Entry | None:
        name = _name(graph, key)
        path = f"{self.location}/{name}"
        try:
            checksum, _, body = self._folder.read(name).partition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ServiceError as error:
            raise self._fault("read", error) from error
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
        body = json.dumps({"key": key, "facts": entry.facts}).encode() + b"\n" + entry.payload
        try:
            self._folder.write(_name(graph, key), _checksum(body) + b"\n" + body)
        except OSError as error:
            raise self._fault("write", error) from error

    def explain_miss(self, graph: str, key: Key) -> str:
        """How the nearest stored entry of this graph differs."""
        try:
            names = [f"{graph}/{name}" for name in self._folder.list(graph) if name.endswith(".graph")]
        except (Denied, PermissionError):
            return f"{self.location} has no build of it that fits, and may not be listed"
        except OSError as error:
            raise self._fault("read", error) from error
        stored = filter(None, map(self._stored_key, names))
        nearest = min((differences(other, key) for other in stored), key=len, default=None)
        if not nearest:
            return f"{self.location} has no build of it"
        return "; ".join(nearest[:3]) + (f"; and {len(nearest) - 3} more fields differ" if len(nearest) > 3 else "")

    def _stored_key(self, name: str) -> Key | None:
        try:
            return dict(json.loads(self._folder.read(name, 0, HEADER_BYTES).split(b"\n", 2)[1])["key"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _fault(self, verb: str, error: OSError) -> PrecompileError:
        return PrecompileError(f"cannot {verb} the bundle in {self.location}: {error.strerror}")


def _name(graph: str, key: Key) -> str:
    return f"{graph}/{digest(json.dumps(key, sort_keys=True))}.graph"


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
