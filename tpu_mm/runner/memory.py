"""Says which options to lower when the device's state does not fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from precompile.errors import first_line
from precompile.target import GIB, Target
from tpu_mm.errors import OptionError
from tpu_mm.models.contract import Model
from tpu_mm.runner.graphs import state_shapes
from tpu_mm.runner.shapes import Shapes

REMEDY = "lower --num-gpu-blocks-override, --gpu-memory-utilization, --encoder-cache-size or --max-num-seqs"


@contextmanager
def fitting_in_memory(model: Model, shapes: Shapes, target: Target) -> Iterator[None]:
    """Around an engine's start. A CPU is checked first, since the system may kill the process without a word."""
    state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state_shapes(model, shapes)))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if target.device.platform == "cpu" and state > installed:
        raise OptionError(
            f"the KV cache, embedding pool and sampler take {state / GIB:.1f} GiB, "
            f"and this machine has {installed / GIB:.1f} GiB; {REMEDY}"
        )
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OptionError(f"the device is out of memory ({first_line(error)}); {REMEDY}") from error
