"""The packages that only some jobs need, and how a user gets them."""

from importlib import metadata

from precompile.errors import PrecompileError

PACKAGES = {"tpu": "libtpu", "gcs": "google-cloud-storage", "ray": "ray", "bench": "matplotlib"}  # of each extra


def require_extra(extra: str, job: str) -> None:
    """Imports nothing, so it can come before any slow work."""
    try:
        metadata.version(PACKAGES[extra])
    except metadata.PackageNotFoundError:
        raise PrecompileError(
            f"{job} needs {PACKAGES[extra]}: run pip install 'tpu-mm[{extra}]', or scripts/setup {extra} in a checkout"
        ) from None
