"""What every kind of folder offers. Its faults are OSErrors, whose strerror is a short cause."""

from typing import NamedTuple, Protocol

GCS = "gs://"


class Listed(NamedTuple):
    size: int
    checksum: str | None  # where the store keeps one


class ServiceError(OSError):
    """A remote store refuses. Unlike one bad file, that will hold for the next too."""


class Denied(ServiceError):
    pass


class Folder(Protocol):
    location: str

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """A file, or as much of the range as it has."""

    def write(self, name: str, data: bytes) -> None:
        """A reader sees all of the file or none of it, whoever else is writing."""

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        """The files that lie directly in it. One that does not exist has none."""
