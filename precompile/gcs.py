"""A folder on Google Cloud Storage, through Google's client and its usual credentials."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

from google.api_core import exceptions
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from google.cloud.storage.retry import DEFAULT_RETRY

from precompile.errors import PrecompileError, first_line
from precompile.storage import GCS, Denied, Listed, ServiceError

RETRY_SECONDS = 15  # no new try starts after this
TIMEOUT = (10, 20)  # seconds to connect, and of silence


class GcsFolder:
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")
        self._bucket, _, path = self.location.removeprefix(GCS).partition("/")
        self._prefix = path and path + "/"
        self._generations: dict[str, int] = {}  # of the files that were read whole

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        whole = start == 0 and end is None
        span = {} if whole else {"start": start, "end": None if end is None else end - 1, "checksum": None}
        with self._asking(name), suppress(exceptions.RequestRangeNotSatisfiable):
            blob = self._blob(name)
            data = blob.download_as_bytes(**span, **_patience())
            if whole:
                self._generations[name] = blob.generation
            return data
        return b""

    def write(self, name: str, data: bytes) -> None:
        """Only the version that was read here is replaced. If another writer came first, that one's file stands."""
        generation = self._generations.get(name, 0)
        with self._asking(name), suppress(exceptions.PreconditionFailed):
            self._blob(name).upload_from_file(
                io.BytesIO(data), size=len(data), if_generation_match=generation, **_patience()
            )

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        return {name: Listed(blob.size, blob.crc32c) for name, blob in self._blobs_in(subfolder).items()}

    def walk(self) -> Iterator[str]:
        """Every file below it, a page at a time."""
        with self._asking("", of_bucket=True):
            for blob in _client().list_blobs(self._bucket, prefix=self._prefix, **_patience()):
                if not blob.name.endswith("/"):
                    yield blob.name.removeprefix(self._prefix)

    def generation(self, name: str) -> int:
        """Of the file's present version, or 0 if there is none."""
        with self._asking(name):
            blob = _client().bucket(self._bucket).get_blob(self._prefix + name, **_patience())
        return blob.generation if blob else 0

    def replace(self, name: str, file: IO[bytes], generation: int) -> int:
        """Uploads up to the file's position over that version. Returns the new one, or 0 if another writer's stands."""
        blob, size = self._blob(name), file.tell()
        with self._asking(name), suppress(exceptions.PreconditionFailed):
            blob.upload_from_file(file, rewind=True, size=size, if_generation_match=generation, **_patience())
            return blob.generation
        return 0

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._asking(name):
            self._blob(name).delete(**_patience())

    def _blobs_in(self, subfolder: str) -> dict[str, Any]:
        prefix = self._prefix + (subfolder and subfolder + "/")
        with self._asking(subfolder, of_bucket=True):
            blobs = _client().list_blobs(self._bucket, prefix=prefix, delimiter="/", **_patience())
            found = {blob.name.removeprefix(prefix): blob for blob in blobs}
        return {name: blob for name, blob in found.items() if name and "/" not in name}

    def _blob(self, name: str) -> Any:
        return _client().bucket(self._bucket).blob(self._prefix + name)

    @contextmanager
    def _asking(self, name: str, of_bucket: bool = False) -> Iterator[None]:
        """An outage is no OSError, so that no caller takes it for a fault of the user's."""
        try:
            yield
        except exceptions.NotFound as error:
            if of_bucket:
                raise ServiceError(errno.ENOENT, f"there is no bucket {self._bucket}") from error
            raise FileNotFoundError(errno.ENOENT, "no such object") from error
        except (exceptions.Forbidden, exceptions.Unauthorized) as error:
            anonymous = isinstance(_client()._credentials, AnonymousCredentials)
            remedy = (
                "no Google credentials were found" if anonymous else "check the account's roles and the VM's scopes"
            )
            raise Denied(errno.EACCES, f"access is denied; {remedy}") from error
        except exceptions.RetryError as error:
            status = getattr(getattr(error.cause, "response", None), "status_code", None)
            cause = f"HTTP {status}" if status else type(error.cause).__name__
            raise PrecompileError(
                f"Cloud Storage is unreachable ({cause}): tried {self.location}/{name} for {RETRY_SECONDS} s"
            ) from error
        except (auth_exceptions.RefreshError, auth_exceptions.DefaultCredentialsError) as error:
            raise Denied(errno.EACCES, f"the Google credentials are unusable: {first_line(error)[:200]}") from error
        except Exception as error:  # the client raises its own errors, and those of three libraries under it
            raise ServiceError(errno.EIO, f"the request to Cloud Storage failed: {first_line(error)[:200]}") from error


class PinnedFolder(GcsFolder):
    """The objects that lie directly in a folder, each at the generation that it had when this was made."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._pinned = super()._blobs_in("")

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if name not in self._pinned:
            raise FileNotFoundError(errno.ENOENT, "no such object")
        try:
            return super().read(name, start, end)
        except FileNotFoundError as error:  # only a bucket with versioning keeps old generations
            raise OSError(errno.ESTALE, "it has been replaced or deleted since it was listed; try again") from error

    def _blobs_in(self, subfolder: str) -> dict[str, Any]:
        return {} if subfolder else self._pinned

    def _blob(self, name: str) -> Any:
        return _client().bucket(self._bucket).blob(self._prefix + name, generation=self._pinned[name].generation)


def _patience() -> dict[str, Any]:
    return {"timeout": TIMEOUT, "retry": DEFAULT_RETRY.with_delay(0.5, 4).with_timeout(RETRY_SECONDS)}


def _client() -> storage.Client:
    return _client_for(os.environ.get("STORAGE_EMULATOR_HOST"))


@cache
def _client_for(emulator: str | None) -> storage.Client:
    try:
        return storage.Client.create_anonymous_client() if emulator else storage.Client(project=None)
    except auth_exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            raise
        return storage.Client.create_anonymous_client()  # a public bucket needs none
