"""Where our log lines go."""

import logging


def show_logs() -> None:
    """On standard error, unless the program has set up logging itself."""
    for logger in map(logging.getLogger, ("tpu_mm", "precompile")):
        if not logger.hasHandlers():
            logger.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("tpu-mm: %(levelname)s: %(message)s"))
            logger.setLevel(logger.level or logging.INFO)
            logger.propagate = False
