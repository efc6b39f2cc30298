"""The fastest that this machine multiplies matrices and reads memory, by each library that can use the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from precompile.target import Target
from tpu_mm.cli.reference import Question, Reference
from tpu_mm.kernels.attention_xla import matmul

# Rows, inputs and outputs. One row against a matrix that no cache holds takes as long as reading it does.
CPU_SHAPES, CPU_STREAM = [(2048, 2048, 2048), (1024, 768, 3072), (256, 576, 1536)], (1, 2048, 2**16)
TPU_SHAPES, TPU_STREAM = [(8192, 8192, 8192)], (1, 8192, 2**16)
TRIES, CALLS = 5, 3


@dataclass(frozen=True)
class DeviceLimits:
    """By library. On a TPU they are one device's, times the devices."""

    flops_per_second: dict[str, float]
    bytes_per_second: dict[str, float]


def measure_limits(target: Target, dtype: str) -> DeviceLimits:
    shapes, stream = (TPU_SHAPES, TPU_STREAM) if target.chip else (CPU_SHAPES, CPU_STREAM)
    devices, kind = (len(target.devices), jax.numpy.dtype(dtype)) if target.chip else (1, np.dtype("float32"))
    flops: dict[str, float] = {}
    for shape in shapes:
        for library, seconds in _times(target, shape, kind).items():
            flops[library] = max(flops.get(library, 0), devices * 2 * float(np.prod(shape)) / seconds)
    size = devices * stream[1] * stream[2] * kind.itemsize
    return DeviceLimits(flops, {library: size / seconds for library, seconds in _times(target, stream, kind).items()})


def encoder_flops(reference: Reference, question: Question) -> int:
    """Of the products and the attention outside the decoder and its head, as transformers runs them."""

    def attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))

    model, totals = reference.model, list[int]()
    more = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=more) as counter:
        hook = model.get_decoder().register_forward_pre_hook(lambda *_: totals.append(counter.get_total_flops()))
        reference.generate(reference.inputs([question]), 1)
        hook.remove()
    return totals[0] if totals else 0


def _times(target: Target, shape: tuple[int, int, int], dtype: Any) -> dict[str, float]:
    """Each library's least time for one product."""
    rows, inputs, outputs = shape
    x, weight = np.ones((rows, inputs), dtype), np.ones((outputs, inputs), dtype)
    device = next(each for each in target.devices if each.process_index == jax.process_index())
    held, product = jax.device_put((x, weight), device), jax.jit(lambda x, weight: matmul("ri,oi->ro", x, weight))
    calls: dict[str, Callable[[], Any]] = {"XLA": lambda: product(*held)}
    if target.platform == "cpu":
        calls |= {"NumPy": lambda: x @ weight.T, "PyTorch": lambda: torch.from_numpy(x) @ torch.from_numpy(weight).T}
    return {library: min(_time(call) for _ in range(TRIES)) for library, call in calls.items()}


def _time(call: Callable[[], Any]) -> float:
    """Several calls are queued at once, so that a TPU does not wait for the host."""
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(CALLS)])
    return (time.perf_counter() - start) / CALLS
