"""The devices to compile for: those that this process runs on, or a TPU slice that is not here."""

import os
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

from precompile.accelerators import CHIPS, Chip, accelerator
from precompile.errors import BadTarget, PrecompileError, first_line
from precompile.extras import require_extra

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


def attached(ways: int | None = None) -> Target:
    """So many of the TPU devices, or of the CPU's if there is no TPU. JAX_PLATFORMS overrides the choice."""
    chips = tpu_chips()
    # A platform that is named must start, so a broken TPU is an error. One that is not named never loads.
    platforms = os.environ.get("JAX_PLATFORMS") or ("tpu,cpu" if chips else "cpu")
    if "tpu" in platforms:
        require_extra("tpu", "running on this machine's TPU" if chips else f"JAX_PLATFORMS={platforms}")
    if not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", platforms)
    _divide_the_cpu(ways)
    try:
        with _keeping_sigterm():
            return _choose(jax.devices(), ways)
    except BadTarget:
        raise
    except RuntimeError as error:
        what = f"this machine has {chips} TPU chips, but they cannot be used" if chips else "JAX finds no device"
        raise PrecompileError(f"{what}: {first_line(error)}") from error


def named(name: str, ways: int | None = None) -> Target:
    """A target to compile for. This sets up the whole process, which can then run nothing on a TPU."""
    wanted = None if name == "cpu" else accelerator(name)
    jax.config.update("jax_platforms", "cpu")
    if wanted is None:
        _divide_the_cpu(ways)
        return _choose(jax.devices(), ways)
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
    return _choose(topology.devices, ways)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """As it starts, libtpu puts a crash report in place of the program's handler."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _divide_the_cpu(ways: int | None) -> None:
    """Give each host its share of CPU devices, unless the user has set their number."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if ways and not chosen and not xla_bridge.backends_are_initialized():
        hosts = jax._src.distributed.global_state.num_processes
        jax.config.update("jax_num_cpu_devices", -(-ways // hosts))


def _choose(devices: Sequence[Any], ways: int | None) -> Target:
    first, hosts = devices[0], sorted({device.process_index for device in devices})
    chip = next((chip for chip in CHIPS.values() if chip.kind == first.device_kind), None)
    if first.platform == "tpu" and chip is None:
        raise PrecompileError(f"{first.device_kind} is not supported; {', '.join(CHIPS)} are")
    name = chip.slice_name(len(devices)) if chip else first.platform
    ways = ways or (len(devices) if chip or len(hosts) > 1 else 1)
    if ways > len(devices):
        raise BadTarget(f"--tensor-parallel-size is {ways}, but {name} has {_count(len(devices))}")
    if ways % len(hosts) or (chip and len(hosts) > 1 and ways < len(devices)):
        remedy = f"leave it out, or make it {len(devices)}" if chip else f"make it a multiple of {len(hosts)}"
        raise BadTarget(f"--tensor-parallel-size is {ways}, but {name} spans {len(hosts)} hosts; {remedy}")
    if ways == 1:
        preferred = jax.config.values["jax_default_device"]
        return Target(chip.slice_name(1) if chip else name, (preferred if preferred in devices else first,), chip)
    if chip:  # neighbours in the mesh are then neighbours on the links
        return Target(name, tuple(mesh_utils.create_device_mesh((len(devices),), devices)[:ways]), chip)
    each = ([device for device in devices if device.process_index == host][: ways // len(hosts)] for host in hosts)
    chosen = tuple(device for share in each for device in share)
    if len(chosen) < ways:
        raise BadTarget(f"--tensor-parallel-size is {ways}, but a host has fewer than {_count(ways // len(hosts))}")
    return Target(name, chosen, None)


def _count(devices: int) -> str:
    return f"{devices} device{'s' * (devices != 1)}"
