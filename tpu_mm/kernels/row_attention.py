"""Our own Pallas kernel for attention over KV pages.

`row_attention` takes the models that JAX's paged kernel cannot: those with wide heads or bidirectional spans. A token's
keys and values lie side by side in one row of its page, so a head is a slice of whole lanes. A span runs in one step,
so the later tokens that a token attends to are read from the step's own rows, and only as far as its span's end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tpu_mm.kernels.attention_xla import MASKED_SCORE

QUERY_BLOCK = 16  # tokens that attend together
LOOKAHEAD_BLOCK = 128  # tokens of the step that are read at a time
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


class Lookahead(NamedTuple):
    """What the tokens of a bidirectional span need, to attend to those after them."""

    new_kv: jax.Array  # [tokens, kv heads x 2 x dim] this step's rows
    bidirectional_ends: jax.Array  # [tokens]


class _Refs(NamedTuple):
    """The kernel's references. Those that are None by default exist only with a `Lookahead`."""

    # In scalar memory.
    seq_lens: Any
    page_table: Any
    query_start_loc: Any
    num_seqs: Any
    # Inputs and the output. A row is one query head of one token.
    queries: Any  # [kv heads, rows, dim]
    pages: Any  # in HBM
    output: Any  # [kv heads, rows, dim]
    # Scratch.
    page_buffers: Any  # [2, pages in a block, page size, kv heads x 2 x dim]
    semaphores: Any  # one for each of those buffers
    max_score: Any  # [kv heads, rows, 1]. With the next two, it is the state of an online softmax
    weight_sum: Any  # [kv heads, rows, 1]
    weighted_values: Any  # [kv heads, rows, dim]

    max_span_ends: Any = None  # [query blocks] in scalar memory
    query_span_ends: Any = None  # [rows, 1]
    key_span_ends: Any = None  # [lookahead blocks, 1, LOOKAHEAD_BLOCK]
    new_kv: Any = None  # [lookahead blocks, LOOKAHEAD_BLOCK, kv heads x 2 x dim] in HBM
    new_kv_buffer: Any = None  # one of those blocks


class _Input(NamedTuple):
    array: jax.Array
    block_spec: pl.BlockSpec


def row_attention(
    q: jax.Array,  # [tokens, heads, dim]
    pages: jax.Array,  # [pages, page size, kv heads x 2 x dim]
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    num_kv_pages_per_block: int,
    vmem_limit_bytes: int | None = None,
    lookahead: Lookahead | None = None,
) -> jax.Array:
    """The arguments are named as in JAX's `ragged_paged_attention`."""
    num_tokens, num_heads, head_dim = q.shape
    num_kv_heads = pages.shape[-1] // (2 * head_dim)
    heads_per_kv = num_heads // num_kv_heads
    num_blocks = pl.cdiv(num_tokens, QUERY_BLOCK)
    num_rows = QUERY_BLOCK * heads_per_kv  # of a block, for each KV head
    query_padding = num_blocks * QUERY_BLOCK - num_tokens
    padded_q = jnp.pad(q, ((0, query_padding), (0, 0), (0, 0)))
    queries = padded_q.reshape(-1, num_kv_heads, heads_per_kv, head_dim).swapaxes(0, 1)
    queries = queries.reshape(num_kv_heads, -1, head_dim)
    query_spec = pl.BlockSpec((num_kv_heads, num_rows, head_dim), lambda index, *_: (0, index, 0))

    # The keys are the fields of `_Refs`.
    scalars = {"seq_lens": kv_lens, "page_table": page_indices, "query_start_loc": cu_q_lens, "num_seqs": num_seqs}
    inputs = {"queries": _Input(queries, query_spec), "pages": _Input(pages, IN_HBM)}
    scratch = {
        "page_buffers": pltpu.VMEM((2, num_kv_pages_per_block, *pages.shape[1:]), pages.dtype),
        "semaphores": pltpu.SemaphoreType.DMA((2,)),
        "max_score": pltpu.VMEM((num_kv_heads, num_rows, 1), jnp.float32),
        "weight_sum": pltpu.VMEM((num_kv_heads, num_rows, 1), jnp.float32),
        "weighted_values": pltpu.VMEM((num_kv_heads, num_rows, head_dim), jnp.float32),
    }
    if lookahead:
        key_padding = -num_tokens % LOOKAHEAD_BLOCK
        query_span_ends = jnp.pad(lookahead.bidirectional_ends, (0, query_padding))
        key_span_ends = jnp.pad(lookahead.bidirectional_ends, (0, key_padding)).reshape(-1, 1, LOOKAHEAD_BLOCK)
        new_kv = jnp.pad(lookahead.new_kv, ((0, key_padding), (0, 0))).reshape(len(key_span_ends), LOOKAHEAD_BLOCK, -1)
        scalars["max_span_ends"] = query_span_ends.reshape(num_blocks, -1).max(1)
        inputs["query_span_ends"] = _Input(
            query_span_ends.repeat(heads_per_kv)[:, None], pl.BlockSpec((num_rows, 1), lambda index, *_: (index, 0))
        )
        inputs["key_span_ends"] = _Input(key_span_ends, pl.BlockSpec(key_span_ends.shape, lambda *_: (0, 0, 0)))
        inputs["new_kv"] = _Input(new_kv, IN_HBM)
        scratch["new_kv_buffer"] = pltpu.VMEM(new_kv.shape[1:], new_kv.dtype)

    def kernel(*refs: Any) -> None:
        names = [*scalars, *inputs, "output", *scratch]  # in the order that Pallas passes them
        named_refs = _Refs(**dict(zip(names, refs, strict=True)))
        _QueryBlock(named_refs, scale=sm_scale, window=sliding_window, soft_cap=soft_cap).run()

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(scalars),
        grid=(num_blocks,),
        in_specs=[operand.block_spec for operand in inputs.values()],
        out_specs=query_spec,
        scratch_shapes=list(scratch.values()),
    )
    output_shape = jax.ShapeDtypeStruct(queries.shape, q.dtype)
    call = pl.pallas_call(
        kernel,
        output_shape,
        grid_spec=grid_spec,
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit_bytes),
        name="row_ragged_paged_attention",
    )
    arrays = [operand.array for operand in inputs.values()]
    output = call(*scalars.values(), *arrays)
    output = output.reshape(num_kv_heads, -1, heads_per_kv, head_dim).swapaxes(0, 1)
    return output.reshape(padded_q.shape)[:num_tokens]


class _QueryBlock:
    """The kernel's body. It takes one block of tokens, whichever requests they belong to."""

    def __init__(self, refs: _Refs, *, scale: float, window: int | None, soft_cap: float | None) -> None:
        self.refs = refs
        self.scale = scale
        self.window = window
        self.soft_cap = soft_cap
        self.num_kv_heads, self.num_rows, self.head_dim = refs.queries.shape
        _, self.pages_per_block, self.page_size, _ = refs.page_buffers.shape
        self.keys_per_block = self.pages_per_block * self.page_size
        self.first_token = pl.program_id(0) * QUERY_BLOCK
        heads_per_kv = self.num_rows // QUERY_BLOCK
        self.row_tokens = self.first_token + _iota((self.num_rows, 1), axis=0) // heads_per_kv  # indices in the batch

    def run(self) -> None:
        refs = self.refs
        refs.max_score[...] = jnp.full_like(refs.max_score, MASKED_SCORE)
        refs.weight_sum[...] = jnp.zeros_like(refs.weight_sum)
        refs.weighted_values[...] = jnp.zeros_like(refs.weighted_values)

        pl.loop(0, refs.num_seqs[0])(self._attend_request)
        if refs.new_kv is not None:
            first_block = self.first_token // LOOKAHEAD_BLOCK
            end_block = pl.cdiv(refs.max_span_ends[pl.program_id(0)], LOOKAHEAD_BLOCK)
            pl.loop(first_block, end_block)(self._attend_ahead)

        # Only a padding row's sum is below 1.
        output = refs.weighted_values[...] / jnp.maximum(refs.weight_sum[...], 1)
        refs.output[...] = output.astype(refs.output.dtype)

    def _attend_request(self, request: Any) -> None:
        """Over the request's pages. One block of them loads while the block before it is used."""
        refs = self.refs
        start = jnp.maximum(refs.query_start_loc[request], self.first_token)
        end = jnp.minimum(refs.query_start_loc[request + 1], self.first_token + QUERY_BLOCK)
        offset = refs.seq_lens[request] - refs.query_start_loc[request + 1]  # a token's position, less its index

        @pl.when(start < end)
        def if_it_has_tokens_here() -> None:
            first_block = jnp.maximum(start + offset - self.window + 1, 0) // self.keys_per_block if self.window else 0
            end_block = pl.cdiv(end + offset, self.keys_per_block)
            self._start_loading(request, first_block)

            @pl.loop(first_block, end_block)
            def attend_block(block: Any) -> None:
                pl.when(block + 1 < end_block)(partial(self._start_loading, request, block + 1))
                self._attend_pages(request, block)

    def _page_copies(self, request: Any, block: Any) -> list[Any]:
        """The copies that bring a block of a request's pages into a buffer. Past its end, the last page repeats."""
        refs = self.refs
        last_column = (refs.seq_lens[request] - 1) // self.page_size
        copies = []
        for index in range(self.pages_per_block):
            page = refs.page_table[request, jnp.minimum(block * self.pages_per_block + index, last_column)]
            destination = refs.page_buffers.at[block % 2, index]
            copies.append(pltpu.make_async_copy(refs.pages.at[page], destination, refs.semaphores.at[block % 2]))
        return copies

    def _start_loading(self, request: Any, block: Any) -> None:
        for copy in self._page_copies(request, block):
            copy.start()

    def _attend_pages(self, request: Any, block: Any) -> None:
        refs = self.refs
        for copy in self._page_copies(request, block):
            copy.wait()
        seq_len = refs.seq_lens[request]
        query_end = refs.query_start_loc[request + 1]
        query_positions = self.row_tokens + seq_len - query_end
        distance = query_positions - block * self.keys_per_block - _iota((self.num_rows, self.keys_per_block), axis=1)
        in_request = (self.row_tokens >= refs.query_start_loc[request]) & (self.row_tokens < query_end)
        visible = in_request & (distance >= 0)
        if self.window:
            visible &= distance < self.window
        is_written = block * self.keys_per_block + _iota((self.keys_per_block, self.head_dim), axis=0) < seq_len

        def read_lanes(lanes: slice) -> jax.Array:
            stored = refs.page_buffers[block % 2, :, :, lanes].astype(jnp.float32)
            stored = stored.reshape(self.keys_per_block, self.head_dim)
            return jnp.where(is_written, stored, 0).astype(refs.queries.dtype)

        self._accumulate(read_lanes, visible)

    def _attend_ahead(self, block: Any) -> None:
        """Over one block of the step's own rows, for the later tokens of each query's span."""
        refs = self.refs
        copy = pltpu.make_async_copy(refs.new_kv.at[block], refs.new_kv_buffer, refs.semaphores.at[0])
        copy.start()
        copy.wait()
        key_tokens = block * LOOKAHEAD_BLOCK + _iota((self.num_rows, LOOKAHEAD_BLOCK), axis=1)
        is_ahead = (self.row_tokens < key_tokens) & (key_tokens < refs.query_span_ends[...])
        in_same_span = refs.key_span_ends[block] == refs.query_span_ends[...]
        self._accumulate(lambda lanes: refs.new_kv_buffer[:, lanes], is_ahead & in_same_span)

    def _accumulate(self, read_lanes: Callable[[slice], jax.Array], visible: jax.Array) -> None:
        """Add a block to the online softmax. `read_lanes` gives [keys, dim] from a slice of the block's rows."""
        refs = self.refs
        for head in range(self.num_kv_heads):
            queries = refs.queries[head]
            keys = read_lanes(self._lanes(2 * head))
            scores = jnp.einsum("qd,kd->qk", queries, keys, preferred_element_type=jnp.float32) * self.scale
            if self.soft_cap:
                scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
            scores = jnp.where(visible, scores, MASKED_SCORE)
            max_score = jnp.maximum(refs.max_score[head], scores.max(1, keepdims=True))
            weights = jnp.where(visible, jnp.exp(scores - max_score), 0)
            rescale = jnp.exp(refs.max_score[head] - max_score)
            narrow_weights = weights.astype(queries.dtype)
            values = read_lanes(self._lanes(2 * head + 1))
            weighted_values = jnp.dot(narrow_weights, values, preferred_element_type=jnp.float32)
            weight_sum = rescale * refs.weight_sum[head] + weights.sum(1, keepdims=True)
            refs.max_score[head] = max_score
            refs.weight_sum[head] = weight_sum
            refs.weighted_values[head] = rescale * refs.weighted_values[head] + weighted_values

    def _lanes(self, index: int) -> slice:
        """A row holds the first head's key, then its value, then the next head's key, and so on."""
        return slice(index * self.head_dim, (index + 1) * self.head_dim)


def _iota(shape: tuple[int, int], axis: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)
