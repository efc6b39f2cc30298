"""Runs a TPU's Pallas kernels on the CPU, in Pallas's TPU interpreter.

Memory that a kernel has not written reads as NaN, and a race between its copies and its loads is an error.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cache, partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import xla_bridge
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as stock

from tpu_mm.errors import OptionError

THREADS_VARIABLE = "PJRT_NPROC"  # the CPU client has this many threads, or one for each device if that is more
PARAMS = pltpu.InterpretParams(uninitialized_memory="nan", detect_races=True)

_lock = threading.Lock()  # the interpreter's memory is global, so the devices take turns


class KernelRace(RuntimeError):
    pass


def reserve_threads(num_devices: int) -> None:
    """Call it before JAX starts. A device that calls the host holds a thread of the CPU client, and needs another."""
    if num_devices == 1:  # its graphs run on the caller's thread
        return
    num_needed = 2 * num_devices
    num_threads = int(os.environ.get(THREADS_VARIABLE) or len(os.sched_getaffinity(0)))
    if not xla_bridge.backends_are_initialized():
        os.environ[THREADS_VARIABLE] = str(max(num_threads, num_needed))
    elif max(num_threads, jax.local_device_count()) < num_needed:
        raise OptionError(
            f"--kernels interpret needs {num_needed} threads for {num_devices} devices, and JAX has started with "
            f"fewer; set {THREADS_VARIABLE}={num_needed} before it does"
        )


def interpreted(kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`kernel`, as a call from the graph to the host. Its result must have the shape and type of its first operand.

    Each shape compiles on its first call, and every layer and graph then shares it.
    """

    def call_host(*operands: Any, **keywords: Any) -> jax.Array:
        arrays = {name: value for name, value in keywords.items() if isinstance(value, jax.Array)}
        options = tuple((name, value) for name, value in keywords.items() if name not in arrays)
        result = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
        return jax.pure_callback(partial(_interpret, kernel, options), result, operands, arrays)

    return call_host


def run_alone(executable: Callable[..., Any], *args: Any) -> Any:
    """Call a graph that has interpreted kernels, and wait. They would deadlock behind work that is queued after it.

    They compile as they run, so the call has a context of its own, with no compile guard.
    """
    return jax.block_until_ready(Context().run(executable, *args))


def _interpret(
    kernel: Callable[..., jax.Array], options: tuple[tuple[str, Any], ...], operands: Any, arrays: Any
) -> np.ndarray:
    operands, arrays = jax.tree.map(np.asarray, (operands, arrays))
    with _lock, _stock_kernel_adapted(), pltpu.force_tpu_interpret_mode(PARAMS):
        pltpu.reset_tpu_interpret_mode_state()  # a kernel that failed has left its own
        output = np.asarray(_jitted(kernel, options)(*operands, **arrays))
        jax.effects_barrier()
        races = interpret_pallas_call.races
    if races and races.races_found:
        raise KernelRace("the interpreter found a race in a kernel, and has printed where")
    return output


@cache
def _jitted(kernel: Callable[..., jax.Array], options: tuple[tuple[str, Any], ...]) -> Callable[..., jax.Array]:
    return jax.jit(partial(kernel, **dict(options)))


@contextmanager
def _stock_kernel_adapted() -> Iterator[None]:
    """JAX's paged kernel does two things that the interpreter lacks. Its loops, copies and semaphores stay as they are.

    It reshapes and bitcasts a reference to its pages, so here it gets their values. And it stores under a mask into
    part of a buffer, which the interpreter takes for a store out of bounds.
    """
    wait = stock.MultiPageAsyncCopyDescriptor.wait

    def wait_and_load(copies: Any) -> _PageValues:
        return _PageValues(wait(copies)[...])

    def store_where(ref: Any, values: jax.Array, *, mask: jax.Array) -> None:
        ref[...] = jnp.where(mask, values, ref[...])

    with (
        mock.patch.object(stock.MultiPageAsyncCopyDescriptor, "wait", wait_and_load),
        mock.patch.object(pltpu, "store", store_where),
    ):
        yield


class _PageValues:
    """A block of pages, with the methods of a reference that JAX's kernel calls."""

    def __init__(self, values: jax.Array) -> None:
        self.values = values
        self.dtype = values.dtype

    def __getitem__(self, index: Any) -> jax.Array:
        return self.values[index]

    def reshape(self, *shape: int) -> "_PageValues":
        return _PageValues(self.values.reshape(shape))

    def bitcast(self, word_dtype: Any) -> jax.Array:
        """As on a TPU, a word holds one column of several rows in a run."""
        return pltpu.bitcast(self.values, word_dtype)
