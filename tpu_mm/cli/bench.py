"""tpu-mm bench"""

import json
import logging
import os
import platform
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import torch

from tpu_mm.cli.parser import WORKLOADS
from tpu_mm.cli.table import print_table
from tpu_mm.cli.workloads import Bench, Result
from tpu_mm.config.options import DEFAULT_MODEL, Config
from tpu_mm.engine.together import current_slice, on_every_host
from tpu_mm.errors import OptionError

log = logging.getLogger(__name__)

ONE_TILE = {"size": {"longest_edge": 512}}


def run(arguments: Namespace, config: Config) -> int:
    with on_every_host(config):
        return _bench(arguments, config)


def _bench(arguments: Namespace, config: Config) -> int:
    if arguments.repeats < 1:
        raise OptionError(f"--repeats is {arguments.repeats}, which must be at least 1")
    if config.model == DEFAULT_MODEL and config.mm_processor_kwargs is None:
        config = replace(config, mm_processor_kwargs=ONE_TILE)
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)  # what XLA takes

    workloads = set(arguments.workload or WORKLOADS)
    if current_slice() and "start" in workloads:
        if arguments.workload:
            raise OptionError("--workload start needs one host: it times a new process, which the others cannot join")
        log.info("leaving out the start workload, which needs one host")
        workloads.remove("start")

    bench = Bench(config, arguments.repeats)
    results: list[Result] = []
    # Starts come first, before this process holds a TPU that the timed one needs.
    for name in sorted(workloads, key=lambda name: (name != "start", name)):
        log.info("measuring %s", name)
        results += getattr(bench, name.replace("-", "_"))()

    machine = {"model": config.model, "target": bench.setup.target.name, "cpu": cpu_name(), "threads": threads}
    if arguments.json:
        listed = [asdict(result) | {"speed_ratio": result.speed_ratio} for result in results]
        print(json.dumps(machine | {"options": bench.setup.summary(), "results": listed}, indent=2))
        return 0
    print_table(
        [
            {
                "workload": result.workload,
                "tpu-mm, s": f"{result.seconds:.3f}",
                "peer": result.peer,
                "peer, s": f"{result.peer_seconds:.3f}",
                "speed ratio": f"{result.speed_ratio:.2f}x",
            }
            for result in results
        ]
    )
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    return 0


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
