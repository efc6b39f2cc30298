"""The types that KV pages are held in."""

from typing import Any

import jax
import jax.numpy as jnp

FP8, FP8_LARGEST = jnp.dtype(jnp.float8_e4m3fn), 448
# To write one narrow float, XLA's CPU device would widen the whole cache. So there, integers hold their bits.
AS_BITS = {FP8.name: "int8", "bfloat16": "int16"}
MEANT = {bits: name for name, bits in AS_BITS.items()}


def page_dtype(dtype: str, fp8: bool, tpu: bool) -> str:
    name = FP8.name if fp8 else dtype
    return name if tpu else AS_BITS.get(name, name)


def to_stored(values: jax.Array, held: Any) -> jax.Array:
    meant = MEANT.get(held.name, held.name)
    if meant == FP8.name:  # it has no infinity, so a larger value would become NaN
        values = jnp.clip(values, -FP8_LARGEST, FP8_LARGEST)
    return values.astype(meant).view(held)


def from_stored(stored: jax.Array, dtype: Any) -> jax.Array:
    return stored.view(MEANT.get(stored.dtype.name, stored.dtype)).astype(dtype)
