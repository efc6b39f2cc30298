"""tpu-mm batch: answers a file of requests or a folder of media, or transcribes a folder of recordings."""

import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from precompile.extras import require_extra
from tpu_mm.batch.folders import NEEDS_PROMPT, FileRows, MediaFiles, Recordings, names_media
from tpu_mm.batch.requests import RequestFile, RowResult, absolute
from tpu_mm.batch.results import Ledger, RowSource
from tpu_mm.cli.main import DEFAULT_TEMPERATURE, TRANSCRIPTION_FLAGS, sampling_options, transcription_options
from tpu_mm.config.options import DEFAULT_MODEL, Config, flag
from tpu_mm.engine.core_client import CoreClient, open_core
from tpu_mm.errors import OptionError, UserError
from tpu_mm.process import logs_to_terminal, show_logs
from tpu_mm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tpu_mm.batch.replicas import Replicas
    from tpu_mm.batch.worker import LocalEngine

log = logging.getLogger(__name__)

PROGRESS_LINE_SECONDS = 10


class RunTotals(NamedTuple):
    """What this run added to the output."""

    num_rows: int = 0
    num_output_tokens: int = 0
    seconds: float = 0.0


def run(arguments: Namespace, config: Config) -> int:
    show_logs()
    if config.data_parallel_size > 1:
        raise OptionError(f"a batch job takes no --data-parallel-size; use --replicas {config.data_parallel_size}")
    source = _open_source(arguments, config)
    on_ray = _wants_ray(arguments, config)
    with ExitStack() as cleanup:
        core = None if on_ray else cleanup.enter_context(open_core(config))
        # A forgotten --prompt or a bad schema must leave no empty output behind.
        if core and (isinstance(source, Recordings) or arguments.json_schema is not None):
            _check_source(source, core)
        ledger = Ledger(arguments.output, source, config, retry_errors=arguments.retry_errors)
        _warn_of_skipped_files(source)
        engines = None
        if ledger.needs_model:
            engines = _open_engines(arguments, config, source, core, cleanup)
        ledger.resume(engines.contents if engines else None)

        totals = RunTotals()
        num_left = ledger.num_rows - len(ledger.finished)
        if engines and num_left > 0:
            totals = _record_results(engines.answer(source, ledger.finished, num_left), ledger)
        ledger.finish()

    _print_summary(arguments.output, source, ledger, totals)
    if len(ledger.finished) < ledger.num_rows:
        raise UserError(f"the input had {ledger.num_rows} rows, and has changed; run the command again")
    return 0


def _open_source(arguments: Namespace, config: Config) -> RowSource:
    sampling = sampling_options(arguments)
    for name in ("system", "json_schema"):
        if arguments.prompt is None and getattr(arguments, name) is not None:
            raise OptionError(f"{flag(name)} goes with --prompt, for a folder, a file or a pattern of media")
    if arguments.prompt is None and names_media(arguments.input):
        return _open_recordings(arguments, config)
    for name in (*TRANSCRIPTION_FLAGS.values(), "translate"):
        if getattr(arguments, name):
            raise OptionError(f"{flag(name)} is for transcribing a folder, a file or a pattern, with no --prompt")
    if arguments.prompt is None:
        if sampling:
            first_flag = flag(next(iter(sampling)))
            raise OptionError(f"{first_flag} goes with --prompt; a row of a file has its own sampling options")
        return RequestFile(absolute(arguments.input), config.max_body_bytes)

    if arguments.input.endswith((".jsonl", ".ndjson", ".json", ".gz")):
        raise OptionError(f"--prompt is for files of media, and {arguments.input} has its own requests")
    sampling.setdefault("temperature", DEFAULT_TEMPERATURE)
    defaults: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**defaults | sampling)  # checks the flags now, or every row would fail
    return MediaFiles(
        arguments.input, arguments.prompt, sampling, config, system=arguments.system, json_schema=arguments.json_schema
    )


def _open_recordings(arguments: Namespace, config: Config) -> Recordings:
    if config.model == DEFAULT_MODEL:
        raise OptionError(NEEDS_PROMPT)
    for name in sampling_options(arguments):
        if name != "temperature":
            raise OptionError(f"{flag(name)} goes with --prompt; a transcription takes only --temperature")
    options = {"response_format": "verbose_json", "temperature": DEFAULT_TEMPERATURE} | transcription_options(arguments)
    return Recordings(arguments.input, arguments.translate, options)


def _wants_ray(arguments: Namespace, config: Config) -> bool:
    if arguments.ray_address is None and arguments.replicas is None:
        return False
    if arguments.replicas is not None and arguments.replicas < 1:
        raise OptionError("--replicas must be at least 1")
    if (config.num_hosts or 1) > 1:
        raise OptionError("--num-hosts cannot be set with Ray, where each replica is on one host")
    require_extra("ray", "a job with --ray-address or --replicas")
    return True


def _warn_of_skipped_files(source: RowSource) -> None:
    if isinstance(source, FileRows) and source.num_skipped:
        kinds = "audio or video" if isinstance(source, Recordings) else "media"
        message = "%d file(s) are not named as %s, and are left out: %s is one"
        log.warning(message, source.num_skipped, kinds, source.last_skipped)


def _open_engines(
    arguments: Namespace, config: Config, source: RowSource, core: CoreClient | None, cleanup: ExitStack
) -> "LocalEngine | Replicas":
    # Both are imported on demand: Ray is an optional extra, and the engine takes seconds to import.
    if core is None:
        from tpu_mm.batch.replicas import Replicas

        address = arguments.ray_address or "local"
        replicas = Replicas(address, arguments.replicas or 1, replace(config, num_hosts=1), source)
        return cleanup.enter_context(closing(replicas))
    from tpu_mm.batch.worker import LocalEngine

    _check_source(source, core)
    return LocalEngine(core)


def _check_source(source: RowSource, core: CoreClient) -> None:
    from tpu_mm.batch.worker import check_source

    check_source(source, core.input_config)


def _record_results(batches: Iterator[list[RowResult]], ledger: Ledger) -> RunTotals:
    """Writes the results to the output as they come. A terminal gets a progress bar, and a log file gets lines."""
    num_finished_before = len(ledger.finished)
    num_tokens = 0
    start = time.monotonic()
    next_line_time = start + PROGRESS_LINE_SECONDS
    has_bar = logs_to_terminal()
    bar = tqdm(
        desc="Rows", total=ledger.num_rows, unit="row", initial=num_finished_before, miniters=0, disable=not has_bar
    )
    with bar:
        try:
            for results in batches:
                ledger.record(results)
                num_tokens += sum(result.num_output_tokens for result in results)
                now = time.monotonic()
                details = f"{num_tokens / (now - start):.0f} tokens/s, {ledger.num_errors} errors"
                bar.set_postfix_str(details, refresh=False)
                bar.update(len(results))
                is_done = results and len(ledger.finished) == ledger.num_rows
                if not has_bar and (is_done or now > next_line_time):
                    log.info("rows: %d/%d, %s", len(ledger.finished), ledger.num_rows, details)
                    next_line_time = now + PROGRESS_LINE_SECONDS
        finally:
            ledger.save()
    return RunTotals(
        num_rows=len(ledger.finished) - num_finished_before,
        num_output_tokens=num_tokens,
        seconds=time.monotonic() - start,
    )


def _print_summary(output: str, source: RowSource, ledger: Ledger, totals: RunTotals) -> None:
    num_results = len(ledger.finished)
    num_answered = num_results - ledger.num_errors
    print(f"{output} has {num_results} results: {num_answered} answered, {ledger.num_errors} failed")
    print(f"this run added {totals.num_rows}, with {totals.num_output_tokens} tokens in {totals.seconds:.1f} s")
    if ledger.cut_keys:
        limit = "--max-tokens" if isinstance(source, FileRows) else "max_tokens"
        print(f"{len(ledger.cut_keys)} of the answers were cut short by {limit} or --max-model-len")
    if (failed := ledger.first_error) and failed.error:
        row = "" if failed.custom_id is None else f", in {failed.custom_id!r}"
        print(f"its first error{row}: {failed.error.get('message')}")
    if ledger.num_errors:
        print("--retry-errors runs the failed rows again")
