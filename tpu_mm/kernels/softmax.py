"""Softmax attention over keys that arrive a block at a time, so that memory does not grow with their number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

MASKED = -1e30  # finite, so that a query with no key yet makes no NaN

Block = tuple[jax.Array, jax.Array, jax.Array]  # keys and values [..., keys, dim], and which of them each query sees


def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """With a float32 result. At the default precision, a TPU multiplies float32 in bfloat16."""
    precision = "highest" if a.dtype == jnp.float32 else "default"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def blockwise_attention(
    queries: jax.Array,  # [..., queries, dim]
    block: Callable[[jax.Array], Block],
    first: jax.Array | int,
    end: jax.Array | int,
    scale: float,
    soft_cap: float | None = None,
) -> jax.Array:
    def step(index: jax.Array, carry: Block) -> Block:
        top, total, mixed = carry
        keys, values, visible = block(index)
        scores = matmul("...qd,...kd->...qk", queries, keys) * scale
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(visible, scores, MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        update = matmul("...qk,...kd->...qd", weights.astype(values.dtype), values)
        return new_top, total * fade + weights.sum(-1, keepdims=True), mixed * fade + update

    zeros = jnp.zeros(queries.shape, jnp.float32)
    _, total, mixed = jax.lax.fori_loop(first, end, step, (zeros[..., :1] + MASKED, zeros[..., :1], zeros))
    return (mixed / jnp.maximum(total, 1)).astype(queries.dtype)  # total is at least 1, unless no block ran
