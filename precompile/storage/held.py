"""Files on this machine, as they were when they were opened."""

import errno
import os
import weakref
from pathlib import Path

from precompile.storage.local import LocalFolder


class HeldFolder(LocalFolder):
    """A held file can still be read once another has taken its name. One that is written over is an error."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._descriptors: dict[str, int] = {}
        self._statuses: dict[str, os.stat_result] = {}

    def hold(self, name: str) -> os.stat_result:
        """Returns the file's status when it was first held."""
        if name not in self._descriptors:
            descriptor = os.open(Path(self.location, name), os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._statuses[name] = os.fstat(descriptor)
            self._descriptors[name] = descriptor
        return self._statuses[name]

    def status(self, name: str) -> os.stat_result:
        """Of the held file, whatever has its name now."""
        self.hold(name)
        return os.fstat(self._descriptors[name])

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        held = self.hold(name)
        descriptor = self._descriptors[name]
        end = held.st_size if end is None else min(end, held.st_size)
        parts = []
        while start < end and (part := os.pread(descriptor, end - start, start)):  # one call gives at most 2 GiB
            parts.append(part)
            start += len(part)
        now = self.status(name)
        if (now.st_size, now.st_mtime_ns) != (held.st_size, held.st_mtime_ns):
            raise OSError(errno.ESTALE, "it has been written to since it was opened; try again")
        return b"".join(parts)
