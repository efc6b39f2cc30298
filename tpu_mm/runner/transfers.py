"""A record of small arrays as one int32 array. Each transfer costs the host far more than these arrays' bytes do."""

from itertools import accumulate
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tpu_mm.records.plan import Sampled

Record = TypeVar("Record", bound=tuple[Any, ...])


class Packing(Generic[Record]):
    """The fields lie one after the other, along the last axis. Each has 4-byte values, or is None."""

    def __init__(self, like: Record, rows: tuple[int, ...] = ()) -> None:
        """`rows` is a first axis that all the fields share, and that the packed array keeps."""
        self._like = like
        parts = [each.view(np.int32).reshape(*rows, -1) for each in like if each is not None]
        self.usual = np.concatenate(parts, axis=-1)  # `like`, packed
        ends = list(accumulate(part.shape[-1] for part in parts))
        self._spans = dict(zip((n for n, each in enumerate(like) if each is not None), map(slice, [0, *ends], ends)))

    def fields(self, packed: Any) -> Record:
        """On the host, they are views of it."""
        fields = list(self._like)
        for number, span in self._spans.items():
            fields[number] = packed[..., span].view(fields[number].dtype).reshape(fields[number].shape)
        return type(self._like)(*fields)


def pack_sampled(sampled: Sampled) -> jax.Array:
    """In a graph."""
    return jnp.hstack([jax.lax.bitcast_convert_type(each, jnp.int32).reshape(len(each), -1) for each in sampled])


def unpack_sampled(table: np.ndarray) -> Sampled:
    """On the host."""
    reals, middle = table.view(np.float32), (table.shape[1] + 3) // 2
    return Sampled(table[:, 0], reals[:, 1], table[:, 2], table[:, 3:middle], reals[:, middle:])
