"""The interpreter shows the faults that a TPU would hide or hit only now and then."""

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_mm.kernels.interpreter import interpreted

pytestmark = pytest.mark.features
X = np.ones((8, 128), np.float32)


def copy_through_buffer(x, *, copies, waits_first):
    def kernel(x_ref, output_ref, buffer, semaphore):
        copy = pltpu.make_async_copy(x_ref, buffer, semaphore)
        if copies:
            copy.start()
        if copies and waits_first:
            copy.wait()
        output_ref[...] = buffer[...]
        if copies and not waits_first:
            copy.wait()

    scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, result, in_specs=[pl.BlockSpec(memory_space=pl.ANY)], scratch_shapes=scratch)(x)


def run(**options):
    return np.asarray(jax.jit(lambda x: interpreted(copy_through_buffer)(x, **options))(X))


def test_unwritten_memory_is_nan_and_a_race_is_an_error_that_the_next_kernel_survives():
    assert np.isnan(run(copies=False, waits_first=False)).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="found a race"):
        run(copies=True, waits_first=False)
    np.testing.assert_array_equal(run(copies=True, waits_first=True), X)
