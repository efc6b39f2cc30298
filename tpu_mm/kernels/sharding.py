"""Tensor parallelism: the one table from a model's logical axes to the mesh, and running a kernel on each share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from precompile.target import AXIS

# An axis that has no name, such as the residual stream's width, is whole on every device.
MESH_AXES: dict[str | None, str | None] = {
    None: None,
    "query_heads": AXIS,
    "kv_heads": AXIS,
    "hidden": AXIS,  # an MLP's
    "vocab": AXIS,
    "features": AXIS,  # the outputs of a product that stands alone, such as a patch embedding
}

Axes = Sequence[str | None]


def spec(axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(MESH_AXES[axis] for axis in axes))


def per_device(mesh: Mesh, kernel: Callable[..., Any], operands: Sequence[Axes], *results: Axes) -> Callable[..., Any]:
    if mesh.size == 1:
        return kernel
    outputs = tuple(map(spec, results)) if len(results) > 1 else spec(results[0])
    return jax.shard_map(kernel, mesh=mesh, in_specs=tuple(map(spec, operands)), out_specs=outputs, check_vma=False)
