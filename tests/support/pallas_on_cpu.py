"""Gives the CPU a TPU's layouts, and kernels that must pass the check."""

from dataclasses import replace

from tpu_mm.kernels.backend import INTERPRETER, TPU, XLA_KERNELS


def has_the_wrong_scale(q, pages, metadata, *, sm_scale, **options):
    return XLA_KERNELS.paged(q, pages, metadata, sm_scale=1.2 * sm_scale, **options)


def ignores_windows(q, k, v, segments=None, *, scale, window=None):
    return XLA_KERNELS.tower(q, k, v, None if window else segments, scale=scale)


KERNELS = {
    "sound": {},
    "wrong decoder": {"paged": has_the_wrong_scale},
    "wrong tower": {"tower": ignores_windows},
    "uncompilable": {"paged": TPU.kernel_set.paged},  # the CPU's compiler takes no Mosaic kernel
}


def backend_with(kernels):
    """Its name keeps each kind's graphs and verdict apart in a bundle."""
    kernel_set = replace(XLA_KERNELS, name=kernels, needs_check=True, **KERNELS[kernels])
    return replace(INTERPRETER, kernel_set=kernel_set)
