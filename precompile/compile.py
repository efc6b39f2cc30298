"""Loads each graph from the bundle or compiles it, and guards against any later compile."""

import ctypes
import io
import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.monitoring
import numpy as np
from jax._src.compiler import get_compile_options
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.stages import Compiled, Lowered, Traced
from tqdm import tqdm

from precompile.bundle import Bundle, DamagedEntry, Entry
from precompile.cost import step_seconds, work_of
from precompile.errors import PrecompileError, first_line
from precompile.graph import Graph, digest, key_of
from precompile.link import call_torch
from precompile.target import Target
from precompile.tracing import Lowered as Module
from precompile.tracing import LoweringJob, LoweringProcess


def lower_graph(graph: Graph, target: Target, lowering: LoweringProcess) -> Lowered:
    modules: list[Module] = []

    def lower(job: LoweringJob) -> Module:
        modules.append(lowering.lower(graph.name, job))
        return modules[-1]

    def trace(function: Callable[..., Any], args: tuple[Any, ...]) -> Traced:
        inputs = jax.tree.map(lambda leaf: leaf.sharding or target.sharding(), args)
        outputs = jax.tree.map(target.sharding, graph.results)
        return jax.jit(function, in_shardings=inputs, out_shardings=outputs, donate_argnums=graph.donate).trace(*args)

    def with_fewer(kept: dict[str, Any], *rest: Any) -> Any:
        """Traced again on the same modules, with the shapes of the other weights in their place."""
        call = partial(call_torch, lambda _: modules.pop(0), graph.kernels)
        return graph.function(call, {name: kept.get(name, each) for name, each in graph.args[0].items()}, *rest)

    # The mesh tells Pallas which chip it lowers for, when that is not the attached one.
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        traced = trace(partial(graph.function, partial(call_torch, lower, graph.kernels)), graph.args)
        if graph.weighted:
            weights, jaxpr = graph.args[0], traced.jaxpr.jaxpr
            read = {id(operand) for equation in jaxpr.eqns for operand in equation.invars}
            kept = {name: weights[name] for name, leaf in zip(sorted(weights), jaxpr.invars) if id(leaf) in read}
            traced = trace(with_fewer, (kept, *graph.args[1:]))
        return traced.lower(lowering_platforms=(target.platform,))


def weights_of(executable: Compiled) -> list[str]:
    """The names of those that a weighted graph takes."""
    return list(executable.args_info[0][0])


def compile_graph(graph: Graph, target: Target, lowered: Lowered) -> tuple[Compiled, Entry]:
    work = work_of(lowered) if target.chip else None
    start = time.perf_counter()
    try:
        executable = lowered.compile(dict(graph.compiler_options))
    except jax.errors.JaxRuntimeError as error:
        raise PrecompileError(f"cannot compile graph {graph.name} for {target.name}: {first_line(error)}") from error
    memory: Any = executable.memory_analysis()
    facts = {
        "compile_seconds": round(time.perf_counter() - start, 2),
        "temporary_bytes": memory.temp_size_in_bytes,
        "code_bytes": memory.generated_code_size_in_bytes,
        "estimated_step_seconds": step_seconds(executable, target.chip) if target.chip else None,
        "flops": work and work.flops,
        "weight_bytes": work and work.weight_bytes,
        "roofline_seconds": work.roofline_seconds(target.chip) if work and target.chip else None,
        "program": digest(lowered.as_text() + _compiler_flags()),
    }
    return executable, Entry(facts, pickle.dumps(serialize_executable.serialize(executable)))


def load_executable(entry: Entry, target: Target) -> Compiled:
    data, inputs, outputs = pickle.loads(entry.payload)
    devices, client = list(target.devices), target.devices[0].client
    if len(devices) > 1:
        return serialize_executable.deserialize_and_load(data, inputs, outputs, client, devices)
    unloaded, arguments, no_kwargs = _OnAnyDevice(io.BytesIO(data), client, devices).load()
    return Compiled(unloaded.load(), [], inputs.unflatten(arguments), outputs, no_kwargs=no_kwargs)


class _OnAnyDevice(serialize_executable._JaxPjrtUnpickler):
    """JAX ties an executable to the ids of the devices that it was built for. One device's can move to another."""

    def persistent_load(self, saved: Any) -> Any:
        (device,) = self.devices_by_id.values()
        if saved[0] == "device":
            return device
        if saved[0] == "exec":
            options = get_compile_options(1, 1, np.array([[device.id]]))
            return self.backend.deserialize_executable(saved[1], self.execution_devices, options)
        return super().persistent_load(saved)


def _compiler_flags() -> str:
    flags = [flag for variable in ("XLA_FLAGS", "LIBTPU_INIT_ARGS") for flag in os.environ.get(variable, "").split()]
    return " ".join(sorted(flag for flag in flags if not flag.startswith(("--xla_dump", "--xla_force_host_platform"))))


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


COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_watching: ContextVar["CompileGuard | None"] = ContextVar("guard", default=None)


class CompileGuard:
    """Counts the compiles of the context that is inside it, so the caller's own use of JAX is not blamed."""

    def __init__(self, strict: bool) -> None:
        self.strict, self.count = strict, 0

    def __enter__(self) -> None:
        _watching.set(self)

    def __exit__(self, *_: object) -> None:
        _watching.set(None)

    def notice(self, function: str) -> None:
        self.count += 1
        if self.strict:
            raise PrecompileError(f"{function} was compiled after warm-up, and VLLM_XLA_CHECK_RECOMPILATION is set")
        log.warning("%s was compiled after warm-up (%d so far)", function, self.count)


def _listen(event: str, duration_secs: float, **details: Any) -> None:
    if event == COMPILE_EVENT and (guard := _watching.get()):
        guard.notice(details.get("fun_name", "a graph"))


jax.monitoring.register_event_duration_secs_listener(_listen)
