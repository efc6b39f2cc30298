"""One graph's executable: lowering and compiling it, and turning it into bytes and back."""

import io
import os
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.compiler import get_compile_options
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered, Traced

from precompile.bundle import Entry
from precompile.child import LoweringProcess
from precompile.errors import PrecompileError, first_line
from precompile.estimate import step_seconds
from precompile.graph import Graph
from precompile.key import digest
from precompile.link import call_torch
from precompile.lowered import Job
from precompile.lowered import Lowered as Module
from precompile.target import Target
from precompile.work import work_of


def lower_graph(graph: Graph, target: Target, lowering: LoweringProcess) -> Lowered:
    modules: list[Module] = []

    def lower(job: Job) -> Module:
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
