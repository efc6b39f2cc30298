"""How long a compiled graph would take on a TPU, by the compiler's account."""

import re
from typing import Any

from jax.stages import Compiled

from precompile.accelerators import Chip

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
