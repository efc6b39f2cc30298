"""Cloud TPU's accelerator names, and the chips, hosts and links that each one stands for."""

import itertools
import math
import re
from dataclasses import dataclass

from precompile.errors import BadTarget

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
