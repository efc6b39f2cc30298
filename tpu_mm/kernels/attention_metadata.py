"""Where a step's tokens lie in the KV cache. Both the PyTorch layers and the JAX kernels read it."""

from typing import Any, NamedTuple

from tpu_mm.scheduling.output import NO_STATE

__all__ = ["NO_STATE", "AttentionMetadata", "RecurrentMetadata", "StepMetadata"]


class AttentionMetadata(NamedTuple):
    """The same for all layers of a cache group. The fields are int32 tensors in a model, and JAX arrays in a kernel."""

    slot_mapping: Any  # [tokens] where each token's KV goes. A padding token's is past the end, so its write is dropped
    seq_lens: Any  # [requests] each request's context, this step's tokens included
    page_table: Any  # [requests, pages for each request]
    query_start_loc: Any  # [requests + 1] where each request's tokens start in the batch
    num_seqs: Any  # [1] how many of the requests are not padding
    # [tokens] where each token's bidirectional span ends in the batch, or 0. A token also attends to later tokens with
    # the same end. None for a causal model.
    bidirectional_ends: Any = None


class RecurrentMetadata(NamedTuple):
    """A step's tokens, cut into segments. A page of a recurrent layer holds one state.

    A segment starts from the state in its source page, and leaves its last state in its target page. The result must
    be as if the segments ran in order: one may read a page that an earlier one wrote, or write one that it read.
    """

    segment_start_loc: Any  # [segments + 1] where each segment's tokens start in the batch. Padding has no tokens
    sources: Any  # [segments] a page, or NO_STATE
    targets: Any  # [segments]
    num_segments: Any  # [1] how many are not padding
    # [1] so many segments come first that have one token, and update in place a page that no other segment uses.
    num_decodes: Any


class CrossAttentionMetadata(NamedTuple):
    """A page of a cross-attention layer holds one item's keys and values: the real ones, and then any padding."""

    page_table: Any  # [requests, items] the page of each item of a request's prompt
    num_real_keys: Any  # [requests, items] 0 past its last item
    page_size: Any  # [1] an item's keys, with its padding
    query_start_loc: Any  # [requests + 1]
    # [tokens] each, as in `SeenItems`. A token with an empty range attends to nothing.
    first_item: Any
    end_item: Any
    sees_padding: Any


class StepMetadata(NamedTuple):
    """For each cache group."""

    attention: dict[int, AttentionMetadata]  # by the group's window, which is 0 for full attention
    recurrent: RecurrentMetadata | None = None
    cross_attention: CrossAttentionMetadata | None = None
