"""Runs the doctor's checks of the device in a child process, since a driver or a compiler may abort or hang."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tpu_mm.cli.doctor.device import REPORT_IT, check_device
from tpu_mm.cli.doctor.report import Report
from tpu_mm.config.options import Config

DEADLINE_SECONDS = 110
MAX_CAUSE_CHARS = 300
REMEDY = f"unset JAX_PLATFORMS, XLA_FLAGS and LIBTPU_INIT_ARGS, and try again; if that does not help, {REPORT_IT}"


def with_device_checked(report: Report, config: Config) -> Report:
    """If the child does not finish, the result has what it found before that."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report")
        file.write_bytes(pickle.dumps((report, config)))
        command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()", str(file)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            done = subprocess.run(command, env=variables, capture_output=True, timeout=DEADLINE_SECONDS)
            failure = f"ended with status {done.returncode}: {_cause(done.stderr)}" if done.returncode else None
        except subprocess.TimeoutExpired:
            failure = f"took over {DEADLINE_SECONDS} s"
        report, _ = pickle.loads(file.read_bytes())
    if failure:
        report.add_problem(f"the check of the device {failure}", remedy=REMEDY)
    return report


def main() -> None:
    file = Path(sys.argv[1])
    report, config = pickle.loads(file.read_bytes())
    draft = file.with_suffix(".draft")
    for _ in check_device(report, config):
        draft.write_bytes(pickle.dumps((report, config)))
        draft.replace(file)


def _cause(stderr: bytes) -> str:
    """A library that aborts says why before its stack trace, and Python says it last."""
    before_trace = stderr.decode(errors="replace").partition("*** ")[0]
    return " ".join(before_trace.split())[-MAX_CAUSE_CHARS:]
