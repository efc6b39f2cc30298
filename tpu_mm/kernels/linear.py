"""The product of a few rows with a weight, which is most of a decode step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from tpu_mm.kernels.attention_xla import matmul

FEW_ROWS = 128  # up to this many, a CPU's product is faster with the weight on the left

LinearKernel = Callable[[jax.Array, jax.Array], jax.Array]  # [rows, in] and [out, in] -> [rows, out] in float32


def linear(
    x: jax.Array, weight: jax.Array, scales: jax.Array | None = None, *, kernel: LinearKernel, float32: bool
) -> jax.Array:
    """[rows, in] and [out, in] -> [rows, out]. PyTorch could give a float32 result only by upcasting the weight.

    An int8 weight's scales, [out, 1], are applied to the result, so that no scaled weight is ever made.
    """
    output = kernel(x, weight)
    if scales is not None:
        output = output * scales.T
    return output.astype(jnp.float32 if float32 else x.dtype)


def tpu_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return matmul("ri,oi->ro", x, weight.astype(x.dtype))


def cpu_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The barriers keep XLA from undoing each form, or from pushing a later slice into the weight and copying that."""
    num_rows = len(x)
    num_outputs, num_inputs = weight.shape
    if num_rows == 1:  # XLA multiplies one row only in float32
        x = x.astype(jnp.float32)
    if weight.dtype != x.dtype:  # depending on `x` keeps XLA from widening every layer's weights at the start
        weight = weight.astype(x.dtype) + _zero_that_depends_on(x[0, 0])
    if num_rows > FEW_ROWS or x.dtype != jnp.float32:  # a bfloat16 weight on the left would be widened
        return matmul("ri,oi->ro", x, weight)
    if num_rows == 1 and num_outputs % 2 == 0:  # a batch of products gets a faster routine, so the halves make one
        halves = weight.reshape(2, -1, num_inputs)
        return barrier(matmul("hoi,hri->hor", halves, jnp.stack([x, x]))).reshape(1, -1)
    # A product's right side is repacked on every call, so the weight goes on the left.
    return barrier(matmul("oi,ir->or", weight, x.T)).T


def _zero_that_depends_on(value: jax.Array) -> jax.Array:
    """It must be 0 even for NaN and infinity, or one request's row would change the product of every other."""
    return (jnp.isnan(value) & (value > 0)).astype(value.dtype)
