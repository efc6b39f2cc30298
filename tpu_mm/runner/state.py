"""What lives on the devices between steps, beside the weights. The graphs update it in place."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

from tpu_mm.kernels.sampling import SlotState
from tpu_mm.models.contract import Model
from tpu_mm.runner.shapes import Shapes


class State(NamedTuple):
    pages: Any  # a list, with an array for each layer. The devices split these by KV head, and each has all the rest
    pool: Any  # [rows, row width], or None for text alone
    slots: Any


def state_shapes(model: Model, shapes: Shapes) -> State:
    dtype, table = jnp.dtype(shapes.dtype), (shapes.slots, 1 if model.labels else model.decoder.vocab)
    return State(
        pages=[Spec((shapes.kv_pages, *shapes.page), jnp.dtype(shapes.page_dtype)) for _ in model.decoder.layers],
        pool=Spec((shapes.pool_rows, model.row_width), dtype) if shapes.pool_rows else None,
        slots=SlotState(Spec(table[:1], jnp.int32), Spec(table, jnp.int32), Spec(table, jnp.float32)),
    )
