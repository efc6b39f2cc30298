"""How keys and values are laid out in KV pages, and the types that they are stored in."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

LANES = 128  # the width of a TPU's vector registers
PAGE_AXES = (None, None, "kv_heads")  # the devices split the pages by KV head

FP8 = jnp.dtype(jnp.float8_e4m3fn)
FP8_MAX = 448
INTEGER_FOR_FLOAT = {FP8.name: "int8", "bfloat16": "int16"}
FLOAT_FOR_INTEGER = {integer: name for name, integer in INTEGER_FOR_FLOAT.items()}


@dataclass(frozen=True)
class PageLayout:
    """The layout for the XLA kernel, which takes any shape. Keys and values alternate along the axis of heads."""

    max_page_table_entries: ClassVar[int | None] = None

    def page_shape(self, *, page_size: int, num_kv_heads: int, head_dim: int, bidirectional: bool) -> tuple[int, ...]:
        return page_size, 2 * num_kv_heads, head_dim

    def page_dtype(self, dtype: str, fp8: bool) -> str:
        """To write one narrow float, XLA's CPU device would widen the whole cache. So integers hold their bits."""
        name = FP8.name if fp8 else dtype
        return INTEGER_FOR_FLOAT.get(name, name)

    def padded_kv_heads(self, num_kv_heads: int) -> int:
        """How many KV heads a device must hold for the kernel to take `num_kv_heads` of them."""
        return num_kv_heads

    def fp8_kv_heads(self, num_kv_heads: int, page_shape: tuple[int, ...]) -> int:
        """The same, for pages in fp8."""
        return num_kv_heads


@dataclass(frozen=True)
class PallasPageLayout(PageLayout):
    """The layout for the TPU's kernels, which want head_dim in multiples of the lanes."""

    max_page_table_entries: ClassVar[int | None] = 2**17  # the kernels keep the table in 512 KiB of scalar memory

    def page_shape(self, *, page_size: int, num_kv_heads: int, head_dim: int, bidirectional: bool) -> tuple[int, ...]:
        """JAX's kernel is causal, and loads no head wider than the lanes. Ours takes the rest, in token rows."""
        padded_dim = round_up(head_dim, LANES)
        if padded_dim > LANES or bidirectional:
            return page_size, 2 * num_kv_heads * padded_dim
        return page_size, 2 * num_kv_heads, padded_dim

    def page_dtype(self, dtype: str, fp8: bool) -> str:
        return FP8.name if fp8 else dtype

    def padded_kv_heads(self, num_kv_heads: int) -> int:
        """JAX's kernel wants 1, 2 or 4 KV heads on a device, or a multiple of 8."""
        for count in (1, 2, 4):
            if num_kv_heads <= count:
                return count
        return round_up(num_kv_heads, 8)

    def fp8_kv_heads(self, num_kv_heads: int, page_shape: tuple[int, ...]) -> int:
        """In fp8 a word holds two heads, so JAX's kernel wants 2, 4 or 8 of them, or a multiple of 16."""
        if has_token_rows(page_shape):
            return num_kv_heads
        for count in (2, 4, 8):
            if num_kv_heads <= count:
                return count
        return round_up(num_kv_heads, 16)


def has_token_rows(page_shape: tuple[int, ...]) -> bool:
    """Whether all of a token's keys and values lie in one row of its page, as our Pallas kernel reads them."""
    return len(page_shape) == 2


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def to_stored(values: jax.Array, page_dtype: Any) -> jax.Array:
    float_dtype = FLOAT_FOR_INTEGER.get(page_dtype.name, page_dtype.name)
    if float_dtype == FP8.name:  # it has no infinity, so a larger value would become NaN
        values = jnp.clip(values, -FP8_MAX, FP8_MAX)
    return values.astype(float_dtype).view(page_dtype)


def from_stored(stored: jax.Array, dtype: Any) -> jax.Array:
    float_dtype = FLOAT_FOR_INTEGER.get(stored.dtype.name, stored.dtype)
    return stored.view(float_dtype).astype(dtype)
