"""Compiles both attention kernels for each target that is named, in awkward shapes. Prints how many are sound."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp

from precompile.target import named
from tpu_mm.kernels.attention_metadata import AttentionMetadata
from tpu_mm.kernels.backend import TPU
from tpu_mm.kernels.paged_attention import paged_attention
from tpu_mm.layers.linear import Heads
from tpu_mm.runner.weight_layout import arrange_heads

# Query heads, KV heads, head size, devices: SmolLM2, Qwen2-7B, Qwen2.5-0.5B, Phi-3, Gemma, Falcon and Llama-13B.
DECODERS = [
    (9, 3, 64, 1),
    (28, 4, 128, 8),
    (14, 2, 64, 1),
    (32, 32, 96, 4),
    (16, 8, 256, 1),
    (71, 1, 64, 4),
    (40, 40, 128, 4),
]
# Tiles, patches, heads, head size, segments: CLIP, SigLIP, Qwen2-VL, and a head wider than the lanes.
TOWERS = [(2, 577, 4, 64, False), (1, 729, 4, 72, False), (1, 2000, 4, 80, True), (1, 100, 1, 160, True)]


def paged(query, kv, dim, tp_size, dtype, spans=False):
    places = arrange_heads(Heads(query, kv, dim, paged=True), tp_size, TPU.page_layout)
    query, kv = (len(places[name]) // tp_size for name in ("query_heads", "kv_heads"))
    page_shape = TPU.page_layout.page_shape(page_size=32, num_kv_heads=kv, head_dim=dim, bidirectional=spans)
    floats = [(32, query, dim), (32, kv, dim), (32, kv, dim), (9999, *page_shape)]
    layout = [(32,), (8,), (8, 64), (9,), (1,), *[(32,)] * spans]
    shapes = [(shape, dtype) for shape in floats] + [(shape, jnp.int32) for shape in layout]

    def attend(q, k, v, pages, *fields):
        metadata = AttentionMetadata(*fields)
        return paged_attention(
            q, k, v, pages, metadata, kernel=TPU.kernel_set.paged, scale=0.1, window=None, soft_cap=None
        )

    return attend, shapes


def flash(tiles, patches, heads, dim, segments, dtype):
    shapes = [((tiles, patches, heads, dim), dtype)] * 3 + [((patches,), jnp.int32)] * segments
    return partial(TPU.kernel_set.tower, scale=0.1), shapes


def is_sound(target, function, shapes):
    """Whether it has a kernel, and no room for a copy of the pages."""
    specs = [jax.ShapeDtypeStruct(*each, sharding=target.sharding()) for each in shapes]
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        lowered = (
            jax.jit(function, donate_argnums=(3,) * (len(shapes) > 4)).trace(*specs).lower(lowering_platforms=("tpu",))
        )
    compiled = lowered.compile()
    return "tpu_custom_call" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 2**24


if __name__ == "__main__":
    jobs = []
    for argument in sys.argv[1:]:
        name, dtype, step = argument.split(":")
        cases = [paged(*each, dtype) for each in DECODERS] + [flash(*each, dtype) for each in TOWERS]
        cases += [paged(8, 4, 256, 1, dtype, spans=True), paged(32, 8, 128, 4, dtype, spans=True)]  # Gemma 3, Molmo 2
        jobs += [(named(name, 1), *case) for case in cases[:: int(step)]]
    with ThreadPoolExecutor(2) as threads:
        print(sum(threads.map(is_sound, *zip(*jobs))), "of", len(jobs))
