"""tpu-mm batch"""

import logging
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from precompile.extras import require_extra
from tpu_mm.batch.requests import MediaFiles, RequestFile, RowResult, absolute
from tpu_mm.batch.results import Ledger, RowSource
from tpu_mm.cli.main import SAMPLING
from tpu_mm.config.options import Config, flag
from tpu_mm.engine.bootstrap import on_every_host
from tpu_mm.errors import OptionError, UserError
from tpu_mm.process import show_logs
from tpu_mm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tpu_mm.batch.replicas import Replicas
    from tpu_mm.batch.worker import LocalEngine

log = logging.getLogger(__name__)


def run(arguments: Namespace, config: Config) -> int:
    show_logs()
    source, on_ray = _source(arguments, config), _wants_ray(arguments, config)
    with nullcontext() if on_ray else on_every_host(config), ExitStack() as cleanup:
        ledger = Ledger(arguments.output, source, config, arguments.retry_errors)
        if isinstance(source, MediaFiles) and source.skipped:
            log.warning(
                "%d file(s) are not named as media, and are left out: %s is one", source.skipped, source.last_skipped
            )
        engines = cleanup.enter_context(closing(_engines(arguments, config, on_ray))) if ledger.needs_model else None
        ledger.resume(engines.contents if engines else None)
        before, tokens, seconds = len(ledger.finished), 0, 0.0
        if engines and before < ledger.total:
            tokens, seconds = _record(engines.answer(source, ledger.finished, ledger.total - before), ledger)
        ledger.finish()
    done, errors = len(ledger.finished), ledger.errors
    print(f"{arguments.output} has {done} results: {done - errors} answered, {errors} failed")
    print(f"this run added {done - before}, with {tokens} tokens in {seconds:.1f} s")
    if ledger.first_error:
        print(f"its first error: {ledger.first_error}")
    if errors:
        print("--retry-errors runs the failed rows again")
    if done < ledger.total:
        raise UserError(f"the input had {ledger.total} rows, and has changed; run the command again")
    return 0


def _engines(arguments: Namespace, config: Config, on_ray: bool) -> "LocalEngine | Replicas":
    """Imported on demand: Ray is an extra, and an engine's imports take seconds."""
    if on_ray:
        from tpu_mm.batch.replicas import Replicas

        return Replicas(arguments.ray_address or "local", arguments.replicas or 1, replace(config, num_hosts=1))
    from tpu_mm.batch.worker import LocalEngine

    return LocalEngine(config)


def _source(arguments: Namespace, config: Config) -> RowSource:
    given = {name: value for name in SAMPLING if (value := getattr(arguments, name)) is not None}
    if arguments.prompt is None:
        if os.path.isdir(arguments.input) or arguments.input.endswith("/") or "*" in arguments.input:
            raise OptionError("a folder or a pattern of media needs --prompt")
        for name in given:
            raise OptionError(f"{flag(name)} goes with --prompt; a row of a file has its own sampling options")
        return RequestFile(absolute(arguments.input), config.max_body_bytes)
    if arguments.input.endswith((".jsonl", ".ndjson", ".json", ".gz")):
        raise OptionError(f"--prompt is for files of media, and {arguments.input} has its own requests")
    sampling = {name: each["default"] for name, each in SAMPLING.items() if "default" in each} | given
    unlimited: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**unlimited | sampling)  # or every row would fail
    return MediaFiles.at(arguments.input, arguments.prompt, sampling)


def _wants_ray(arguments: Namespace, config: Config) -> bool:
    if arguments.ray_address is None and arguments.replicas is None:
        return False
    if arguments.replicas is not None and arguments.replicas < 1:
        raise OptionError("--replicas must be at least 1")
    if (config.num_hosts or 1) > 1:
        raise OptionError("--num-hosts cannot be set with Ray, where each replica is on one host")
    require_extra("ray", "a job with --ray-address or --replicas")
    return True


def _record(batches: Iterator[list[RowResult]], ledger: Ledger) -> tuple[int, float]:
    """Returns the tokens generated, and the seconds."""
    tokens, start, every = 0, time.monotonic(), 0.2 if sys.stderr.isatty() else 10  # a log needs fewer lines
    with tqdm(
        None, "Rows", ledger.total, unit="row", initial=len(ledger.finished), mininterval=every, miniters=0
    ) as bar:
        try:
            for results in batches:
                ledger.record(results)
                tokens += sum(result.tokens for result in results)
                rate = tokens / (time.monotonic() - start)
                bar.set_postfix_str(f"{rate:.0f} tokens/s, {ledger.errors} errors", refresh=False)
                bar.update(len(results))
        finally:
            ledger.save()
    return tokens, time.monotonic() - start
