"""The one list of graphs. Warm-up, the bundle and the runner all read it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec
from jax.sharding import PartitionSpec

from precompile.graph import Graph, TorchCall
from precompile.key import source_digest, version
from precompile.target import AXIS, Target
from tpu_mm.kernels import sampling
from tpu_mm.kernels.paged_attention import PAGE_AXES
from tpu_mm.kernels.sharding import spec
from tpu_mm.kernels.table import kernels
from tpu_mm.models.contract import Model
from tpu_mm.models.encoders.ready import READY
from tpu_mm.models.registry import Blueprint
from tpu_mm.records.plan import Scored
from tpu_mm.records.request import TEXT
from tpu_mm.runner import traces, transfers
from tpu_mm.runner.layout import Layout
from tpu_mm.runner.placement import regroup_graphs
from tpu_mm.runner.settings import all_allowed, settings_packing
from tpu_mm.runner.shapes import Shapes
from tpu_mm.runner.slots import ON_DEVICE, Batch, batch_packing
from tpu_mm.runner.state import State, state_shapes

SOURCE = tuple(Path(__file__).parents[1] / part for part in ("kernels", "models", "records", "runner"))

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
    embeddings = kwargs[READY].astype(pool.dtype) if READY in kwargs else run(traces.encode, weights, kwargs)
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
    packing: transfers.Packing[Batch],
) -> tuple[jax.Array, Any]:
    batch = packing.fields(packed)
    token_ids = jnp.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
    media = None if pool is None else (pool[jnp.maximum(batch.pool_rows, 0)], batch.pool_rows != TEXT)
    layout: tuple[Any, ...] = batch.kv_slots, batch.kv_lens, page_table, batch.starts, batch.count
    layout += () if batch.horizons is None else (batch.horizons,)
    hidden, pages = run(traces.decode, weights, token_ids, batch.positions, media, pages, layout)
    return hidden[batch.sample_places], pages


def sample(
    run: Callable[..., Any],
    weights: Any,
    slots: sampling.SlotState,
    hidden: jax.Array,
    packed: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, sampling.SlotState]:
    settings = settings_packing(len(allowed), 0).fields(packed)
    sampled, slots = sampling.sample(run(traces.logits, weights, hidden[: len(allowed)]), slots, settings, allowed)
    return transfers.pack_sampled(sampled), slots


def classify(run: Callable[..., Any], weights: Any, hidden: jax.Array) -> Scored:
    return Scored(run(traces.logits, weights, hidden))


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
    blueprint: Blueprint, model: Model, model_fields: dict[str, Any], layout: Layout, shapes: Shapes, target: Target
) -> list[Graph]:
    """The slowest to compile come first."""
    dtype, vocab = jnp.dtype(shapes.dtype), model.decoder.vocab
    weights = {
        name: Spec(held.shape, jnp.dtype(held.dtype or dtype), sharding=target.sharding(spec(held.axes)))
        for name, held in layout.held.items()
    }
    state = state_shapes(model, shapes)
    pages = [each.update(sharding=target.sharding(PAGES)) for each in state.pages]
    ours = {"dtype": shapes.dtype, "source": source_digest(*SOURCE, *blueprint.sources)}
    common = {"model": model_fields, "towers": blueprint.towers, **ours, "transformers": version("transformers")}
    common["quantization"] = "int8" if layout.int8 else None
    slots_key = {"max_num_seqs": shapes.slots}
    pool_key = {"encoder_cache_size": shapes.pool_rows}
    state_key: dict[str, Any] = slots_key | pool_key | {"block_size": shapes.page_size, "kv_pages": shapes.kv_pages}
    state_key["kv_cache_dtype"] = "fp8" if shapes.fp8 else "auto"

    def graph(name: str, function: Callable[..., Any], key: dict[str, Any], *args: Any, **fixed: Any) -> Graph:
        def with_model(call: TorchCall, *values: Any) -> Any:
            def run(trace: Callable[..., Any], *rest: Any) -> Any:
                return call(partial(traces.with_model, blueprint, trace), *rest)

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
        key = {"max_model_len_in_pages": shapes.request_pages} | state_key
        args = (
            pages,
            state.pool,
            state.slots.last_token,
            packing.usual,
            Spec((shapes.slots, shapes.request_pages), jnp.int32),
        )
        graphs.append(graph(decode_name(tokens), decode, key, *args, packing=packing))
    for encoder, buckets in shapes.encoder_buckets.items():
        for rows in reversed(buckets):
            kwargs = {name: Spec(*each) for name, each in model.graph_inputs(encoder).shapes(rows).items()}
            pool_rows = Spec((rows,), jnp.int32)
            graphs.append(graph(encode_name(encoder, rows), encode, pool_key, state.pool, kwargs, pool_rows))
    hidden = Spec((shapes.slots, model.decoder.width), dtype)
    for requests in shapes.request_buckets:
        inputs = settings_packing(requests, shapes.slots).usual, all_allowed(requests, vocab)
        graphs.append(graph(sample_name(requests), sample, slots_key, state.slots, hidden, *inputs))

    seat_args = state.slots, Spec((), jnp.int32), Spec((vocab,), jnp.int32), Spec((vocab,), jnp.float32)
    seat = Graph(SEAT, lambda _, *args: sampling.seat(*args), seat_args, slots_key | common, donate=(0,))
    return [
        *graphs,
        graph(CLASSIFY, classify, slots_key, hidden) if model.labels else seat,
        # An eager jnp.zeros would compile, and zeros from the host would have to cross to the device.
        Graph(
            ALLOCATE,
            lambda _: jax.tree.map(jnp.zeros_like, state),
            (),
            state_key | common,
            results=State(PAGES, WHOLE, WHOLE),
        ),
        *regroup_graphs(layout, shapes.dtype, target, ours),
        *([connect_graph(target)] if target.hosts > 1 else []),
    ]
