"""Which axes the devices split, and how a kernel runs on each device's shard."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from precompile.target import AXIS

LogicalAxes = Sequence[str | None]  # a name for each of an array's first axes

# The mesh axis that each logical axis is split over. An axis with no name, such as the residual stream's width, is
# whole on every device.
MESH_AXES: dict[str | None, str | None] = {
    None: None,
    "query_heads": AXIS,
    "kv_heads": AXIS,
    "hidden": AXIS,  # an MLP's
    "experts": AXIS,  # with expert parallelism, in place of their "hidden"
    "vocab": AXIS,
    "features": AXIS,  # the outputs of a product that stands alone, such as a patch embedding
}


def expert_axes(expert_parallel: bool) -> tuple[str | None, ...]:
    """Of a stack of experts' matrices, and of its scales. A device has whole experts, or a part of every one."""
    return ("experts",) if expert_parallel else (None, "hidden")


def partition_spec(axes: LogicalAxes) -> PartitionSpec:
    mesh_axes = [MESH_AXES[axis] for axis in axes]
    return PartitionSpec(*mesh_axes)


def per_device(mesh: Mesh, kernel: Callable[..., Any], *, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`kernel`, run by each device on its own shard."""
    if mesh.size == 1:
        return kernel
    return jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
