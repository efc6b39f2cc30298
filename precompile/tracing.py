"""The client of the lowering process, which traces PyTorch functions to StableHLO.

torch_xla edits the environment and can abort, so it runs in that child process and never in ours.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from precompile.errors import PrecompileError

# torch_xla and its own, older XLA read variables with these prefixes. Some change what it traces, as XLA_USE_BF16
# does, and it aborts on a flag in XLA_FLAGS that only JAX knows.
XLA_PREFIXES = ("XLA_", "PT_XLA_", "PJRT_", "LIBTPU_", "TPU_")


class Shape(NamedTuple):
    dims: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: Any) -> "Shape":
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


class LoweringJob(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]  # pytrees of indices into `leaves`
    leaves: list[Shape]


class Constant(NamedTuple):
    values: Any  # nested lists
    shape: Shape


class TorchModule(NamedTuple):
    """A PyTorch function as a StableHLO module."""

    bytecode: bytes
    sources: list[int | Constant]  # for each of the module's parameters: an index into the job's leaves, or a value
    leaves: list[Shape]  # the module's results
    results: Any  # a pytree of indices into `leaves`


class LoweringProcess:
    """The child process. It starts with the first job, and takes one job at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None

    def lower(self, graph: str, job: LoweringJob) -> TorchModule:
        with self._lock:
            connection = self._connection
            try:
                connection.send(job)
                reply = connection.recv()
            except (EOFError, OSError):
                reply = self._cause_of_death()
        if isinstance(reply, TorchModule):
            return reply
        cause = " ".join(reply.split())
        if "libpython" in cause:  # the dynamic loader reports a missing library only as text
            cause += "; install your Python's shared library, such as libpython3.11"
        raise PrecompileError(f"cannot lower graph {graph}: {cause}")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._log.close()

    @cached_property
    def _connection(self) -> Connection:
        parent_end, child_end = multiprocessing.Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "precompile.lower", str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                env=_child_environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        return parent_end

    def _cause_of_death(self) -> str:
        assert self._process
        status = self._process.wait()
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        before_trace = output.partition("*** Begin stack trace")[0].strip()
        return f"the lowering process died with status {status}. {before_trace[-300:]}"


def _child_environment() -> dict[str, str]:
    """The same on every machine, so that a graph does not depend on where it was lowered."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(XLA_PREFIXES)}
    return inherited | {
        "PJRT_DEVICE": "CPU",  # the TPU, if there is one, belongs to the parent
        "JAX_PLATFORMS": "cpu",
        # If the PCI bus has chips, importing torch_xla asks for their type: from the metadata server, or else from
        # this variable. The answer only picks flags for libtpu, which the child never loads, so any type will do.
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "USE_TORCH_XLA": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
