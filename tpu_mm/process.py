"""Process-wide settings: where log lines go, and the garbage collector."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LINE_FORMAT = "tpu-mm: %(levelname)s: %(message)s"
TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def logs_to_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def show_logs() -> None:
    """Send our log lines to standard error, unless the program has set up logging itself."""
    line_format = LINE_FORMAT if logs_to_terminal() else f"%(asctime)s.%(msecs)03d {LINE_FORMAT}"
    for name in ("tpu_mm", "precompile"):
        logger = logging.getLogger(name)
        if logger.hasHandlers():
            continue
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(line_format, TIME_FORMAT))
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
