"""The one list of graphs. Warm-up, the bundle and the runner all read it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec
from jax.sharding import PartitionSpec

from precompile.graph import Graph, TorchCall, source_digest, version
from precompile.target import AXIS, Target
from tpu_mm.kernels import sampler
from tpu_mm.kernels.backend import kernels, spec
from tpu_mm.kernels.paged_attention import PAGE_AXES
from tpu_mm.models.encoder_inputs.base import PRECOMPUTED
from tpu_mm.models.interfaces import Model
from tpu_mm.models.registry import ModelDefinition
from tpu_mm.request import TEXT
from tpu_mm.runner import traces
from tpu_mm.runner.input_batch import (
    ON_DEVICE,
    ModelInputs,
    Packing,
    all_allowed,
    batch_packing,
    pack_sampled,
    settings_packing,
)
from tpu_mm.runner.shapes import DeviceState, Shapes, state_shapes
from tpu_mm.runner.weight_layout import WeightLayout, regroup_graphs
from tpu_mm.scheduling.output import PoolerOutput

# All the source that shapes a graph. An edit to any of it changes the graphs' keys.
SOURCE_PARTS = ("kernels", "layers", "models", "runner", "request.py", "sampling_params.py", "scheduling/output.py")
SOURCE = tuple(Path(__file__).parents[1] / part for part in SOURCE_PARTS)

ALLOCATE, CLASSIFY, CONNECT, SEAT = "allocate", "classify", "connect", "seat"
WHOLE, PAGES = PartitionSpec(), spec(PAGE_AXES)
# By itself the TPU's compiler shares code between a decoder's layers, but not a tower's. That takes up to 300 MB a
# graph, and several times as long to compile.
SHARED_CODE = {"xla_tpu_enable_deduplicated_calls": "ENABLED"}
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # XLA would use half of an AVX-512 register


def encode_name(encoder: str, rows: int) -> str:
    return f"encode-{encoder}-{rows}"


def decode_name(tokens: int) -> str:
    return f"decode-{tokens}"


def sample_name(requests: int) -> str:
    return f"sample-{requests}"


def encode(run: Callable[..., Any], weights: Any, pool: jax.Array, kwargs: Any, rows: jax.Array) -> jax.Array:
    embeddings = (
        kwargs[PRECOMPUTED].astype(pool.dtype) if PRECOMPUTED in kwargs else run(traces.encode, weights, kwargs)
    )
    return pool.at[rows].set(embeddings, mode="drop")  # padding's rows are past the end


def decode(
    run: Callable[..., Any],
    weights: Any,
    pages: Any,
    pool: jax.Array | None,
    last_token: jax.Array,
    packed: jax.Array,
    page_table: jax.Array,
    *,
    packing: Packing[ModelInputs],
) -> tuple[jax.Array, Any]:
    batch = packing.fields(packed)
    token_ids = jnp.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
    media = None if pool is None else (pool[jnp.maximum(batch.pool_rows, 0)], batch.pool_rows != TEXT)
    layout: tuple[Any, ...] = batch.slot_mapping, batch.seq_lens, page_table, batch.query_start_loc, batch.num_seqs
    layout += () if batch.bidirectional_ends is None else (batch.bidirectional_ends,)
    hidden, pages = run(traces.decode, weights, token_ids, batch.positions, media, pages, layout)
    return hidden[batch.logits_indices], pages


def sample(
    run: Callable[..., Any],
    weights: Any,
    slots: sampler.SlotState,
    hidden: jax.Array,
    packed: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, sampler.SlotState]:
    settings = settings_packing(len(allowed), 0).fields(packed)
    sampled, slots = sampler.sample(run(traces.logits, weights, hidden[: len(allowed)]), slots, settings, allowed)
    return pack_sampled(sampled), slots


def classify(run: Callable[..., Any], weights: Any, hidden: jax.Array) -> PoolerOutput:
    return PoolerOutput(run(traces.logits, weights, hidden))


def connect_graph(target: Target) -> Graph:
    """Counts the devices. The hosts run it first, which opens their links and shows that they work."""
    count = jax.shard_map(
        lambda one: jax.lax.psum(one, AXIS), mesh=target.mesh, in_specs=PartitionSpec(AXIS), out_specs=WHOLE
    )
    return Graph(
        CONNECT,
        lambda _, ones: count(ones),
        (Spec((len(target.devices),), jnp.int32),),
        {"source": source_digest(*SOURCE)},
    )


def list_graphs(
    definition: ModelDefinition,
    model: Model,
    model_fields: dict[str, Any],
    layout: WeightLayout,
    shapes: Shapes,
    target: Target,
) -> list[Graph]:
    """The slowest to compile come first."""
    dtype, vocab = jnp.dtype(shapes.dtype), model.decoder.vocab_size
    weights = {
        name: Spec(held.shape, jnp.dtype(held.dtype or dtype), sharding=target.sharding(spec(held.axes)))
        for name, held in layout.tensors.items()
    }
    state = state_shapes(model, shapes)
    pages = [each.update(sharding=target.sharding(PAGES)) for each in state.pages]
    ours = {"dtype": shapes.dtype, "source": source_digest(*SOURCE, *definition.sources)}
    common = {"model": model_fields, "towers": definition.towers, **ours, "transformers": version("transformers")}
    common["quantization"] = "int8" if layout.int8 else None
    slots_key = {"max_num_seqs": shapes.max_num_seqs}
    pool_key = {"encoder_cache_size": shapes.encoder_cache_size}
    state_key: dict[str, Any] = slots_key | pool_key | {"block_size": shapes.page_size, "kv_pages": shapes.num_kv_pages}
    state_key["kv_cache_dtype"] = "fp8" if shapes.fp8 else "auto"

    def graph(name: str, function: Callable[..., Any], key: dict[str, Any], *args: Any, **fixed: Any) -> Graph:
        def with_model(call: TorchCall, *values: Any) -> Any:
            def run(trace: Callable[..., Any], *rest: Any) -> Any:
                return call(partial(traces.with_model, definition, trace), *rest)

            return function(run, *values, **fixed)

        specs = jax.tree.map(lambda x: x if isinstance(x, Spec) else Spec(x.shape, x.dtype), (weights, *args))
        results = (WHOLE, PAGES) if function is decode else WHOLE
        donated = () if function is classify else (1,)
        options: Any = {"tpu": SHARED_CODE if function is encode else {}, "cpu": WIDE_VECTORS}.get(target.platform, {})
        linked = kernels(target.mesh, layout.tpu)
        return Graph(name, with_model, specs, key | common, donated, results, linked, options, weighted=True)

    graphs = []
    for tokens in reversed(shapes.token_buckets):
        packing = batch_packing(shapes, model.position_axes, tokens)
        key = {"max_model_len_in_pages": shapes.max_pages_per_request} | state_key
        args = (
            pages,
            state.pool,
            state.slots.last_token,
            packing.usual,
            Spec((shapes.max_num_seqs, shapes.max_pages_per_request), jnp.int32),
        )
        graphs.append(graph(decode_name(tokens), decode, key, *args, packing=packing))
    for encoder, buckets in shapes.encoder_buckets.items():
        for rows in reversed(buckets):
            kwargs = {name: Spec(*each) for name, each in model.graph_inputs(encoder).shapes(rows).items()}
            pool_rows = Spec((rows,), jnp.int32)
            graphs.append(graph(encode_name(encoder, rows), encode, pool_key, state.pool, kwargs, pool_rows))
    hidden = Spec((shapes.max_num_seqs, model.decoder.width), dtype)
    for requests in shapes.request_buckets:
        inputs = settings_packing(requests, shapes.max_num_seqs).usual, all_allowed(requests, vocab)
        graphs.append(graph(sample_name(requests), sample, slots_key, state.slots, hidden, *inputs))

    seat_args = state.slots, Spec((), jnp.int32), Spec((vocab,), jnp.int32), Spec((vocab,), jnp.float32)
    seat = Graph(SEAT, lambda _, *args: sampler.init_penalties(*args), seat_args, slots_key | common, donate=(0,))
    return [
        *graphs,
        graph(CLASSIFY, classify, slots_key, hidden) if model.num_labels else seat,
        # An eager jnp.zeros would compile, and zeros from the host would have to cross to the device.
        Graph(
            ALLOCATE,
            lambda _: jax.tree.map(jnp.zeros_like, state),
            (),
            state_key | common,
            results=DeviceState(PAGES, WHOLE, WHOLE),
        ),
        *regroup_graphs(layout, shapes.dtype, target, ours),
        *([connect_graph(target)] if target.hosts > 1 else []),
    ]
