"""Bidirectional attention for towers, on any XLA device. Memory grows linearly with the patches."""

import math

import jax
import jax.numpy as jnp

from tpu_mm.kernels.softmax import Block, blockwise_attention, matmul

BLOCK = 256


def tile_attention(q: jax.Array, k: jax.Array, v: jax.Array, *, scale: float) -> jax.Array:
    """Each of [tiles, patches, heads, dim] attends within its tile."""

    def attend(operands: Block) -> jax.Array:
        queries, keys, values = operands
        scores = matmul("...qd,...kd->...qk", queries, keys) * (scale if narrow else 1)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        mixed = matmul("...qk,...kd->...qd", weights.astype(values.dtype), values)
        return (mixed / weights.sum(-1, keepdims=True)).astype(values.dtype)

    tiles, patches, heads, dim = q.shape
    if not (narrow := q.dtype != jnp.float32):  # there are fewer queries than scores, but bfloat16 would round them
        q = q * scale
    # A head at a time, so that the scores stay in a CPU's cache.
    mixed = jax.lax.map(attend, tuple(x.swapaxes(1, 2).reshape(-1, patches, dim) for x in (q, k, v)))
    return mixed.reshape(tiles, heads, patches, dim).swapaxes(1, 2)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, scale: float) -> jax.Array:
    """Each of [1, patches, heads, dim] attends within its segment. A segment's patches lie together."""
    _, patches, heads, dim = q.shape
    size = math.gcd(patches, BLOCK)
    queries, keys, values = (x.reshape(-1, size, heads, dim).swapaxes(1, 2) for x in (q, k, v))
    segments = segments.reshape(-1, size)
    lowest, highest = segments.min(1), segments.max(1)

    def attend(own: jax.Array) -> jax.Array:
        def block(other: jax.Array) -> Block:
            return keys[other], values[other], segments[own][:, None] == segments[other]

        near = (lowest <= highest[own]) & (highest >= lowest[own])
        return blockwise_attention(queries[own], block, near.argmax(), len(near) - near[::-1].argmax(), scale)

    return jax.lax.map(attend, jnp.arange(len(queries))).swapaxes(1, 2).reshape(q.shape)
