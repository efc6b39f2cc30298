"""The gated delta rule, and the causal convolution before it, in plain XLA for any device.

Each head has a memory, [key dim, value dim]. A token makes it decay, corrects what it holds for the token's key
towards the token's value, and reads it with the token's query:

    memory = exp(log_decay) * memory
    memory += outer(key, beta * (value - key @ memory))
    output = query @ memory

The loops run over live tokens only, and touch only their pages. All the arithmetic is float32.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from tpu_mm.kernels.attention_metadata import NO_STATE, RecurrentMetadata
from tpu_mm.kernels.attention_xla import matmul
from tpu_mm.kernels.sharding import partition_spec, per_device

CHUNK = 64  # tokens of a prompt that update the memory together
DECODE_GROUP = 16  # one-token segments that are convolved together
NORM_EPS = 1e-6  # under the root of a query's or key's squared length


class Tokens(NamedTuple):
    """A key head serves several value heads in a row."""

    q: jax.Array  # [tokens, key heads, key dim]
    k: jax.Array
    v: jax.Array  # [tokens, value heads, value dim]
    log_decay: jax.Array  # [tokens, value heads], at most 0
    beta: jax.Array  # [tokens, value heads]


class Filters(NamedTuple):
    """The convolution's weights, [heads * dim, taps]. The last tap weighs the token itself."""

    q: jax.Array
    k: jax.Array
    v: jax.Array


class States(NamedTuple):
    """A history is the convolution's last taps - 1 inputs. It is flat, or a TPU would pad that short axis.

    There are two, because the devices split key heads and value heads differently.
    """

    qk_history: jax.Array  # [pages, (taps - 1) * 2 * key heads * key dim]
    v_history: jax.Array  # [pages, (taps - 1) * value heads * value dim]
    memory: jax.Array  # [pages, value heads, key dim, value dim]


def arguments_of(operands: Iterable[Any]) -> tuple[Tokens, Filters, States, RecurrentMetadata]:
    """A marker's operands are flat: the fields of each of `gated_delta`'s arguments in turn."""
    remaining = iter(operands)
    tokens = Tokens(*islice(remaining, len(Tokens._fields)))
    filters = Filters(*islice(remaining, len(Filters._fields)))
    states = States(*islice(remaining, len(States._fields)))
    return tokens, filters, states, RecurrentMetadata(*remaining)


def sharded_gated_delta(mesh: Mesh, *operands: jax.Array) -> tuple[jax.Array, ...]:
    key_heads = partition_spec((None, "kv_heads"))
    value_heads = partition_spec((None, "query_heads"))
    key_rows = partition_spec(("kv_heads",))
    value_rows = partition_spec(("query_heads",))
    token_specs = Tokens._make([key_heads, key_heads, value_heads, value_heads, value_heads])
    filter_specs = Filters._make([key_rows, key_rows, value_rows])
    state_specs = States._make([key_heads, value_heads, value_heads])
    run = per_device(
        mesh,
        gated_delta,
        in_specs=(token_specs, filter_specs, state_specs, PartitionSpec()),
        out_specs=(value_heads, state_specs),
    )
    output, states = run(*arguments_of(operands))
    return output, *states


def gated_delta(
    tokens: Tokens, filters: Filters, states: States, metadata: RecurrentMetadata
) -> tuple[jax.Array, States]:
    """Returns the output, which is shaped as the values and is 0 for padding, and the updated states."""
    num_tokens = len(tokens.v)
    chunk_size = min(CHUNK, pow(2, (num_tokens - 1).bit_length()))
    group_size = min(DECODE_GROUP, num_tokens)
    # The last chunk or group may reach past the end, where a dynamic slice would be shifted back.
    padded = jax.tree.map(partial(_pad_rows, num_rows=chunk_size), tokens)
    weights = jnp.concatenate(filters).astype(jnp.float32).T  # [taps, channels]

    num_decodes = metadata.num_decodes[0]
    carry = (jnp.zeros_like(padded.v), states)
    decode_group = partial(_decode_group, padded, weights, metadata, group_size)
    carry = lax.fori_loop(0, -(-num_decodes // group_size), decode_group, carry)
    run_segment = partial(_run_segment, padded, weights, metadata, chunk_size)
    output, states = lax.fori_loop(num_decodes, metadata.num_segments[0], run_segment, carry)
    return output[:num_tokens], states


def _decode_group(
    tokens: Tokens,
    weights: jax.Array,
    metadata: RecurrentMetadata,
    group_size: int,
    group: jax.Array,
    carry: tuple[jax.Array, States],
) -> tuple[jax.Array, States]:
    """The memories are updated one by one where they lie. To gather and scatter them would move each twice more."""
    output, states = carry
    first = group * group_size
    num_live = jnp.minimum(metadata.num_decodes[0] - first, group_size)
    places = jnp.arange(group_size)
    pages = metadata.targets.at[first + places].get(mode="clip")

    raw = _slice_rows(tokens, first, group_size)
    history = _join_history(states.qk_history[pages], states.v_history[pages], num_taps=len(weights))
    window = jnp.concatenate([history, _channels(raw)[:, None]], axis=1)  # [group, taps, channels]
    group_tokens = _activate((window * weights).sum(1), raw)
    qk_history, v_history = _split_history(window[:, 1:], states)
    written_pages = jnp.where(places < num_live, pages, len(states.memory))

    def decode(place: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        output, memories = carry
        page = pages[place]
        row, memory = _update_by_token(_slice_rows(group_tokens, place, 1), lax.dynamic_slice_in_dim(memories, page, 1))
        output = lax.dynamic_update_slice_in_dim(output, row.astype(output.dtype), first + place, axis=0)
        return output, lax.dynamic_update_slice_in_dim(memories, memory, page, axis=0)

    output, memories = lax.fori_loop(0, num_live, decode, (output, states.memory))
    return output, States(
        qk_history=states.qk_history.at[written_pages].set(qk_history, mode="drop"),
        v_history=states.v_history.at[written_pages].set(v_history, mode="drop"),
        memory=memories,
    )


def _run_segment(
    tokens: Tokens,
    weights: jax.Array,
    metadata: RecurrentMetadata,
    chunk_size: int,
    segment: jax.Array,
    carry: tuple[jax.Array, States],
) -> tuple[jax.Array, States]:
    output, states = carry
    num_taps = len(weights)
    start = metadata.segment_start_loc[segment]
    end = metadata.segment_start_loc[segment + 1]
    source = metadata.sources[segment]
    state = States(*(jnp.where(source == NO_STATE, 0, pool[source]) for pool in states))

    def run_chunk(chunk: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, history, memory = carry
        first = start + chunk * chunk_size
        num_live = jnp.minimum(end - first, chunk_size)
        # The rows past the segment's end are another request's, and may be NaN. As zeros they change nothing.
        raw = jax.tree.map(partial(_zero_rows_from, num_live), _slice_rows(tokens, first, chunk_size))
        window = jnp.concatenate([history, _channels(raw)])  # [taps - 1 + chunk, channels]
        convolved = jnp.stack([window[tap : tap + chunk_size] * weights[tap] for tap in range(num_taps)]).sum(0)
        rows, memory = _update_by_chunk(_activate(convolved, raw), memory)
        # The zeros land on padding, or on the rows of segments that have yet to run.
        rows = _zero_rows_from(num_live, rows).astype(output.dtype)
        output = lax.dynamic_update_slice_in_dim(output, rows, first, axis=0)
        return output, lax.dynamic_slice_in_dim(window, num_live, num_taps - 1), memory

    history = _join_history(state.qk_history, state.v_history, num_taps)
    num_chunks = -(-(end - start) // chunk_size)
    output, history, memory = lax.fori_loop(0, num_chunks, run_chunk, (output, history, state.memory))
    state = States(*_split_history(history, states), memory)
    target = metadata.targets[segment]
    written = (lax.dynamic_update_index_in_dim(pool, page, target, axis=0) for pool, page in zip(states, state))
    return output, States(*written)


def _update_by_token(token: Tokens, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The key and the query read the old memory in one pass, and a second pass writes the new one."""
    decay = jnp.exp(token.log_decay)[..., None]  # [1, heads, 1]
    probes = jnp.concatenate([token.k, token.q])
    recalled = decay * (probes[..., None] * memory).sum(2)  # for two rows, a CPU's matmul is several times slower
    correction = token.beta[..., None] * (token.v - recalled[:1])
    output = recalled[1:] + (token.q * token.k).sum(-1, keepdims=True) * correction
    return output, memory * decay[..., None] + token.k[..., None] * correction[:, :, None]


def _update_by_chunk(chunk: Tokens, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's correction depends linearly on the earlier ones, so one triangular system gives them all."""
    q, k, v, log_decay, beta = (jnp.swapaxes(rows, 0, 1) for rows in chunk)  # heads first
    size = len(chunk.v)
    is_causal = jnp.tri(size, dtype=bool)
    # [heads, later, earlier]. A difference of two running sums would lose the small decays after a large one.
    log_between = jnp.where(jnp.tri(size, k=-1, dtype=bool), log_decay[:, :, None], 0)
    log_between = matmul("ts,hse->hte", is_causal.astype(jnp.float32), log_between)
    decay_between = jnp.where(is_causal, jnp.exp(log_between), 0)
    decay_from_start = jnp.exp(log_decay[:, :1] + log_between[:, :, 0])[..., None]  # [heads, tokens, 1]
    decay_to_end = decay_between[:, -1, :, None]

    interference = beta[..., None] * matmul("htk,hek->hte", k, k) * decay_between
    errors = beta[..., None] * (v - decay_from_start * matmul("htk,hkv->htv", k, memory))
    corrections = matmul("hte,hev->htv", _invert_unit_lower(interference), errors)

    scores = matmul("htk,hek->hte", q, k) * decay_between
    output = decay_from_start * matmul("htk,hkv->htv", q, memory) + matmul("hte,hev->htv", scores, corrections)
    memory = memory * decay_from_start[:, -1:] + matmul("htk,htv->hkv", k * decay_to_end, corrections)
    return jnp.swapaxes(output, 0, 1), memory


def _invert_unit_lower(matrices: jax.Array) -> jax.Array:
    """The inverses, if the matrices had ones on the diagonal and zeros above it. Their size is a power of two.

    Each round joins pairs of inverted blocks on the diagonal. Substitution would take a round for each row, and the
    series in powers of the matrix cancels catastrophically where keys repeat, as in a plain part of an image.
    """
    size = matrices.shape[-1]
    rows = jnp.arange(size)[:, None]
    columns = jnp.arange(size)

    def between_pairs(level: jax.Array | int) -> jax.Array:
        """The entries that join two neighbouring blocks of 2 ** level rows."""
        return jnp.where((rows > columns) & ((rows ^ columns) >> level == 1), matrices, 0)

    def join_pairs(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - matmul("hij,hjk->hik", matmul("hij,hjk->hik", inverse, between_pairs(level)), inverse)

    return lax.fori_loop(1, size.bit_length() - 1, join_pairs, jnp.eye(size) - between_pairs(0))


def _channels(tokens: Tokens) -> jax.Array:
    """The convolution's input, [tokens, channels]."""
    flat = [part.reshape(len(part), -1) for part in (tokens.q, tokens.k, tokens.v)]
    return jnp.concatenate(flat, axis=1).astype(jnp.float32)


def _activate(convolved: jax.Array, raw: Tokens) -> Tokens:
    """From the convolution's output, what the rule takes. It has a query and a key for each value head."""
    _, num_key_heads, key_dim = raw.k.shape
    key_width = num_key_heads * key_dim
    q, k, v = jnp.split(jax.nn.silu(convolved), [key_width, 2 * key_width], axis=1)

    def unit_heads(flat: jax.Array) -> jax.Array:
        heads = flat.reshape(raw.k.shape)
        heads = heads * lax.rsqrt((heads * heads).sum(-1, keepdims=True) + NORM_EPS)
        return heads.repeat(raw.v.shape[1] // num_key_heads, axis=1)

    return raw._replace(q=unit_heads(q) * key_dim**-0.5, k=unit_heads(k), v=v.reshape(raw.v.shape))


def _join_history(qk_history: jax.Array, v_history: jax.Array, num_taps: int) -> jax.Array:
    """[..., taps - 1, channels]"""
    parts = [flat.reshape(*flat.shape[:-1], num_taps - 1, -1) for flat in (qk_history, v_history)]
    return jnp.concatenate(parts, axis=-1)


def _split_history(history: jax.Array, states: States) -> tuple[jax.Array, jax.Array]:
    *leading, num_inputs, _ = history.shape
    qk_history, v_history = jnp.split(history, [states.qk_history.shape[1] // num_inputs], axis=-1)
    return qk_history.reshape(*leading, -1), v_history.reshape(*leading, -1)


def _slice_rows(tokens: Tokens, first: jax.Array, num_rows: int) -> Tokens:
    return Tokens(*(lax.dynamic_slice_in_dim(rows, first, num_rows) for rows in tokens))


def _pad_rows(rows: jax.Array, num_rows: int) -> jax.Array:
    return jnp.concatenate([rows, jnp.zeros((num_rows, *rows.shape[1:]), rows.dtype)])


def _zero_rows_from(num_live: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 0) < num_live, rows, 0)
