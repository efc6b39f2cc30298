"""Which kernel runs for each marker, and how arrays are split over the devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from precompile.graph import Kernels
from precompile.target import AXIS
from tpu_mm.kernels.attention_pallas import flash_attention
from tpu_mm.kernels.attention_xla import packed_attention, tile_attention
from tpu_mm.kernels.linear import linear
from tpu_mm.kernels.paged_attention import PAGE_AXES, paged_attention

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


def kernels(mesh: Mesh, tpu: bool) -> Kernels:
    def paged(*operands: jax.Array, **options: Any) -> Any:
        queries, keys = (None, "query_heads"), (None, "kv_heads")
        axes = [queries, keys, keys, PAGE_AXES, *[()] * (len(operands) - 4)]
        return per_device(mesh, partial(paged_attention, tpu=tpu, **options), axes, queries, PAGE_AXES)(*operands)

    def tower(*operands: jax.Array, scale: float) -> jax.Array:
        """Queries, keys and values; then the segment ids, if the patches are packed."""
        kernel: Any = flash_attention if tpu else packed_attention if len(operands) > 3 else tile_attention
        queries, keys = (None, None, "query_heads"), (None, None, "kv_heads")
        axes = [queries, keys, keys, ()][: len(operands)]
        return per_device(mesh, partial(kernel, scale=scale), axes, queries)(*operands)

    def product(x: jax.Array, *weight: jax.Array, axes: Axes, whole: int | None, float32: bool) -> jax.Array:
        """The matrix, and its scales if it has any. With `whole`, every device gets the outputs, less the padding."""
        outputs, inputs = axes

        def share(x: jax.Array, *weight: jax.Array) -> jax.Array:
            y = linear(x, *weight, float32=float32, tpu=tpu)
            if mesh.size > 1 and (over := MESH_AXES[inputs]):
                y = jax.lax.psum(y, over)
            if mesh.size > 1 and whole and (over := MESH_AXES[outputs]):
                y = jax.lax.all_gather(y, over, axis=1, tiled=True)
            return y[:, :whole]

        operands = [(None, inputs), *[axes] * len(weight)]
        return per_device(mesh, share, operands, (None, None if whole else outputs))(x, *weight)

    return {
        "paged_attention": paged,
        "tower_attention": tower,
        "linear": product,
        "barrier": jax.lax.optimization_barrier,
    }
