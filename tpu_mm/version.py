"""The installed release."""

from importlib import metadata

__version__ = metadata.version("tpu-mm")
