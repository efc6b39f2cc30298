"""Measures how fast this machine can multiply matrices and read memory, with each library that can use the device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from precompile.target import Target
from tpu_mm.cli.reference import Question, Reference
from tpu_mm.kernels.attention_xla import matmul
from tpu_mm.kernels.backend import backend_for

NUM_TRIES = 5
CALLS_PER_TRY = 3


class MatmulShape(NamedTuple):
    num_rows: int
    input_size: int
    output_size: int

    @property
    def num_weights(self) -> int:
        return self.input_size * self.output_size

    @property
    def flops(self) -> int:
        return 2 * self.num_rows * self.num_weights


CPU_COMPUTE_SHAPES = [MatmulShape(2048, 2048, 2048), MatmulShape(1024, 768, 3072), MatmulShape(256, 576, 1536)]
TPU_COMPUTE_SHAPES = [MatmulShape(8192, 8192, 8192)]
# Multiplying one row by a matrix that fits in no cache takes as long as reading the matrix.
CPU_BANDWIDTH_SHAPE = MatmulShape(1, 2048, 2**16)
TPU_BANDWIDTH_SHAPE = MatmulShape(1, 8192, 2**16)


@dataclass(frozen=True)
class DeviceLimits:
    """The best rates, by library. On a TPU they are one device's rates times the number of devices."""

    flops_per_second: dict[str, float]
    bytes_per_second: dict[str, float]


def measure_limits(target: Target, dtype_name: str) -> DeviceLimits:
    if backend_for(target).device_memory:
        compute_shapes = TPU_COMPUTE_SHAPES
        bandwidth_shape = TPU_BANDWIDTH_SHAPE
        num_devices = len(target.devices)
        dtype = jax.numpy.dtype(dtype_name)
    else:
        compute_shapes = CPU_COMPUTE_SHAPES
        bandwidth_shape = CPU_BANDWIDTH_SHAPE
        num_devices = 1
        dtype = np.dtype("float32")

    flops_per_second: dict[str, float] = {}
    for shape in compute_shapes:
        for library, seconds in _best_seconds(target, shape, dtype).items():
            rate = num_devices * shape.flops / seconds
            flops_per_second[library] = max(flops_per_second.get(library, 0), rate)

    num_bytes = num_devices * bandwidth_shape.num_weights * dtype.itemsize
    read_seconds = _best_seconds(target, bandwidth_shape, dtype)
    bytes_per_second = {library: num_bytes / seconds for library, seconds in read_seconds.items()}
    return DeviceLimits(flops_per_second=flops_per_second, bytes_per_second=bytes_per_second)


def encoder_flops(reference: Reference, question: Question) -> int:
    """Counts the FLOPs of the matmuls and the attention that transformers runs before it first calls the decoder."""
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    )
    flops_before_decoder: list[int] = []

    def note_flops(*_: Any) -> None:
        flops_before_decoder.append(counter.get_total_flops())

    with counter:
        hook = reference.model.get_decoder().register_forward_pre_hook(note_flops)
        reference.generate(reference.inputs([question]), 1)
        hook.remove()
    return flops_before_decoder[0] if flops_before_decoder else 0


def _attention_flops(query_shape: Any, key_shape: Any, value_shape: Any, *_: Any, **__: Any) -> int:
    """torch has no count for its CPU kernel. Grouped keys and values count once for each query head."""
    batch_and_heads = query_shape[:2]
    return sdpa_flop_count(query_shape, (*batch_and_heads, *key_shape[2:]), (*batch_and_heads, *value_shape[2:]))


def _best_seconds(target: Target, shape: MatmulShape, dtype: Any) -> dict[str, float]:
    """Returns each library's shortest time for one matmul."""
    inputs = np.ones((shape.num_rows, shape.input_size), dtype)
    weight = np.ones((shape.output_size, shape.input_size), dtype)
    local_device = next(device for device in target.devices if device.process_index == jax.process_index())
    device_inputs, device_weight = jax.device_put((inputs, weight), local_device)
    xla_matmul = jax.jit(lambda inputs, weight: matmul("ri,oi->ro", inputs, weight))

    calls: dict[str, Callable[[], Any]] = {"XLA": lambda: xla_matmul(device_inputs, device_weight)}
    if backend_for(target).uses_host_memory:
        calls["NumPy"] = lambda: inputs @ weight.T
        calls["PyTorch"] = lambda: torch.from_numpy(inputs) @ torch.from_numpy(weight).T
    return {library: min(_seconds_per_call(call) for _ in range(NUM_TRIES)) for library, call in calls.items()}


def _seconds_per_call(call: Callable[[], Any]) -> float:
    """Queues several calls at once, so that a TPU does not wait for the host between them."""
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(CALLS_PER_TRY)])
    return (time.perf_counter() - start) / CALLS_PER_TRY
