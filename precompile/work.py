"""What a graph asks of one device before the compiler has touched it, and the least time that a chip needs for that."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.stages import Lowered

from precompile.accelerators import Chip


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
