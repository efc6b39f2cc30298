"""tpu-mm precompile"""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from precompile.compile import Report
from precompile.target import GIB, Target, named
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.engine.bootstrap import current_hosts, on_every_host
from tpu_mm.errors import OptionError

MIB = 2**20
PARTS = {
    "weights": "weights",
    "kv_pages": "KV pages",
    "embedding_pool": "embedding pool",
    "sampler": "sampler state",
    "temporaries": "largest temporaries",
    "code": "compiled code",
    "total": "total",
    "capacity": "the device's memory",
}


def run(arguments: Namespace, config: Config) -> int:
    if arguments.target == "cpu" and (config.num_hosts or 1) > 1:  # no table describes CPU hosts: they must be there
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif arguments.target:
        target = named(arguments.target, config.tensor_parallel_size)
        if config.num_hosts not in (None, target.hosts):
            raise OptionError(f"--num-hosts is {config.num_hosts}, but {target.name} has {target.hosts}")
        return _precompile(config, target, arguments.json)
    with on_every_host(config, follow=False):
        return _precompile(config, None, arguments.json)


def _precompile(config: Config, target: Target | None, as_json: bool) -> int:
    # After the target, whose errors should not wait for torch to import.
    from tpu_mm.engine.config import EngineConfig
    from tpu_mm.engine.executor import agree_on_graphs
    from tpu_mm.runner.memory_plan import REMEDY, account, gib

    engine_config, hosts = EngineConfig(config, target), current_hosts()
    engine_config.announce()
    if hosts:
        agree_on_graphs(engine_config, hosts.group)
    builder, target = engine_config.builder(), engine_config.target
    reports = builder.store(engine_config.graphs())
    if hosts:
        hosts.finish_together()

    memory = account(engine_config.model, engine_config.layout, engine_config.shapes, target, reports)
    summary = {"model": config.model, "target": target.name, "bundle": builder.bundle.location}
    summary |= {"devices": len(target.devices), "hosts": target.hosts, "options": engine_config.summary()}  # type: ignore[dict-item]
    if as_json:
        print(json.dumps(summary | {"graphs": list(map(asdict, reports)), "bytes_per_device": memory}, indent=2))
    else:
        _print_report(summary, reports, memory)
    if target.chip and memory["total"] > memory["capacity"]:
        raise OptionError(
            f"with the compiler's figures, a device of {target.name} needs {gib(memory['total'])} GiB "
            f"and has {gib(memory['capacity'])}; {REMEDY}"
        )
    return 0


def _figure(value: float | None, unit: float) -> str:
    return f"{value * unit:.2f}" if value else "-"


def _print_report(summary: dict[str, Any], reports: Sequence[Report], memory: dict[str, int]) -> None:
    print_table(
        [
            {
                "graph": each.graph,
                "status": "compiled" if each.compiled else "in bundle",
                "compile, s": f"{each.compile_seconds:.1f}",
                "temporaries, MiB (estimate)": f"{each.temporary_bytes / MIB:.1f}",
                "step, ms (estimate)": _figure(each.estimated_step_seconds, 1e3),
                "roofline, ms (estimate)": _figure(each.roofline_seconds, 1e3),
                "weights read, MiB": _figure(each.weight_bytes, 1 / MIB),
                "GFLOP": _figure(each.flops, 1e-9),
            }
            for each in reports
        ]
    )
    print()
    print_table(
        [
            {
                "on each device": PARTS[part],
                "GiB (estimate)": f"{size / GIB:.2f}",
                "share": f"{size / memory['capacity']:.0%}",
            }
            for part, size in memory.items()
        ]
    )
    print(f"\ndevices: {summary['devices']}, hosts: {summary['hosts']}")
    print(f"{len(reports)} graphs for {summary['target']} are in {summary['bundle']}")
