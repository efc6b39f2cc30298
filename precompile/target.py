"""The devices that graphs are compiled for: attached ones, or a Cloud TPU accelerator by name."""

import itertools
import math
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax._src import hardware_utils, xla_bridge
from jax.experimental import mesh_utils, topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from precompile.errors import BadTarget, PrecompileError, first_line
from precompile.extras import require_extra

GIB = 2**30
Bounds = tuple[int, int, int]


@dataclass(frozen=True)
class Chip:
    """The figures are for one device."""

    name: str
    kind: str  # PJRT's device kind
    memory: int  # usable bytes
    bytes_per_second: float
    flops_per_second: float  # in bfloat16
    flops_per_cycle: int
    cores: int  # of a chip. An accelerator's name counts these
    devices: int = 1  # of a chip

    def slice_name(self, devices: int) -> str:
        return f"{self.name}-{-(-devices // self.devices) * self.cores}"


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v4", "TPU v4", int(30.75 * GIB), 1.23e12, 275e12, 2**18, cores=2),
        Chip("v5e", "TPU v5 lite", int(15.75 * GIB), 0.82e12, 197e12, 2**17, cores=1),
        Chip("v5p", "TPU v5", int(95.75 * GIB), 2.46e12, 459e12, 2**18, cores=2),
        Chip("v6e", "TPU v6 lite", int(31.25 * GIB), 1.64e12, 918e12, 2**19, cores=1),
        Chip("tpu7x", "TPU7x", int(94.75 * GIB), 3.7e12, 1153e12, 2**19, cores=2, devices=2),
    )
}

# Chips in a slice -> their grid. One-core chips lie in a plane. Two-core ones lie in space, from 64 up in cubes of 4.
PLANES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
PARTS_OF_A_CUBE = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
MOST_CUBES = {"v4": 64, "v5p": 140, "tpu7x": 144}


@dataclass(frozen=True)
class Accelerator:
    chip: Chip
    grid: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.chip.slice_name(self.devices)

    @property
    def devices(self) -> int:
        return math.prod(self.grid) * self.chip.devices

    @property
    def host_grid(self) -> Bounds:
        """The chips of one host."""
        if math.prod(self.grid) == 1:
            return 1, 1, 1
        return (2, 4, 1) if self.grid == (2, 4) else (2, 2, 1)

    @property
    def hosts(self) -> int:
        return math.prod(self.grid) // math.prod(self.host_grid)

    @property
    def wrap(self) -> tuple[bool, ...]:
        """Along which axes the links close into a ring."""
        if len(self.grid) == 2:
            return *(side == 16 for side in self.grid), False
        return (math.prod(self.grid) >= 64,) * 3


def slices_of(chip: Chip) -> list[Accelerator]:
    """From the smallest."""
    if chip.cores == 1:
        return [Accelerator(chip, grid) for grid in PLANES.values()]
    whole = map(_most_cubic, range(1, MOST_CUBES[chip.name] + 1))
    return [Accelerator(chip, grid) for grid in (*PARTS_OF_A_CUBE.values(), *whole)]


def accelerator(name: str) -> Accelerator:
    spelled = re.sub(r"^v5litepod-", "v5e-", name.strip().lower())
    if not (chip := CHIPS.get(spelled.partition("-")[0])):
        examples = ", ".join(slices_of(each)[1].name for each in CHIPS.values())
        raise BadTarget(f"unknown target {name!r}; it must be cpu, or a Cloud TPU accelerator such as {examples}")
    known = {each.name: each for each in slices_of(chip)}
    if spelled not in known:
        sizes = ", ".join(list(known)[:8]) + (" and larger" if len(known) > 8 else "")
        raise BadTarget(f"unknown target {name!r}; {chip.name} comes as {sizes}")
    return known[spelled]


def _most_cubic(cubes: int) -> Bounds:
    factors = [factor for factor in range(1, cubes + 1) if cubes % factor == 0]
    triples = (each for each in itertools.combinations_with_replacement(factors, 3) if math.prod(each) == cubes)
    x, y, z = min(triples, key=sum)
    return 4 * x, 4 * y, 4 * z


AXIS = "model"  # the mesh has only this one


@dataclass(frozen=True)
class Target:
    name: str
    devices: tuple[Any, ...]  # jax.Device, in the mesh's order
    chip: Chip | None  # None off a TPU

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def hosts(self) -> int:
        return len({device.process_index for device in self.devices})

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def sharding(self, spec: PartitionSpec | None = None) -> NamedSharding:
        return NamedSharding(self.mesh, spec or PartitionSpec())


def tpu_chips() -> int:
    """Of this machine, without starting a backend."""
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


def attached(tp_size: int | None = None) -> Target:
    """So many of the TPU devices, or of the CPU's if there is no TPU. JAX_PLATFORMS overrides the choice."""
    chips = tpu_chips()
    # A platform that is named must start, so a broken TPU is an error. One that is not named never loads.
    platforms = os.environ.get("JAX_PLATFORMS") or ("tpu,cpu" if chips else "cpu")
    if "tpu" in platforms:
        require_extra("tpu", "running on this machine's TPU" if chips else f"JAX_PLATFORMS={platforms}")
    if not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", platforms)
    _divide_the_cpu(tp_size)
    try:
        with _keeping_sigterm():
            return _choose(jax.devices(), tp_size)
    except BadTarget:
        raise
    except RuntimeError as error:
        what = f"this machine has {chips} TPU chips, but they cannot be used" if chips else "JAX finds no device"
        raise PrecompileError(f"{what}: {first_line(error)}") from error


def named(name: str, tp_size: int | None = None) -> Target:
    """A target to compile for. This sets up the whole process, which can then run nothing on a TPU."""
    wanted = None if name == "cpu" else accelerator(name)
    jax.config.update("jax_platforms", "cpu")
    if wanted is None:
        _divide_the_cpu(tp_size)
        return _choose(jax.devices(), tp_size)
    require_extra("tpu", f"compiling for {name}")
    # Without these, libtpu asks the cloud's metadata server about a TPU that is not there.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")
    barrier = "--xla_tpu_use_enhanced_launch_barrier"  # JAX turns this on where there is a TPU
    if barrier not in (flags := os.environ.get("LIBTPU_INIT_ARGS", "")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {barrier}=true"
    chip = wanted.chip
    try:
        with _keeping_sigterm():
            topology = topologies.get_topology_desc(
                f"{chip.name}:{'x'.join(map(str, wanted.grid))}",
                "tpu",
                chip_config_name="megacore" if chip.cores > chip.devices else "default",
                chips_per_host_bounds=wanted.host_grid,
                wrap=wanted.wrap,
            )
    except RuntimeError as error:
        raise PrecompileError(f"cannot start the TPU compiler: {first_line(error)}") from error
    return _choose(topology.devices, tp_size)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """As it starts, libtpu puts a crash report in place of the program's handler."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _divide_the_cpu(tp_size: int | None) -> None:
    """Give each host its share of CPU devices, unless the user has set their number."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if tp_size and not chosen and not xla_bridge.backends_are_initialized():
        hosts = jax._src.distributed.global_state.num_processes
        jax.config.update("jax_num_cpu_devices", -(-tp_size // hosts))


def _choose(devices: Sequence[Any], tp_size: int | None) -> Target:
    first, hosts = devices[0], sorted({device.process_index for device in devices})
    chip = next((chip for chip in CHIPS.values() if chip.kind == first.device_kind), None)
    if first.platform == "tpu" and chip is None:
        raise PrecompileError(f"{first.device_kind} is not supported; {', '.join(CHIPS)} are")
    name = chip.slice_name(len(devices)) if chip else first.platform
    tp_size = tp_size or (len(devices) if chip or len(hosts) > 1 else 1)
    if tp_size > len(devices):
        raise BadTarget(f"--tensor-parallel-size is {tp_size}, but {name} has {_count(len(devices))}")
    if tp_size % len(hosts) or (chip and len(hosts) > 1 and tp_size < len(devices)):
        remedy = f"leave it out, or make it {len(devices)}" if chip else f"make it a multiple of {len(hosts)}"
        raise BadTarget(f"--tensor-parallel-size is {tp_size}, but {name} spans {len(hosts)} hosts; {remedy}")
    if tp_size == 1:
        preferred = jax.config.values["jax_default_device"]
        return Target(chip.slice_name(1) if chip else name, (preferred if preferred in devices else first,), chip)
    if chip:  # neighbours in the mesh are then neighbours on the links
        return Target(name, tuple(mesh_utils.create_device_mesh((len(devices),), devices)[:tp_size]), chip)
    each = ([device for device in devices if device.process_index == host][: tp_size // len(hosts)] for host in hosts)
    chosen = tuple(device for share in each for device in share)
    if len(chosen) < tp_size:
        share = _count(tp_size // len(hosts))
        raise BadTarget(f"--tensor-parallel-size is {tp_size}, but a host has fewer than {share}")
    return Target(name, chosen, None)


def _count(devices: int) -> str:
    return f"{devices} device{'s' * (devices != 1)}"
