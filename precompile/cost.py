"""Estimates of a graph's work, and of the time that it takes."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.stages import Compiled, Lowered

from precompile.target import Chip

UNKNOWN_CYCLES = 2**62  # where it has no figure, the compiler writes the largest integer


class Work(NamedTuple):
    """The matrix products outside Pallas kernels, which leaves out attention. A loop's body counts once."""

    flops: int
    weight_bytes: int  # of the products' right operands, in the dtype that they are stored in

    def roofline_seconds(self, chip: Chip) -> float:
        return max(self.flops / chip.flops_per_second, self.weight_bytes / chip.bytes_per_second)


def work_of(lowered: Lowered) -> Work:
    matmuls = [op for op in operations(lowered) if op.name == "stablehlo.dot_general"]
    return Work(flops=sum(map(_flops, matmuls)), weight_bytes=sum(map(_weight_bytes, matmuls)))


def operations(lowered: Lowered) -> Iterator[Any]:
    """Every operation, as often as it is called. Those that are sharded by hand have one device's shapes."""
    module: Any = lowered.compiler_ir()
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations}

    def within(parent: Any) -> Iterator[Any]:
        for op in _children(parent):
            yield op
            if op.name == "func.call":
                yield from within(functions[op.attributes["callee"].value])
            else:
                yield from within(op)

    return within(functions["main"])


def step_seconds(executable: Compiled, chip: Chip) -> float:
    """The longer of computing and of reading the arguments once, since prefetches overlap the two.

    The compiler counts no cycles for Pallas kernels or collectives, and a loop's body only once.
    """
    counts = map(int, re.findall(r'"estimated_cycles":"(\d+)"', executable.as_text() or ""))
    num_cycles = sum(count for count in counts if count < UNKNOWN_CYCLES)
    compute_seconds = num_cycles * chip.flops_per_cycle / chip.flops_per_second

    # An array that is updated in place is only touched in part, so it is left out.
    memory: Any = executable.memory_analysis()
    bytes_read = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    bytes_written = memory.output_size_in_bytes - memory.alias_size_in_bytes
    memory_seconds = (bytes_read + bytes_written) / chip.bytes_per_second
    return max(compute_seconds, memory_seconds)


def _children(parent: Any) -> Iterator[Any]:
    for region in parent.regions:
        for block in region:
            for child in block:
                yield child.operation


def _flops(matmul: Any) -> int:
    dimensions = str(matmul.attributes["dot_dimension_numbers"])
    contracting = re.search(r"lhs_contracting_dimensions = \[(.*?)\]", dimensions)
    axes = contracting[1].split(",") if contracting else []
    left_shape = matmul.operands[0].type.shape
    depth = math.prod(left_shape[int(axis)] for axis in axes)
    return 2 * depth * math.prod(matmul.result.type.shape)


def _weight_bytes(matmul: Any) -> int:
    weight = matmul.operands[1]
    while getattr(weight.owner, "name", "") == "stablehlo.convert":  # back to the dtype that it is stored in
        weight = weight.owner.operands[0]
    return math.prod(weight.type.shape) * weight.type.element_type.width // 8
