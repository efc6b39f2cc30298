"""From a path or a gs:// address to its folder."""

import errno

from precompile.extras import require_extra
from precompile.storage.folder import GCS, Folder
from precompile.storage.local import LocalFolder


def open_folder(location: str) -> Folder:
    if not location.startswith(GCS):
        return LocalFolder(location)
    require_extra("gcs", "a gs:// address")
    from precompile.storage.gcs import GcsFolder  # on demand: Google's client takes half a second to import

    return GcsFolder(location)


def pin_folder(location: str) -> Folder:
    """A gs:// folder whose objects are read as they are now, whatever is uploaded later."""
    require_extra("gcs", "a gs:// address")
    from precompile.storage.gcs import PinnedFolder

    return PinnedFolder(location)


def read_file(location: str) -> bytes:
    if not location.startswith(GCS):
        return LocalFolder("").read(location)
    bucket, _, name = location.removeprefix(GCS).partition("/")
    if not name or name.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "it names a folder, not an object")
    return open_folder(GCS + bucket).read(name)
