"""tpu-mm doctor: what a user runs first, and attaches to a bug report. It needs no model."""

import json
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tpu_mm.cli.doctor.child import with_device_checked
from tpu_mm.cli.doctor.machine import check_bundle, check_hardware, check_versions, settings
from tpu_mm.cli.doctor.report import KernelReport, Report
from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config


def run(arguments: Namespace, config: Config) -> int:
    """Returns 1 if there is a problem."""
    report = Report(settings=settings(config))
    check_versions(report)
    check_hardware(report, config)
    check_bundle(report, config)
    report = with_device_checked(report, config)
    if arguments.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print_report(report)
    return 1 if report.problems else 0


def _print_report(report: Report) -> None:
    _print_section("Versions", report.versions)
    _print_section("Machine", report.machine)
    _print_section("Settings", report.settings)
    if report.kernels:
        print_table([_kernel_row(kernel) for kernel in report.kernels])
        if report.kernels[0].interpreted:
            print("The kernels ran in Pallas's interpreter, on the CPU. Their times say nothing about a TPU.")
        print()
    outcome = {True: "yes", False: "no", None: "not tried"}[report.executable_reloads]
    print(f"A saved executable reloads: {outcome}\n")
    for problem in report.problems:
        print(f"Problem: {problem.problem}\n Remedy: {problem.remedy}")
    if not report.problems:
        print("No problem was found.")


def _print_section(title: str, values: Mapping[str, Any]) -> None:
    print(title)
    width = max(map(len, values))
    for name, value in values.items():
        text = "none" if value is None else str(value)
        print(f"  {name:<{width}}  {text if text.isprintable() else repr(text)}")
    print()


def _kernel_row(kernel: KernelReport) -> dict[str, str]:
    return {
        "kernel": kernel.name,
        "input": "x".join(map(str, kernel.shape)),
        "agrees": "yes" if kernel.agrees else "NO",
        "difference": "-" if kernel.difference is None else f"{kernel.difference:.1e}",
        "ms": "-" if kernel.seconds is None else f"{kernel.seconds * 1e3:.2f}",
        "XLA twin, ms": "-" if kernel.twin_seconds is None else f"{kernel.twin_seconds * 1e3:.2f}",
    }
