"""Where a step's tokens lie in the KV cache. Both the PyTorch layers and the JAX kernels read it."""

from typing import Any, NamedTuple


class AttentionMetadata(NamedTuple):
    """The same for every layer of a step. The fields are int32 tensors in a model, and JAX arrays in a kernel."""

    slot_mapping: Any  # [tokens] where each token's KV goes. A padding token's is past the end, so its write is dropped
    seq_lens: Any  # [requests] each request's context, this step's tokens included
    page_table: Any  # [requests, pages for each request]
    query_start_loc: Any  # [requests + 1] where each request's tokens start in the batch
    num_seqs: Any  # [1] how many of the requests are not padding
    # [tokens] where each token's bidirectional span ends in the batch, or 0. A token also attends to later tokens with
    # the same end. None for a causal model.
    bidirectional_ends: Any = None
