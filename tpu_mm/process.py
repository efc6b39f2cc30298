"""Process-wide settings: where log lines go, and the garbage collector."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager


def show_logs() -> None:
    """Send our log lines to standard error, unless the program has set up logging itself."""
    for name in ("tpu_mm", "precompile"):
        logger = logging.getLogger(name)
        if logger.hasHandlers():
            continue
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("tpu-mm: %(levelname)s: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off inside the block, for work such as imports that makes many lasting objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
