"""The product of a few rows with a weight, which is most of a decode step."""

import jax
import jax.numpy as jnp

from tpu_mm.kernels.softmax import matmul

FEW_ROWS = range(2, 65)


def linear(x: jax.Array, weight: jax.Array, *, float32: bool, tpu: bool) -> jax.Array:
    """[rows, in] and [out, in] -> [rows, out]. PyTorch could give a float32 result only by upcasting the weight."""
    if tpu or len(x) not in FEW_ROWS:
        y = matmul("ri,oi->ro", x, weight)
    else:
        # XLA's CPU device repacks a product's right side on every call, so the weight goes on the left. That takes
        # about half the time for 4 to 16 rows. Without the barrier, XLA swaps the sides back.
        y = jax.lax.optimization_barrier(matmul("oi,ir->or", weight, x.T)).T
    return y.astype(jnp.float32 if float32 else x.dtype)
