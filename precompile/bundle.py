"""A bundle is a folder of stored executables, with a subfolder for each graph and a file for each key.

A file holds a line with the checksum of the rest, a line with a JSON header, and then the payload.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from precompile.errors import PrecompileError
from precompile.graph import Key, differences, digest
from precompile.storage import Denied, ServiceError, open_folder

MAX_HEADER_BYTES = 2**16  # far more than a key takes
MAX_DIFFERENCES_SHOWN = 3
SUFFIX = ".graph"


class DamagedEntry(Exception):
    """A file of the bundle is unusable, and its graph must be compiled again."""


@dataclass(frozen=True)
class Entry:
    facts: dict[str, Any]  # what the compile measured
    payload: bytes  # the serialised executable


class Bundle:
    def __init__(self, location: str) -> None:
        self._folder = open_folder(location)
        self.location = self._folder.location

    def read(self, graph: str, key: Key) -> Entry | None:
        name = _file_name(graph, key)
        path = f"{self.location}/{name}"
        try:
            data = self._folder.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ServiceError as error:
            raise self._storage_error("read", error) from error
        except OSError as error:
            raise DamagedEntry(f"{path} cannot be read: {error.strerror}") from error
        checksum, _, body = data.partition(b"\n")
        del data  # an executable can be large
        if checksum != _checksum(body):
            raise DamagedEntry(f"{path} is damaged: its checksum does not match")
        header_line, _, payload = body.partition(b"\n")
        header = json.loads(header_line)
        if header["key"] != key:
            raise DamagedEntry(f"{path} is damaged: it holds another graph")
        return Entry(header["facts"], payload)

    def write(self, graph: str, key: Key, entry: Entry) -> None:
        header_line = json.dumps({"key": key, "facts": entry.facts}).encode()
        body = header_line + b"\n" + entry.payload
        try:
            self._folder.write(_file_name(graph, key), _checksum(body) + b"\n" + body)
        except OSError as error:
            raise self._storage_error("write", error) from error

    def explain_miss(self, graph: str, key: Key) -> str:
        """Say how the nearest stored entry of this graph differs from the key."""
        try:
            names = [name for name in self._folder.list(graph) if name.endswith(SUFFIX)]
        except (Denied, PermissionError):
            return f"{self.location} has no build of it that fits, and may not be listed"
        except OSError as error:
            raise self._storage_error("read", error) from error
        stored_keys = [self._stored_key(f"{graph}/{name}") for name in names]
        candidates = [differences(stored, key) for stored in stored_keys if stored]
        nearest = min(candidates, key=len, default=None)
        if not nearest:
            return f"{self.location} has no build of it"
        explanation = "; ".join(nearest[:MAX_DIFFERENCES_SHOWN])
        if len(nearest) > MAX_DIFFERENCES_SHOWN:
            explanation += f"; and {len(nearest) - MAX_DIFFERENCES_SHOWN} more fields differ"
        return explanation

    def _stored_key(self, name: str) -> Key | None:
        """The key in a file's header, or None if the file is damaged."""
        try:
            lines = self._folder.read(name, 0, MAX_HEADER_BYTES).split(b"\n", 2)
            header = json.loads(lines[1])
            return dict(header["key"])
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _storage_error(self, verb: str, error: OSError) -> PrecompileError:
        return PrecompileError(f"cannot {verb} the bundle in {self.location}: {error.strerror}")


def _file_name(graph: str, key: Key) -> str:
    return f"{graph}/{digest(json.dumps(key, sort_keys=True))}{SUFFIX}"


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
