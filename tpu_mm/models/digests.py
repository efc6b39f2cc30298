"""Digests of whole weight files. Each is kept in the cache folder, so only a first start reads all of a file."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from precompile.storage.folder import GCS
from precompile.storage.local import LocalFolder
from tpu_mm.config.options import cache_folder
from tpu_mm.models.tensor_files import TensorFile

BLOCK_BYTES = 2**25
READERS = 8  # files at a time
# A file's times may be this coarse, so a second write within that long of the first could leave them as they are.
SETTLED_SECONDS = 2


class Version(NamedTuple):
    """What can be told about a file without reading it."""

    location: str
    stamp: str  # changes whenever the contents do


def checksums(files: Sequence[TensorFile]) -> dict[str, str] | None:
    """What the store itself has computed of each whole file, if it has that for all. No file is read."""
    if not all(file.listed.checksum for file in files):
        return None
    return {file.prefix + file.name: f"crc32c {file.listed.checksum} of {file.listed.size} bytes" for file in files}


def digests(files: Sequence[TensorFile]) -> dict[str, str]:
    """Each file's SHA-256."""
    versions = [_version(file) for file in files]  # all at once, before a name can come to mean another file
    with ThreadPoolExecutor(READERS) as threads:
        found = threads.map(_digest, files, versions)
        return {file.prefix + file.name: digest for file, digest in zip(files, found)}


def _version(file: TensorFile) -> Version | None:
    """None if a change could go unnoticed."""
    location = f"{file.folder.location}/{file.name}"
    if location.startswith(GCS):
        return Version(location, repr(file.listed)) if file.listed.checksum else None
    try:
        status = os.stat(location)
    except OSError:
        return None
    if abs(time.time() - status.st_ctime) < SETTLED_SECONDS or status.st_size != file.listed.size:
        return None
    # A copy can keep the size and the time of modification, but not the time of the change.
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return Version(os.path.realpath(location), repr(stamp))


def _digest(file: TensorFile, version: Version | None) -> str:
    if version is None:
        return _read_whole(file)
    kept = LocalFolder(str(cache_folder() / "digests"))
    entry = hashlib.sha256(os.fsencode(version.location)).hexdigest()
    with suppress(OSError, ValueError):
        digest, stamp = kept.read(entry).decode().splitlines()
        if stamp == version.stamp:
            return digest
    digest = _read_whole(file)
    with suppress(OSError):  # a cache that cannot be written costs only time
        kept.write(entry, f"{digest}\n{version.stamp}\n".encode())
    return digest


def _read_whole(file: TensorFile) -> str:
    digest = hashlib.sha256()
    for start in range(0, file.listed.size, BLOCK_BYTES):
        digest.update(file.read(start, min(start + BLOCK_BYTES, file.listed.size)))
    return digest.hexdigest()
