"""tpu-mm precompile: compile a model's graphs into the bundle, and report on their cost and memory.

With --plan-only it lowers them and stops there, so the report lacks what only a compiler knows.
"""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from precompile.compile import Report, plan_graphs
from precompile.described import described
from precompile.target import GIB, Target, named
from precompile.tracing import LoweringProcess
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.distributed.chips import replica_chips_on
from tpu_mm.engine.bootstrap import current_hosts, on_every_host
from tpu_mm.errors import OptionError

MIB = 2**20
MEMORY_LABELS = {
    "weights": "weights",
    "kv_pages": "KV pages",
    "embedding_pool": "encoder cache",
    "sampler": "sampler state",
    "temporaries": "largest temporaries",
    "code": "compiled code",
    "total": "total",
    "capacity": "the device's memory",
}


def run(arguments: Namespace, config: Config) -> int:
    if config.kernels == "interpret":
        raise OptionError("--kernels interpret keeps no bundle, so there is nothing to precompile")
    several_hosts = (config.num_hosts or 1) > 1
    if arguments.target == "cpu" and several_hosts:
        # Unlike a TPU slice, several CPU hosts cannot be described from a table. They must really be there.
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif arguments.target:
        find_target = described if arguments.plan_only else named
        num_chips = replica_chips_on(arguments.target, config)
        target = find_target(arguments.target, config.tensor_parallel_size, num_chips, num_hosts=config.num_hosts)
        return _precompile(config, target, as_json=arguments.json, plan_only=arguments.plan_only)
    with on_every_host(config, follow=False):
        return _precompile(config, target=None, as_json=arguments.json, plan_only=arguments.plan_only)


def _precompile(config: Config, target: Target | None, *, as_json: bool, plan_only: bool) -> int:
    """With no target, it compiles for the attached devices."""
    # These import torch, which an error in the target should not wait for.
    from tpu_mm.engine.config import EngineConfig
    from tpu_mm.engine.executor import agree_on_graphs
    from tpu_mm.engine.kernel_check import check_kernels
    from tpu_mm.runner.memory_plan import REMEDY, account, cache_shares, gib

    is_attached = target is None
    engine_config = EngineConfig(config, target)
    engine_config.announce()
    target = engine_config.target
    hosts = current_hosts()
    if hosts:
        agree_on_graphs(engine_config, hosts.group)
    if plan_only:
        bundle_location = None
        with closing(LoweringProcess()) as lowering:
            reports = plan_graphs(engine_config.graphs(), target, lowering)
    else:
        if is_attached:
            check_kernels(engine_config, hosts.group if hosts else None)
        builder = engine_config.builder()
        bundle_location = builder.bundle.location
        reports = builder.store(engine_config.graphs())
    if hosts:
        hosts.finish_together()

    memory = account(engine_config.model, engine_config.layout, engine_config.shapes, target=target, reports=reports)
    cache_groups = [asdict(share) for share in cache_shares(engine_config.shapes, len(target.devices))]
    if as_json:
        summary = {
            "model": config.model,
            "target": target.name,
            "bundle": bundle_location,
            "devices": len(target.devices),
            "hosts": target.hosts,
            "options": engine_config.summary(),
            "graphs": [asdict(report) for report in reports],
            "bytes_per_device": memory,
            "cache_groups": cache_groups,
        }
        print(json.dumps(summary, indent=2))
    else:
        _print_graphs(reports)
        print()
        _print_memory(memory)
        print()
        _print_cache_groups(cache_groups, engine_config.shapes.max_model_len)
        print(f"\ndevices: {len(target.devices)}, hosts: {target.hosts}")
        outcome = "are planned, and none is compiled" if plan_only else f"are in {bundle_location}"
        print(f"{len(reports)} graphs for {target.name} {outcome}")

    if engine_config.backend.device_memory and memory["total"] > memory["capacity"]:
        raise OptionError(
            f"with the compiler's figures, a device of {target.name} needs {gib(memory['total'])} GiB "
            f"and has {gib(memory['capacity'])}; {REMEDY}"
        )
    return 0


def _print_graphs(reports: Sequence[Report]) -> None:
    print_table([{"graph": report.graph} | _compiler_columns(report) | _work_columns(report) for report in reports])


def _compiler_columns(report: Report) -> dict[str, str]:
    if report.compile_seconds is None or report.temporary_bytes is None:
        return {}
    return {
        "status": "compiled" if report.compiled else "in bundle",
        "compile, s": f"{report.compile_seconds:.1f}",
        "temporaries, MiB (estimate)": f"{report.temporary_bytes / MIB:.1f}",
        "step, ms (estimate)": _format_figure(report.estimated_step_seconds, scale=1e3),
    }


def _work_columns(report: Report) -> dict[str, str]:
    return {
        "roofline, ms (estimate)": _format_figure(report.roofline_seconds, scale=1e3),
        "weights read, MiB": _format_figure(report.weight_bytes, scale=1 / MIB),
        "KV read, MiB": _format_figure(report.kv_bytes, scale=1 / MIB),
        "read in loops, MiB": _format_figure(report.loop_bytes, scale=1 / MIB),
        "GFLOP": _format_figure(report.flops, scale=1e-9),
        "in attention": _format_figure(report.attention_flops, scale=1e-9),
    }


def _print_memory(memory: dict[str, int]) -> None:
    rows = [
        {
            "on each device": MEMORY_LABELS[part],
            "GiB (estimate)": f"{num_bytes / GIB:.2f}",
            "share": f"{num_bytes / memory['capacity']:.0%}",
        }
        for part, num_bytes in memory.items()
    ]
    print_table(rows)


def _print_cache_groups(groups: Sequence[dict[str, Any]], max_model_len: int) -> None:
    total_bytes = sum(group["bytes"] for group in groups)
    rows = [
        {
            "cache group": group["group"],
            "layers": str(group["layers"]),
            "pages": str(group["pages"]),
            "GiB (estimate)": f"{group['bytes'] / GIB:.2f}",
            "share": f"{group['bytes'] / total_bytes:.0%}",
            f"MiB for a request of {max_model_len} tokens": f"{group['bytes_per_request'] / MIB:.1f}",
        }
        for group in groups
    ]
    print_table(rows)


def _format_figure(value: float | None, scale: float) -> str:
    """A dash stands for a figure that is zero, or that only a TPU has."""
    return f"{value * scale:.2f}" if value else "-"
