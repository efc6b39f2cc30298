"""Where a model's files are: a folder, the Hugging Face hub or Cloud Storage. Weights are fetched only on demand."""

import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars

from precompile.errors import first_line
from precompile.key import digest
from precompile.storage.folder import GCS, Listed
from precompile.storage.local import LocalFolder
from precompile.storage.locations import open_folder
from tpu_mm.config.options import cache_folder
from tpu_mm.errors import CheckpointError, OptionError
from tpu_mm.models.tensor_files import TensorFile

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
FETCH_BYTES = 2**27  # at a time


class Origin:
    """A folder on this machine."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder  # the folder has the small files, which transformers reads

    def beside(self, other: str) -> str:
        """A model that this one's config names. A path that starts with a dot starts at this one."""
        if not other.startswith("."):
            return other
        scheme = GCS if self.name.startswith(GCS) else ""
        return scheme + posixpath.normpath(posixpath.join(self.name.removeprefix(scheme), other))

    def weight_file(self, name: str) -> TensorFile | None:
        path = self.folder / name
        return (
            TensorFile(LocalFolder(str(self.folder)), name, Listed(path.stat().st_size, None))
            if path.is_file()
            else None
        )

    def fetch(self, file: TensorFile) -> None:
        """Put a weight file beside the small ones."""


class Hub(Origin):
    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name, self._download_dir = name, download_dir
        with self._downloading("the model"), disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, cache_dir=download_dir, allow_patterns=SMALL_FILES, ignore_patterns="*/*"
            )
        super().__init__(name, Path(folder))

    def weight_file(self, name: str) -> TensorFile | None:
        with self._downloading(f"{name} of"), suppress(hub_errors.RemoteEntryNotFoundError):
            commit = self.folder.name  # the weights must be this config's
            huggingface_hub.hf_hub_download(self.name, name, revision=commit, cache_dir=self._download_dir)
        return super().weight_file(name)

    @contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on Hugging Face, and set HF_TOKEN"
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"{what} {self.name} is not on this machine, and cannot be downloaded: {first_line(error)}"
            ) from error


class Bucket(Origin):
    """The small files are copied to the cache. The weights stay where they are, and a host reads its share."""

    def __init__(self, location: str, download_dir: str | None) -> None:
        self._remote = open_folder(location)
        try:
            self._listing = self._remote.list()
        except OSError as error:
            raise CheckpointError(f"cannot read the model {self._remote.location}: {error.strerror}") from error
        if "config.json" not in self._listing:
            raise CheckpointError(f"cannot read {self._remote.location}/config.json: no such object")
        version = digest(str((self._remote.location, sorted(self._listing.items()))))
        super().__init__(location, Path(download_dir or cache_folder() / "models", version))
        for name, listed in self._listing.items():
            if any(fnmatch(name, pattern) for pattern in SMALL_FILES):
                self.fetch(TensorFile(self._remote, name, listed))

    def weight_file(self, name: str) -> TensorFile | None:
        return TensorFile(self._remote, name, self._listing[name]) if name in self._listing else None

    def fetch(self, file: TensorFile) -> None:
        path, size = self.folder / file.name, file.listed.size
        if path.is_file() and path.stat().st_size == size:
            return
        draft = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as copy:
                for start in range(0, size, FETCH_BYTES):
                    copy.write(file.read(start, min(start + FETCH_BYTES, size)))
            draft.replace(path)
        except OSError as error:
            raise CheckpointError(
                f"cannot copy {file} to {self.folder}: {error.strerror}; set --download-dir"
            ) from error
        finally:
            with suppress(OSError):
                draft.unlink()


def origin_of(name: str, revision: str | None, download_dir: str | None) -> Origin:
    remote = name.startswith(GCS)
    if remote or Path(name).is_dir():
        if revision:
            raise OptionError(f"--revision is for a Hugging Face model, and {name} is a folder")
        return Bucket(name, download_dir) if remote else Origin(name, Path(name))
    if name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists():
        raise CheckpointError(f"the model {name} is not a folder")
    return Hub(name, revision, download_dir)
