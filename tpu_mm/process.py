"""Process-wide settings: where log lines go, and the garbage collector."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager


def show_logs() -> None:
    """On standard error, unless the program has set up logging itself."""
    for logger in map(logging.getLogger, ("tpu_mm", "precompile")):
        if not logger.hasHandlers():
            logger.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("tpu-mm: %(levelname)s: %(message)s"))
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
