"""One graph's executable: lowering and compiling it, and turning it into bytes and back."""

import io
import os
import pickle
import time
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src.compiler import get_compile_options
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from precompile.bundle import Entry
from precompile.child import LoweringProcess
from precompile.errors import PrecompileError, first_line
from precompile.estimate import step_seconds
from precompile.graph import Graph
from precompile.key import digest
from precompile.link import call_torch
from precompile.target import Target


def lower_graph(graph: Graph, target: Target, lowering: LoweringProcess) -> Lowered:
    call = partial(call_torch, partial(lowering.lower, graph.name), graph.kernels)
    function = jax.jit(
        partial(graph.function, call),
        in_shardings=jax.tree.map(lambda leaf: leaf.sharding or target.sharding(), graph.args),
        out_shardings=jax.tree.map(target.sharding, graph.results),
        donate_argnums=graph.donate,
    )
    # The mesh tells Pallas which chip it lowers for, when that is not the attached one.
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        return function.trace(*graph.args).lower(lowering_platforms=(target.platform,))


def compile_graph(graph: Graph, target: Target, lowered: Lowered) -> tuple[Compiled, Entry]:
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
