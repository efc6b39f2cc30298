"""The start workload. Only one process can hold a TPU, so this one must not have touched it yet."""

import json
import subprocess
import sys
import time
from dataclasses import asdict, replace
from functools import partial

from tpu_mm.cli.bench.report import WorkloadResult, medians
from tpu_mm.cli.reference import Reference
from tpu_mm.config.options import Config
from tpu_mm.errors import UserError
from tpu_mm.loader.checkpoint import Checkpoint

OURS = "import json; from tpu_mm import LLM; LLM(**json.loads(argument))"
THEIRS = f"from {Reference.__module__} import Reference; Reference(argument)"


def start(config: Config, checkpoint: Checkpoint, repeats: int) -> WorkloadResult:
    """Both sides read the same folder, so the hub's response time counts for neither."""
    checkpoint.fetch_weights()
    config = replace(config, model=str(checkpoint.folder), revision=None)
    _time_process(OURS, json.dumps(asdict(config)))  # fills the bundle
    ours = partial(_time_process, OURS, json.dumps(asdict(replace(config, require_bundle=True))))
    seconds, peer = medians(lambda: [ours(), _time_process(THEIRS, config.model)], repeats)
    return WorkloadResult("start", seconds, "transformers", peer)


def _time_process(code: str, argument: str) -> float:
    """From the start of a new Python process to the end of `code`."""
    start = time.time()
    program = f"import sys, time; argument = sys.argv[1]; {code}; print(time.time())"
    done = subprocess.run([sys.executable, "-P", "-c", program, argument], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"a timed start failed: {done.stderr.strip().rpartition(chr(10))[2][-600:]}")
    return float(done.stdout.split()[-1]) - start
