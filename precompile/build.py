"""Gets each graph's executable: from the bundle if it is there, else by compiling it and storing it."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
from jax.experimental import serialize_executable
from tqdm import tqdm

from precompile.bundle import Bundle, DamagedEntry, Entry
from precompile.child import LoweringProcess
from precompile.errors import PrecompileError, first_line
from precompile.graph import Graph
from precompile.key import key_of
from precompile.link import call_torch
from precompile.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_THREADS = 8  # each compile of a large graph holds about a gigabyte


@dataclass(frozen=True)
class Report:
    graph: str
    compiled: bool  # by this run
    compile_seconds: float
    temporary_bytes: int


def compile_graph(graph: Graph, target: Target, lowering: LoweringProcess) -> jax.stages.Compiled:
    call = partial(call_torch, partial(lowering.lower, graph.name), graph.kernels)
    function = jax.jit(
        partial(graph.function, call),
        in_shardings=target.sharding,
        out_shardings=target.sharding,
        donate_argnums=graph.donate,
    )
    # The mesh tells Pallas which chip it lowers for, when that is not the attached one.
    with jax.sharding.use_abstract_mesh(target.sharding.mesh.abstract_mesh):
        lowered = function.trace(*graph.args).lower(lowering_platforms=(target.device.platform,))
    try:
        return lowered.compile(dict(graph.compiler_options))
    except jax.errors.JaxRuntimeError as error:
        raise PrecompileError(f"cannot compile graph {graph.name} for {target.name}: {first_line(error)}") from error


class Builder:
    def __init__(self, target: Target, bundle: Bundle, require_bundle: bool = False) -> None:
        self.target, self.bundle, self.require_bundle = target, bundle, require_bundle
        self._explained: set[str] = set()
        self._lock = threading.Lock()

    def load(self, graphs: Sequence[Graph]) -> dict[str, jax.stages.Compiled]:
        """Executables that are ready to run. A bundle that cannot be written costs only the next start."""
        return dict(zip((graph.name for graph in graphs), self._each(self._load, graphs)))

    def store(self, graphs: Sequence[Graph]) -> list[Report]:
        """Fill the bundle. This loads nothing, so the target need not be attached."""
        return self._each(self._store, graphs)

    def _load(self, graph: Graph, lowering: LoweringProcess) -> jax.stages.Compiled:
        if entry := self._find(graph):
            device = self.target.device
            try:
                data, inputs, outputs = pickle.loads(entry.payload)
                return serialize_executable.deserialize_and_load(data, inputs, outputs, device.client, [device])
            except Exception as error:
                self._miss(graph, f"its entry does not load on this device: {first_line(error)}", logging.WARNING)
        executable, entry = self._compile(graph, lowering)
        try:
            self._write(graph, entry)
        except PrecompileError as error:
            self._say_once(logging.WARNING, str(error), f"{error}; the next start will compile again")
        return executable

    def _store(self, graph: Graph, lowering: LoweringProcess) -> Report:
        if entry := self._find(graph):
            return Report(graph.name, False, **entry.facts)
        _, entry = self._compile(graph, lowering)
        self._write(graph, entry)
        return Report(graph.name, True, **entry.facts)

    def _find(self, graph: Graph) -> Entry | None:
        key = key_of(graph, self.target)
        try:
            if entry := self.bundle.read(graph.name, key):
                return entry
            self._miss(graph, self.bundle.explain_miss(graph.name, key), logging.INFO)
        except DamagedEntry as error:
            self._miss(graph, str(error), logging.WARNING)
        return None

    def _miss(self, graph: Graph, reason: str, level: int) -> None:
        if self.require_bundle:
            raise PrecompileError(f"--require-bundle is set, but graph {graph.name} must be compiled: {reason}")
        self._say_once(level, reason, f"compiling graph {graph.name}: {reason}")

    def _say_once(self, level: int, reason: str, message: str) -> None:
        with self._lock:
            if reason not in self._explained:
                self._explained.add(reason)
                with tqdm.external_write_mode():
                    log.log(level, "%s", message)

    def _compile(self, graph: Graph, lowering: LoweringProcess) -> tuple[jax.stages.Compiled, Entry]:
        start = time.perf_counter()
        executable = compile_graph(graph, self.target, lowering)
        memory: Any = executable.memory_analysis()
        facts = {"compile_seconds": round(time.perf_counter() - start, 2), "temporary_bytes": memory.temp_size_in_bytes}
        return executable, Entry(facts, pickle.dumps(serialize_executable.serialize(executable)))

    def _write(self, graph: Graph, entry: Entry) -> None:
        try:
            self.bundle.write(graph.name, key_of(graph, self.target), entry)
        except OSError as error:
            raise PrecompileError(f"cannot write the bundle in {self.bundle.folder}: {error.strerror}") from error

    def _each(self, work: Callable[[Graph, LoweringProcess], T], graphs: Sequence[Graph]) -> list[T]:
        """In threads, because two processes that load libtpu collide on its lock file."""
        lowering = LoweringProcess()
        threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_THREADS))
        try:
            futures = [threads.submit(work, graph, lowering) for graph in graphs]
            with tqdm(total=len(graphs), desc="Graphs", unit="graph", leave=False) as bar:
                for future in as_completed(futures):
                    future.result()
                    bar.update()
            return [future.result() for future in futures]
        finally:
            threads.shutdown(cancel_futures=True)
            lowering.close()
