"""The device to compile for: the one on this machine, or a TPU that is not here."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax._src import hardware_utils
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from precompile.errors import PrecompileError, UnknownTarget, first_line

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    name: str
    kind: str  # PJRT's device kind
    memory: int  # usable bytes a device


CHIPS = (
    Chip("v4", "TPU v4", int(30.75 * GIB)),
    Chip("v5e", "TPU v5 lite", int(15.75 * GIB)),
    Chip("v5p", "TPU v5", 95 * GIB),
    Chip("v6e", "TPU v6 lite", int(31.25 * GIB)),
    Chip("tpu7x", "TPU7x", int(94.75 * GIB)),
)

# Cloud TPU's accelerator name -> libtpu's topology
TOPOLOGIES = {"v5e-1": "v5e:1x1", "v5litepod-1": "v5e:1x1", "v6e-1": "v6e:1x1"}


@dataclass(frozen=True)
class Target:
    device: Any  # jax.Device
    chip: Chip | None  # None off a TPU

    @property
    def name(self) -> str:
        return f"{self.chip.name}-1" if self.chip else self.device.platform

    @cached_property
    def sharding(self) -> NamedSharding:
        return NamedSharding(Mesh(np.array([self.device]), ("model",)), PartitionSpec())


def attached() -> Target:
    """This machine's TPU, or its CPU if it has none. JAX_PLATFORMS overrides the choice."""
    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    if not os.environ.get("JAX_PLATFORMS"):
        # A platform that is named must start, so a broken TPU is an error. One that is not named never loads.
        jax.config.update("jax_platforms", "tpu,cpu" if chips else "cpu")
    try:
        return _target(jax.local_devices()[0])
    except RuntimeError as error:
        what = f"this machine has {chips} TPU chips, but they cannot be used" if chips else "JAX finds no device"
        raise PrecompileError(f"{what}: {first_line(error)}") from error


def named(name: str) -> Target:
    """A target to compile for. This sets up the whole process, which can then run nothing on a TPU."""
    if name != "cpu" and name not in TOPOLOGIES:
        raise UnknownTarget(f"unknown target {name!r}; the targets are cpu, {', '.join(TOPOLOGIES)}")
    jax.config.update("jax_platforms", "cpu")
    if name == "cpu":
        return _target(jax.local_devices()[0])
    # Without these, libtpu asks the cloud's metadata server about a TPU that is not there.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")
    barrier = "--xla_tpu_use_enhanced_launch_barrier"  # JAX turns this on where there is a TPU
    if barrier not in (flags := os.environ.get("LIBTPU_INIT_ARGS", "")):
        os.environ["LIBTPU_INIT_ARGS"] = f"{flags} {barrier}=true"
    try:
        topology = topologies.get_topology_desc(TOPOLOGIES[name], "tpu", chips_per_host_bounds=(1, 1, 1))
    except RuntimeError as error:
        raise PrecompileError(f"cannot start the TPU compiler: {first_line(error)}") from error
    return _target(topology.devices[0])


def _target(device: Any) -> Target:
    chip = next((chip for chip in CHIPS if chip.kind == device.device_kind), None)
    if device.platform == "tpu" and chip is None:
        raise PrecompileError(f"{device.device_kind} is not supported; {', '.join(c.name for c in CHIPS)} are")
    return Target(device, chip)
