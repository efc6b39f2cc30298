"""tpu-mm bench"""

import json
import logging
import os
import platform
import tempfile
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import torch

from precompile.extras import require_extra
from tpu_mm.cli.bench.report import draw_chart, print_report
from tpu_mm.cli.bench.starts import start
from tpu_mm.cli.bench.workloads import Bench
from tpu_mm.cli.main import WORKLOADS
from tpu_mm.cli.reference import require_reference
from tpu_mm.config.options import DEFAULT_MODEL, Config
from tpu_mm.config.values import local_path
from tpu_mm.engine.bootstrap import current_hosts, on_every_host
from tpu_mm.errors import OptionError
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.process import show_logs

log = logging.getLogger(__name__)

ONE_TILE = {"size": {"longest_edge": 512}}


def run(arguments: Namespace, config: Config) -> int:
    with on_every_host(config):
        return _bench(arguments, config)


def _bench(arguments: Namespace, config: Config) -> int:
    if arguments.repeats < 1:
        raise OptionError(f"--repeats is {arguments.repeats}, which must be at least 1")
    if arguments.output is not None:
        require_extra("bench", "the chart that --output writes")
    output, profile = _folder("--output", arguments.output), _folder("--profile", arguments.profile)
    if config.model == DEFAULT_MODEL and config.mm_processor_kwargs is None:
        config = replace(config, mm_processor_kwargs=ONE_TILE)
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)  # what XLA takes

    workloads = [name for name in WORKLOADS if name in (arguments.workload or WORKLOADS)]
    if current_hosts() and "start" in workloads:
        if arguments.workload:
            raise OptionError("--workload start needs one host: it times a new process, which the others cannot join")
        log.info("leaving out the start workload, which needs one host")
        workloads.remove("start")

    show_logs()
    checkpoint, results = Checkpoint(config.model, config.revision, config.download_dir), []
    require_reference(checkpoint)
    if "start" in workloads:
        log.info("measuring start")
        workloads.remove("start")
        results.append(start(config, checkpoint, arguments.repeats))
    bench = Bench(config, arguments.repeats)
    limits = asdict(bench.limits) if "latency" in workloads else None  # before an engine fills the device
    if profile:
        bench.profile(profile)
        log.info("wrote a trace; open it with: xprof --logdir %s", profile)
    for name in workloads:
        log.info("measuring %s", name)
        results += getattr(bench, name.replace("-", "_"))()

    report = {"model": config.model, "target": bench.engine_config.target.name, "cpu": cpu_name(), "threads": threads}
    listed = [asdict(result) | {"speed_ratio": result.speed_ratio} for result in results]
    report |= {"options": bench.engine_config.summary(), "limits": limits, "results": listed}
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    if output:
        (output / "bench.json").write_text(json.dumps(report, indent=2) + "\n")
        draw_chart(report, output / "bench.svg")
        log.info("wrote bench.json and bench.svg in %s", output)
    return 0


def _folder(flag: str, given: str | None) -> Path | None:
    """Made and tried now, so that a wrong one does not cost a finished run."""
    if given is None:
        return None
    try:
        (folder := Path(local_path(given))).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except ValueError as error:
        raise OptionError(f"{flag} {error}") from error
    except OSError as error:
        raise OptionError(f"{flag} is {given}, which cannot be a folder to write in: {error.strerror}") from error
    return folder


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
