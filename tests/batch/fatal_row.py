"""Run in a network namespace of its own: runs the command on Ray, where one row kills any replica that it runs on."""

import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import ray

from tests.batch.on_ray import start_loopback
from tpu_mm.batch import replicas
from tpu_mm.cli.main import run


def die(deaths, engine_process):
    """In turn, the engine's process is killed and the replica's."""
    with deaths.open("a+") as file:
        file.seek(0)
        victim = "process" if len(file.readlines()) % 2 else "engine"
        print(victim, file=file)
    os.kill(engine_process.pid if victim == "engine" else os.getpid(), signal.SIGKILL)


def main(fatal_id, deaths, *words):
    class MortalReplica(replicas.Replica):
        def __init__(self, **options):
            super().__init__(**options)
            answer = self._worker.answer

            def answer_or_die(rows):
                if any(row.custom_id == fatal_id for row in rows):
                    die(Path(deaths), self._core._process)
                return answer(rows)

            self._worker.answer = answer_or_die

    start_loopback()
    replicas.Replica = MortalReplica
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init = partial(ray.init, num_cpus=2, object_store_memory=2**28, _temp_dir=folder)
        return run([*words, "--replicas=1"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
