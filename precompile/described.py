"""A TPU slice that is known from its table alone. With no libtpu, graphs lower for it but do not compile."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from precompile.target import AXIS, Accelerator, Target, _select_devices, named, slice_or_part


@dataclass(frozen=True)
class DescribedDevice:
    """The attributes of a TPU's jax.Device that choosing a target reads."""

    id: int
    process_index: int
    device_kind: str
    coords: tuple[int, ...]
    core_on_chip: int
    platform: str = "tpu"


class DescribedTarget(Target):
    @cached_property
    def mesh(self) -> Any:
        """JAX lowers for a mesh that has no devices, and Pallas takes the chip's limits from its kind."""
        assert self.chip
        device = AbstractDevice(self.chip.kind, self.chip.num_cores // self.chip.num_devices, self.platform)
        return AbstractMesh((len(self.devices),), (AXIS,), abstract_device=device)


def described(
    name: str, tp_size: int | None = None, num_chips: int | None = None, *, num_hosts: int | None = None
) -> Target:
    """It takes and refuses what `named` does. After this the process can run nothing on a TPU."""
    if name == "cpu":
        return named(name, tp_size, num_hosts=num_hosts)
    devices = _devices_of(slice_or_part(name, num_chips, num_hosts))
    jax.config.update("jax_platforms", "cpu")
    selected = _select_devices(devices, tp_size)
    return DescribedTarget(selected.name, selected.devices, selected.chip)


def _devices_of(wanted: Accelerator) -> list[DescribedDevice]:
    """Each host has its number of them. Which ones it has changes no shape."""
    three_axes = (*wanted.grid, 1)[:3]
    chip_places = itertools.product(*map(range, three_axes))
    device_places = itertools.product(chip_places, range(wanted.chip.num_devices))
    devices_per_host = wanted.devices // wanted.hosts
    return [
        DescribedDevice(
            id=index,
            process_index=index // devices_per_host,
            device_kind=wanted.chip.kind,
            coords=coords,
            core_on_chip=core,
        )
        for index, (coords, core) in enumerate(device_places)
    ]
