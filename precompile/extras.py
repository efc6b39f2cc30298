"""The packages that only some jobs need, and how a user gets them."""

from importlib import metadata

from precompile.errors import PrecompileError

# For each of tpu-mm's extras, the package that shows whether it is installed.
PACKAGES = {"tpu": "libtpu", "gcs": "google-cloud-storage", "ray": "ray", "bench": "matplotlib"}


def require_extra(extra: str, job: str) -> None:
    """Raise unless the extra is installed. This imports nothing, so it can run before any slow work."""
    try:
        metadata.version(PACKAGES[extra])
    except metadata.PackageNotFoundError:
        raise PrecompileError(
            f"{job} needs {PACKAGES[extra]}: run pip install 'tpu-mm[{extra}]', or scripts/setup {extra} in a checkout"
        ) from None
