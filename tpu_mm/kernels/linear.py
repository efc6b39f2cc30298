"""The product of a few rows with a weight, which is most of a decode step."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from tpu_mm.kernels.attention_xla import matmul

FEW_ROWS = 128


def linear(x: jax.Array, weight: jax.Array, scales: jax.Array | None = None, *, float32: bool, tpu: bool) -> jax.Array:
    """[rows, in] and [out, in] -> [rows, out]. PyTorch could give a float32 result only by upcasting the weight.

    An int8 weight's scales, [out, 1], go onto the result, so that no scaled weight is ever made.
    """
    y = matmul("ri,oi->ro", x, weight.astype(x.dtype)) if tpu else _on_cpu(x, weight)
    return (y if scales is None else y * scales.T).astype(jnp.float32 if float32 else x.dtype)


def _on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The barriers keep XLA from undoing each form, or from pushing a later slice into the weight and copying that."""
    if len(x) == 1:  # XLA multiplies one row only in float32
        x = x.astype(jnp.float32)
    if weight.dtype != x.dtype:  # depending on `x` keeps XLA from widening every layer's weights at the start
        weight = weight.astype(x.dtype) + jnp.isnan(x[0, 0]).astype(x.dtype)
    if len(x) > FEW_ROWS or x.dtype != jnp.float32:  # a bfloat16 weight on the left would be widened
        return matmul("ri,oi->ro", x, weight)
    if len(x) == 1 and len(weight) % 2 == 0:  # a batch of products gets a faster routine, so the halves make one
        return barrier(matmul("hoi,hri->hor", weight.reshape(2, -1, weight.shape[1]), jnp.stack([x, x]))).reshape(1, -1)
    # A product's right side is repacked on every call, so the weight goes on the left.
    return barrier(matmul("oi,ir->or", weight, x.T)).T
