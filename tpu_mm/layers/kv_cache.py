"""What a decoder's layer says of its cache, and how it reads and writes that cache in a step.

The specs are all that the engine knows of a layer. Its maths is its own module's.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from precompile.marker import mark
from tpu_mm.kernels.attention_metadata import AttentionMetadata, RecurrentMetadata, StepMetadata
from tpu_mm.kernels.cross_attention import CrossPages
from tpu_mm.layers.attention import Attend
from tpu_mm.layers.cross_attention import CrossAttentionCache
from tpu_mm.layers.linear import Axes, Heads


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values in pages: of every token, or with a window, of the latest."""

    heads: Heads
    window: int | None = None
    sees_spans: bool = True  # whether a model's bidirectional spans apply to this layer


class StateSpec(NamedTuple):
    """One array of a recurrent layer's state, for one request. It is padded and split as a parameter would be."""

    shape: tuple[int, ...]
    axes: Axes = ()
    heads: Heads | None = None  # what a query_heads or kv_heads axis is made of
    dtype: str | None = None  # None for the model's


@dataclass(frozen=True)
class RecurrentSpec:
    """A state whose size does not depend on the context."""

    states: tuple[StateSpec, ...]


@dataclass(frozen=True)
class CrossAttentionSpec:
    """The keys and values of a request's items. The encode graph makes them, with the layer's `CrossAttention`."""

    heads: Heads


@dataclass(frozen=True)
class SharedSpec:
    """No cache of its own: the layer attends over the keys and values of an earlier one."""

    layer: int


KVCacheSpec = AttentionSpec | RecurrentSpec | CrossAttentionSpec | SharedSpec


@dataclass
class RecurrentCache:
    """A recurrent layer's kernel takes `states` and `metadata`, and the layer puts the new arrays in their place."""

    states: list[Tensor]  # [pages, *padded shape] for each `StateSpec`
    metadata: RecurrentMetadata


LayerCache = Attend | RecurrentCache | CrossAttentionCache | None  # None for cross-attention, where no media are taken


@dataclass
class KVCache:
    """Each layer's arrays, and where this step's tokens lie in them. Running a layer replaces its arrays."""

    specs: list[KVCacheSpec]
    arrays: list[list[Tensor]]
    metadata: StepMetadata
    cross_pages: dict[int, CrossPages] = field(default_factory=dict)  # by layer. A step only reads them
    whole: bool = False  # whether every token's hidden state is wanted, and not only each request's last
    _new_kv: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # this step's, by layer

    def layer(self, index: int, soft_cap: float | None = None) -> LayerCache:
        """What the layer's `forward` takes. A layer that shares a cache gives its `Attend` None for keys and values."""
        spec = self.specs[index]
        if isinstance(spec, RecurrentSpec):
            assert self.metadata.recurrent
            return RecurrentCache(self.arrays[index], self.metadata.recurrent)
        if isinstance(spec, CrossAttentionSpec):
            metadata = self.metadata.cross_attention
            return CrossAttentionCache(self.cross_pages[index], metadata) if metadata else None

        def write_and_attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            self._new_kv[index] = (k, v)
            return self._attend(index, q, scale=scale, soft_cap=soft_cap, write=True)

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            assert isinstance(spec, SharedSpec)
            return self._attend(spec.layer, q, scale=scale, soft_cap=soft_cap, write=False)

        return attend if isinstance(spec, SharedSpec) else write_and_attend

    def last_tokens(self) -> "LastTokens | None":
        """For layers that only read the cache. None if every token is wanted, or there are no more than requests."""
        any_group = next(iter(self.metadata.attention.values()))
        query_ends = any_group.query_start_loc[1:]
        num_tokens = len(any_group.slot_mapping)
        num_requests = len(query_ends)
        if self.whole or num_tokens <= num_requests:
            return None
        counting = torch.arange(num_tokens, dtype=query_ends.dtype, device=query_ends.device)
        indices = (query_ends - 1).clamp(min=0)
        requests = (query_ends[:-1] <= counting[:, None]).sum(1, dtype=query_ends.dtype)
        by_window = {
            window: metadata._replace(
                slot_mapping=metadata.slot_mapping.index_select(0, indices),
                query_start_loc=torch.minimum(counting[: num_requests + 1], metadata.num_seqs),
                bidirectional_ends=None,  # a chunk ends inside no span, so its last token has none to see ahead
            )
            for window, metadata in self.metadata.attention.items()
        }
        kv = KVCache(self.specs, self.arrays, self.metadata._replace(attention=by_window))
        for layer, (k, v) in self._new_kv.items():
            kv._new_kv[layer] = (k.index_select(0, indices), v.index_select(0, indices))
        return LastTokens(kv, indices, requests)

    def _attend(self, owner: int, q: Tensor, *, scale: float, soft_cap: float | None, write: bool) -> Tensor:
        spec = self.specs[owner]
        assert isinstance(spec, AttentionSpec)
        metadata: AttentionMetadata = self.metadata.attention[spec.window or 0]
        if not spec.sees_spans:
            metadata = metadata._replace(bidirectional_ends=None)
        metadata_fields = [tensor for tensor in metadata if tensor is not None]  # only the last may be None
        (pages,) = self.arrays[owner]
        results = [(q.shape, q.dtype), (pages.shape, pages.dtype)]
        output, *written = mark(
            "paged_attention",
            operands=[q, *self._new_kv[owner], pages, *metadata_fields],
            results=results if write else results[:1],
            scale=scale,
            window=spec.window,
            soft_cap=soft_cap,
            write=write,
        )
        if write:
            self.arrays[owner] = written
        return output


@dataclass(frozen=True)
class LastTokens:
    """A step cut down to the last token of each request."""

    kv: KVCache
    indices: Tensor  # [requests] where those tokens lie in the whole step
    requests: Tensor  # [tokens] the request of each token of the whole step

    def select(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self.indices)

    def spread(self, by_request: Tensor) -> Tensor:
        """Gives each token of the whole step the row of its request's last token."""
        return by_request.index_select(0, self.requests)
