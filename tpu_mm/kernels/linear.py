"""The product of a few rows with a weight, which is most of a decode step."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from tpu_mm.kernels.softmax import matmul

FEW_ROWS = range(2, 65)


def linear(x: jax.Array, weight: jax.Array, scales: jax.Array | None = None, *, float32: bool, tpu: bool) -> jax.Array:
    """[rows, in] and [out, in] -> [rows, out]. PyTorch could give a float32 result only by upcasting the weight.

    An int8 weight's scales, [out, 1], go onto the result, so that no scaled weight is ever made.
    """
    if scales is not None:
        weight = weight.astype(x.dtype) if tpu else _widened(weight, x)
    if tpu or len(x) not in FEW_ROWS:
        y = matmul("ri,oi->ro", x, weight)
        # On a CPU, XLA would push a later slice of the result into the weight, and copy that.
        y = y if tpu or len(x) > 1 else barrier(y)
    else:
        # XLA's CPU device repacks a product's right side on every call, so the weight goes on the left. That takes
        # about half the time for 4 to 16 rows. Without the barrier, XLA swaps the sides back.
        y = barrier(matmul("oi,ir->or", weight, x.T)).T
    return (y if scales is None else y * scales.T).astype(jnp.float32 if float32 else x.dtype)


def _widened(weight: jax.Array, x: jax.Array) -> jax.Array:
    """A CPU's products take no int8. Depending on `x` keeps XLA from widening every layer's weights at the start."""
    return weight.astype(x.dtype) + jnp.isnan(x[0, 0]).astype(x.dtype)
