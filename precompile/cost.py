"""Estimates of a graph's work, and of the time that it takes."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.stages import Compiled, Lowered

from precompile.target import Chip


class Work(NamedTuple):
    """Of the products outside Pallas kernels, which leaves out attention. A loop's count once."""

    flops: int
    weight_bytes: int  # their right sides, in the type that they are stored in

    def roofline_seconds(self, chip: Chip) -> float:
        return max(self.flops / chip.flops_per_second, self.weight_bytes / chip.bytes_per_second)


def work_of(lowered: Lowered) -> Work:
    flops = size = 0
    for op in operations(lowered):
        if op.name == "stablehlo.dot_general":
            left, right = op.operands
            summed = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", str(op.attributes["dot_dimension_numbers"]))
            depth = math.prod(left.type.shape[int(axis)] for axis in (summed[1].split(",") if summed else ()))
            flops += 2 * depth * math.prod(op.result.type.shape)
            while getattr(right.owner, "name", "") == "stablehlo.convert":
                right = right.owner.operands[0]
            size += math.prod(right.type.shape) * right.type.element_type.width // 8
    return Work(flops, size)


def operations(lowered: Lowered) -> Iterator[Any]:
    """Every one, as often as it is called. Those that are split by hand have one device's shapes."""
    module: Any = lowered.compiler_ir()
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}

    def within(parent: Any) -> Iterator[Any]:
        for op in (each.operation for region in parent.regions for block in region for each in block):
            yield op
            yield from within(functions[op.attributes["callee"].value] if op.name == "func.call" else op)

    return within(functions["main"])


UNKNOWN = 2**62  # where it has no figure, the compiler writes the largest integer


def step_seconds(executable: Compiled, chip: Chip) -> float:
    """The longer of computing and of reading the arguments once, since prefetches overlap the two.

    The compiler counts no cycles for Pallas kernels or collectives, and a loop's only once.
    """
    counts = map(int, re.findall(r'"estimated_cycles":"(\d+)"', executable.as_text() or ""))
    cycles = sum(count for count in counts if count < UNKNOWN)
    memory: Any = executable.memory_analysis()
    read = memory.argument_size_in_bytes - memory.alias_size_in_bytes  # what is updated in place is touched in part
    written = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return max(cycles * chip.flops_per_cycle / chip.flops_per_second, (read + written) / chip.bytes_per_second)
