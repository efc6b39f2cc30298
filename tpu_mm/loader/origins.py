"""Where a model's files are: a folder, the Hugging Face hub or Cloud Storage. Weights are fetched only on demand."""

import errno
import glob
import logging
import posixpath
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from precompile.errors import first_line
from precompile.graph import digest
from precompile.storage import GCS, HeldFolder, Listed, pin_folder
from tpu_mm.config.options import cache_folder
from tpu_mm.errors import CheckpointError, OptionError
from tpu_mm.loader.tensor_files import SAFETENSORS, TensorFile
from tpu_mm.models.registry import ADAPTER

log = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
# A model starts without these, with defaults in their place.
SETTINGS = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
# Those that a start reads. A folder may also hold a log that is still growing.
READ = ("*config.json", "*.index.json", "tokenizer.*", "*tokens*.json", "vocab.*", "merges.txt", "chat_template.*")
DOWNLOADS = 8  # files at a time
FETCH_BYTES = 2**26  # of a file in a bucket, at a time


class Origin:
    """A model whose small files are on this machine."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder  # the folder has the small files, which transformers reads
        self._held = HeldFolder(str(folder))

    def beside(self, other: str) -> str:
        """A model that this one's config names. A path that starts with a dot starts at this one."""
        if not other.startswith("."):
            return other
        scheme = GCS if self.name.startswith(GCS) else ""
        return scheme + posixpath.normpath(posixpath.join(self.name.removeprefix(scheme), other))

    def has(self, name: str) -> bool:
        """Whether the file is here, or can be fetched."""
        return (self.folder / name).is_file()

    def lacking(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has no {name}")

    def hold(self, names: Sequence[str]) -> None:
        """Keep these weight files as they are now, whatever is put in their place."""

    def check_unchanged(self) -> None:
        """That the small files are those that the start began with."""

    def weight_files(self, names: Sequence[str]) -> list[TensorFile]:
        """Each is one that the origin `has`."""
        try:
            return [TensorFile(self._held, name, Listed(self._held.hold(name).st_size, None)) for name in names]
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error

    def files_in_place(self, names: Sequence[str]) -> list[TensorFile]:
        """The same, with no download."""
        return self.weight_files(names)

    def fetch(self, files: Sequence[TensorFile]) -> None:
        """Put weight files beside the small ones."""


class Local(Origin):
    """A folder that its owner may write to at any time."""

    def __init__(self, name: str) -> None:
        super().__init__(name, Path(name))
        self._first_versions = self._versions()

    def hold(self, names: Sequence[str]) -> None:
        self.weight_files(names)

    def check_unchanged(self) -> None:
        if changed := {name for name, _ in self._first_versions.items() ^ self._versions().items()}:
            raise CheckpointError(f"{min(changed)} of {self.name} has changed since the start began; try again")

    def _versions(self) -> dict[str, tuple[int, int]]:
        versions = {}
        for path in [path for pattern in READ for path in self.folder.glob(pattern)]:
            with suppress(OSError):  # whoever needs the file reports it
                status = path.stat()
                versions[path.name] = status.st_size, status.st_mtime_ns
        return versions


class HubRanges:
    """One commit on the hub, as a folder that can only be read."""

    def __init__(self, model: str, commit: str) -> None:
        self.location, self._commit = model, commit

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        url = huggingface_hub.hf_hub_url(self.location, name, revision=self._commit)
        last = "" if end is None else end - 1
        headers = build_hf_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            session = huggingface_hub.get_session()
            with session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
                hf_raise_for_status(response)
                if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                    return response.read()
        except Exception as error:  # the client raises its own errors, and those of the library under it
            raise OSError(errno.EIO, first_line(error)) from error
        raise OSError(errno.EIO, "the hub serves only whole files")

    def write(self, name: str, data: bytes) -> None:
        raise OSError(errno.EROFS, "the hub is only read")

    def list(self, subfolder: str = "") -> dict[str, Listed]:
        raise OSError(errno.ENOTSUP, "the hub's files are listed with the model")


class Hub(Origin):
    """When the hub does not answer, the model is whatever the cache holds of it, as in transformers."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name = name
        self._download_dir = download_dir
        self._on_hub: dict[str, int] = {}  # each file's size
        self._outage: Exception | None = None
        try:
            folder = self._download_small_files(revision)
        except hub_errors.RevisionNotFoundError as error:
            raise self._cannot_download("the model", error) from error
        except Exception as error:  # the client raises its own errors, and those of the library under it
            self._outage = error
            folder = self._cached_folder(revision, error)
        super().__init__(name, folder)

    def has(self, name: str) -> bool:
        return name in self._on_hub or super().has(name)

    def lacking(self, name: str) -> CheckpointError:
        return self._cannot_download(f"{name} of", self._outage) if self._outage else super().lacking(name)

    def weight_files(self, names: Sequence[str]) -> list[TensorFile]:
        absent = [name for name in names if not (self.folder / name).is_file()]
        if absent:
            try:
                huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.folder.name,  # the commit, since the weights must be this config's
                    cache_dir=self._download_dir,
                    allow_patterns=[glob.escape(name) for name in absent],
                    max_workers=DOWNLOADS,
                )
            except Exception as error:
                failed = next((name for name in absent if not (self.folder / name).is_file()), absent[0])
                raise self._cannot_download(f"{failed} of", error) from error
        return super().weight_files(names)

    def files_in_place(self, names: Sequence[str]) -> list[TensorFile]:
        if all((self.folder / name).is_file() for name in names):
            return self.weight_files(names)
        if not all(name.endswith(SAFETENSORS) for name in names):  # it would take a request for each tensor
            raise CheckpointError(f"the weights of {self.name} cannot be read in place")
        remote = HubRanges(self.name, self.folder.name)
        return [TensorFile(remote, name, Listed(self._on_hub[name], None)) for name in names]

    def _download_small_files(self, revision: str | None) -> Path:
        # snapshot_download would wait for ever on a hub that is silent, and does not say when it uses the cache.
        listing = self._listing(revision)
        with disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=revision,
                cache_dir=self._download_dir,
                allow_patterns=SMALL_FILES,
                ignore_patterns="*/*",
            )
        commit = Path(folder).name
        if listing.sha != commit:  # a push came between the two requests
            listing = self._listing(commit)
        self._on_hub = {file.rfilename: file.size or 0 for file in listing.siblings or ()}
        return Path(folder)

    def _listing(self, revision: str | None) -> huggingface_hub.ModelInfo:
        timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        return huggingface_hub.HfApi().model_info(self.name, revision=revision, timeout=timeout, files_metadata=True)

    def _cached_folder(self, revision: str | None, outage: Exception) -> Path:
        config = None
        with suppress(hub_errors.HFValidationError):  # no hub could have this name, and `outage` says why
            config = huggingface_hub.try_to_load_from_cache(self.name, "config.json", self._download_dir, revision)
        if not isinstance(config, str):
            raise self._cannot_download("the model", outage) from outage
        folder = Path(config).parent
        if not isinstance(outage, hub_errors.OfflineModeIsEnabled):
            log.warning("%s cannot be downloaded, so its cached files are used: %s", self.name, first_line(outage))
        self._warn_of_uncached_settings(folder)
        return folder

    def _warn_of_uncached_settings(self, folder: Path) -> None:
        """`hf download` leaves the list of the model's files in the cache. transformers leaves none."""
        with suppress(hub_errors.CachedRepoTreeNotFoundError):
            listing = huggingface_hub.get_cached_repo_tree(
                self.name, revision=folder.name, cache_dir=self._download_dir
            )
            absent = [file.path for file in listing if file.path in SETTINGS and not (folder / file.path).exists()]
            if absent:
                log.warning("the cache lacks %s of %s, which can change its answers", ", ".join(absent), self.name)

    def _cannot_download(self, what: str, error: Exception) -> CheckpointError:
        if isinstance(error, hub_errors.GatedRepoError):
            return CheckpointError(f"{self.name} is gated: accept its terms on Hugging Face, and set HF_TOKEN")
        cause = "HF_HUB_OFFLINE is set" if isinstance(error, hub_errors.OfflineModeIsEnabled) else first_line(error)
        return CheckpointError(f"{what} {self.name} is not on this machine, and cannot be downloaded: {cause}")


class Bucket(Origin):
    """The small files are copied to the cache. The weights stay where they are, and a host reads its share."""

    def __init__(self, location: str, download_dir: str | None) -> None:
        try:
            self._remote = pin_folder(location)
        except OSError as error:
            raise CheckpointError(f"cannot read the model {location.rstrip('/')}: {error.strerror}") from error
        self._listing = self._remote.list()
        if "config.json" not in self._listing and ADAPTER not in self._listing:
            raise CheckpointError(f"cannot read {self._remote.location}/config.json: no such object")
        version = digest(str((self._remote.location, sorted(self._listing.items()))))
        super().__init__(location, Path(download_dir or cache_folder() / "models", version))
        small = [name for name in self._listing if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
        self.fetch(self.weight_files(small))

    def has(self, name: str) -> bool:
        return name in self._listing

    def weight_files(self, names: Sequence[str]) -> list[TensorFile]:
        return [TensorFile(self._remote, name, self._listing[name]) for name in names]

    def fetch(self, files: Sequence[TensorFile]) -> None:
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            list(threads.map(self._copy, files))

    def _copy(self, file: TensorFile) -> None:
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
        return Bucket(name, download_dir) if remote else Local(name)
    if name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists():
        raise CheckpointError(f"the model {name} is not a folder")
    return Hub(name, revision, download_dir)
