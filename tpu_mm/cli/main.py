"""The entry point. A fault of the caller's is one line on standard error."""

import importlib
import os
import signal
import sys
from typing import NoReturn

from precompile.errors import PrecompileError
from tpu_mm.cli.parser import engine_options, parse
from tpu_mm.collector import collector_paused
from tpu_mm.config.options import flag
from tpu_mm.config.sources import load_config
from tpu_mm.errors import HostError, UserError


def run(argv: list[str]) -> int:
    try:
        arguments = parse(argv)
        config = load_config(engine_options(arguments), flag)
        # Only now, since a command's imports take seconds.
        with collector_paused():
            command = importlib.import_module(f"tpu_mm.cli.{arguments.command}")
        return command.run(arguments, config)
    except (UserError, PrecompileError, HostError) as error:
        print(f"tpu-mm: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1


def main() -> NoReturn:
    # Python's own handler would wait for a compile in progress. Bundle writes are atomic, so dying at once is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(run(sys.argv[1:]))
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
