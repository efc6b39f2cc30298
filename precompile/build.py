"""Gets each graph's executable: from the bundle if it is there, else by compiling it and storing it."""

import ctypes
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.stages import Compiled
from tqdm import tqdm

from precompile.bundle import Bundle, DamagedEntry, Entry
from precompile.child import LoweringProcess
from precompile.errors import PrecompileError, first_line
from precompile.executable import compile_graph, load_executable, lower_graph
from precompile.graph import Graph
from precompile.key import key_of
from precompile.target import Target

log = logging.getLogger(__name__)
T = TypeVar("T")

Gather = Callable[[Any], list[Any]]
"""Every host calls it with a value, and each gets them all, in the hosts' order."""

# A compile of a large graph holds over a gigabyte. A machine that runs the model has room for many.
THREADS, THREADS_AHEAD_OF_TIME = 8, 2


@dataclass(frozen=True)
class Report:
    graph: str
    compiled: bool  # by this run
    compile_seconds: float
    temporary_bytes: int
    code_bytes: int
    # For a TPU only:
    estimated_step_seconds: float | None
    flops: int | None
    weight_bytes: int | None
    roofline_seconds: float | None


class Miss(NamedTuple):
    reason: str
    level: int


class Loaded(NamedTuple):
    executable: Compiled
    program: str  # a digest of what the compiler was given


class Builder:
    def __init__(
        self, target: Target, bundle: Bundle, require_bundle: bool = False, gather: Gather | None = None
    ) -> None:
        self.target, self.bundle, self.require_bundle = target, bundle, require_bundle
        self._gather = gather or (lambda value: [value])
        self._explained: set[str] = set()
        self._lock = threading.Lock()

    def load(self, graphs: Sequence[Graph]) -> dict[str, Compiled]:
        """Executables that are ready to run. What any host cannot load, every host compiles."""
        found: dict[str, Any] = _each(self._load, graphs, THREADS)
        misses = self._gather({name: tuple(miss) for name, miss in found.items() if isinstance(miss, Miss)})
        for host, theirs in enumerate(misses):
            for name, (reason, level) in theirs.items():
                self._miss(name, Miss(f"on host {host}, {reason}" if len(misses) > 1 else reason, level))
        missed = [graph for graph in graphs if any(graph.name in each for each in misses)]
        found |= self._compile(missed, self._keep, THREADS)
        self._compare(self._gather({name: loaded.program for name, loaded in found.items()}))
        return {name: loaded.executable for name, loaded in found.items()}

    def store(self, graphs: Sequence[Graph]) -> list[Report]:
        """Fill the bundle. This loads nothing, so the target need not be attached."""
        found: dict[str, Any] = _each(self._inspect, graphs, THREADS)
        missed = [graph for graph in graphs if isinstance(found[graph.name], Miss)]
        for graph in missed:
            self._miss(graph.name, found[graph.name])
        return list((found | self._compile(missed, self._store, THREADS_AHEAD_OF_TIME)).values())

    def holds(self, graph: Graph) -> bool:
        return isinstance(self._find(graph), Entry)

    def _load(self, graph: Graph) -> Loaded | Miss:
        if isinstance(entry := self._find(graph), Miss):
            return entry
        try:
            return Loaded(load_executable(entry, self.target), entry.facts["program"])
        except Exception as error:
            return Miss(f"its entry does not load on this device: {first_line(error)}", logging.WARNING)

    def _inspect(self, graph: Graph) -> Report | Miss:
        found = self._find(graph)
        return found if isinstance(found, Miss) else _report(graph, found, compiled=False)

    def _compile(
        self, graphs: Sequence[Graph], finish: Callable[[Graph, Compiled, Entry], T], threads: int
    ) -> dict[str, T]:
        """Lowering runs ahead of the compiles, so that its process has ended by the time they need the memory."""
        if not graphs:
            return {}
        with _without_jax_cache(), closing(LoweringProcess()) as lowering, _threads(1) as ahead:
            lowered = {graph.name: ahead.submit(lower_graph, graph, self.target, lowering) for graph in graphs}
            ahead.submit(lowering.close)

            def compile_one(graph: Graph) -> T:
                result = finish(graph, *compile_graph(graph, self.target, lowered.pop(graph.name).result()))
                _return_freed_memory()
                return result

            return _each(compile_one, graphs, threads)

    def _keep(self, graph: Graph, executable: Compiled, entry: Entry) -> Loaded:
        """A bundle that cannot be written costs only the next start."""
        try:
            self.bundle.write(graph.name, key_of(graph, self.target), entry)
        except PrecompileError as error:
            self._say_once(logging.WARNING, str(error), f"{error}; the next start will compile again")
        return Loaded(executable, entry.facts["program"])

    def _store(self, graph: Graph, _: Compiled, entry: Entry) -> Report:
        self.bundle.write(graph.name, key_of(graph, self.target), entry)
        return _report(graph, entry, compiled=True)

    def _find(self, graph: Graph) -> Entry | Miss:
        key = key_of(graph, self.target)
        try:
            return self.bundle.read(graph.name, key) or Miss(self.bundle.explain_miss(graph.name, key), logging.INFO)
        except DamagedEntry as error:
            return Miss(str(error), logging.WARNING)

    def _miss(self, graph: str, miss: Miss) -> None:
        if self.require_bundle:
            raise PrecompileError(f"--require-bundle is set, but graph {graph} must be compiled: {miss.reason}")
        self._say_once(miss.level, miss.reason, f"compiling graph {graph}: {miss.reason}")

    def _compare(self, programs: Sequence[dict[str, str]]) -> None:
        for host, theirs in enumerate(programs):
            for name in [name for name in programs[0] if theirs.get(name) != programs[0][name]]:
                raise PrecompileError(
                    f"the hosts' bundles differ: graph {name} on host {host} is not the build that host 0 has; "
                    "give the hosts one bundle, and the same XLA_FLAGS and LIBTPU_INIT_ARGS"
                )

    def _say_once(self, level: int, reason: str, message: str) -> None:
        with self._lock:
            if reason not in self._explained:
                self._explained.add(reason)
                with tqdm.external_write_mode():
                    log.log(level, "%s", message)


def _each(work: Callable[[Graph], T], graphs: Sequence[Graph], most_threads: int) -> dict[str, T]:
    """In threads, because two processes that load libtpu collide on its lock file."""
    with _threads(most_threads) as threads:
        futures = {graph.name: threads.submit(work, graph) for graph in graphs}
        with tqdm(total=len(graphs), desc="Graphs", unit="graph", leave=False) as bar:
            for future in as_completed(futures.values()):
                future.result()
                bar.update()
        return {name: future.result() for name, future in futures.items()}


@contextmanager
def _threads(most: int) -> Iterator[ThreadPoolExecutor]:
    """An error drops the work that has not begun. Ctrl-C does not wait for the rest, which can take minutes."""
    threads, wait = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), most)), True
    try:
        yield threads
    except KeyboardInterrupt:
        wait = False
        raise
    finally:
        threads.shutdown(wait, cancel_futures=True)


@contextmanager
def _without_jax_cache() -> Iterator[None]:
    """A CPU executable from JAX_COMPILATION_CACHE_DIR would be stored without its machine code, and fail when run."""
    enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()  # JAX reads the setting only once
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        reset_cache()


def _report(graph: Graph, entry: Entry, compiled: bool) -> Report:
    return Report(graph.name, compiled, **{name: value for name, value in entry.facts.items() if name != "program"})


def _return_freed_memory() -> None:
    """glibc would keep what the compiler's threads have freed, and the process would grow with each graph."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
