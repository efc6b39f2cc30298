"""The memory plan: what one device holds. It needs no weight and no compile."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import jax

from precompile.accelerators import GIB
from precompile.build import Report
from precompile.errors import first_line
from precompile.target import Target
from tpu_mm.errors import OptionError
from tpu_mm.models.contract import Model
from tpu_mm.runner.layout import Layout
from tpu_mm.runner.shapes import Shapes
from tpu_mm.runner.state import state_shapes

REMEDY = "lower --num-gpu-blocks-override, --gpu-memory-utilization, --encoder-cache-size or --max-num-seqs"


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes."""

    weights: int
    kv_pages: int
    embedding_pool: int
    sampler: int
    temporaries: int  # of the graph that needs most

    @property
    def total(self) -> int:
        return sum(astuple(self))


def plan_memory(model: Model, layout: Layout, shapes: Shapes) -> MemoryPlan:
    state = state_shapes(model, shapes)
    return MemoryPlan(
        weights=layout.bytes_per_device(shapes.dtype),
        kv_pages=_bytes(state.pages) // layout.ways,
        embedding_pool=_bytes(state.pool),
        sampler=_bytes(state.slots),
        temporaries=_temporaries(model, layout, shapes),
    )


def account(model: Model, layout: Layout, shapes: Shapes, target: Target, reports: Sequence[Report]) -> dict[str, int]:
    """The plan with the compiler's figures, its total, and what a device has."""
    plan = replace(plan_memory(model, layout, shapes), temporaries=max(each.temporary_bytes for each in reports))
    code = sum(each.code_bytes for each in reports)
    return asdict(plan) | {"code": code, "total": plan.total + code, "capacity": capacity(target)}


def capacity(target: Target) -> int:
    """Of one device. Off a TPU, the host's devices share its memory."""
    if target.chip:
        return target.chip.memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * target.hosts // len(target.devices)


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OptionError(f"the device is out of memory ({first_line(error)}); {REMEDY}") from error


def _temporaries(model: Model, layout: Layout, shapes: Shapes) -> int:
    """An allowance above the compiler's figure, which is known only after the shapes are fixed.

    A layer holds a few copies of its input and of its widest product, and the sampler a few of the logits.
    """

    def row(of_decoder: bool) -> int:
        layers = [(name, recipe) for name, recipe in layout.recipes.items() if ".layers." in name and recipe.matrix]
        sides = [layout.share(recipe) for name, recipe in layers if name.startswith("decoder.") == of_decoder]
        return max((3 * outputs + 4 * inputs for outputs, inputs in sides), default=0)

    patches = [model.graph_inputs(name).patches(buckets[-1]) for name, buckets in shapes.encoder_buckets.items()]
    values = shapes.token_buckets[-1] * row(True), max(patches, default=0) * row(False)
    return 4 * max(*values, 8 * shapes.slots * model.decoder.vocab)


def _bytes(arrays: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def gib(count: float) -> str:
    return f"{count / GIB:.2f}"
