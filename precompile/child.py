"""Runs the lowering process: torch_xla edits the environment on import and can abort, so it stays out of ours."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from functools import cached_property
from multiprocessing.connection import Connection

from precompile.errors import PrecompileError
from precompile.lowered import Job, Lowered


class LoweringProcess:
    """Starts on the first job, and takes one at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None

    def lower(self, graph: str, job: Job) -> Lowered:
        with self._lock:
            connection = self._connection
            try:
                connection.send(job)
                answer = connection.recv()
            except (EOFError, OSError):
                answer = self._cause_of_death()
        if isinstance(answer, str):
            hint = "; install your Python's shared library, such as libpython3.11" if "libpython" in answer else ""
            raise PrecompileError(f"cannot lower graph {graph}: {' '.join(answer.split())}{hint}")
        return answer

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._log.close()

    @cached_property
    def _connection(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        environment = os.environ | {
            "PJRT_DEVICE": "CPU",  # the TPU, if there is one, belongs to the parent
            "JAX_PLATFORMS": "cpu",
            "TPU_SKIP_MDS_QUERY": "1",
            "USE_TORCH_XLA": "0",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for rewrites_dtypes in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_SPMD"):
            environment.pop(rewrites_dtypes, None)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "precompile.lower", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        return ours

    def _cause_of_death(self) -> str:
        assert self._process
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").split("*** Begin stack trace")[0].strip()[-300:]
        return f"the lowering process died with status {status}. {last_words}"
