"""Reads the hidden states of a step's prompt tokens: for their logprobs, or for an embedding that averages them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np

from tpu_mm.runner import graphs
from tpu_mm.runner.input_batch import unpack_sampled
from tpu_mm.runner.shapes import LOGPROB_BLOCK
from tpu_mm.scheduling.output import PoolerOutput, PromptRead, ReadOutput

PendingReads = Callable[[], list[ReadOutput]]  # it waits for the device


def start_logprobs(
    executables: Mapping[str, Any], hidden_states: jax.Array, reads: Sequence[PromptRead]
) -> PendingReads:
    """The requests' tokens share blocks, so the device never holds the logits of more than one block."""
    indices = np.concatenate([read.batch_indices for read in reads])
    token_ids = np.concatenate([read.next_token_ids for read in reads])
    num_top = np.concatenate([np.full(len(read.positions), read.num_top) for read in reads])
    columns = np.pad(np.stack([indices, token_ids, num_top]), ((0, 0), (0, -len(indices) % LOGPROB_BLOCK)))
    tables = [
        logprobs_of_block(executables, hidden_states, block)
        for block in np.hsplit(columns.astype(np.int32), columns.shape[1] // LOGPROB_BLOCK)
    ]

    def collect() -> list[ReadOutput]:
        table = np.concatenate([np.asarray(block) for block in tables])
        starts = accumulate((len(read.positions) for read in reads), initial=0)
        return [
            ReadOutput(read.request_id, read.positions, unpack_sampled(table[start:end]))
            for read, (start, end) in zip(reads, pairwise(starts))
        ]

    return collect


def logprobs_of_block(executables: Mapping[str, Any], hidden_states: jax.Array, block: np.ndarray) -> jax.Array:
    """`block` is [3, LOGPROB_BLOCK]: indices into the step, the tokens that follow, and how many others to report."""
    indices, token_ids, num_top = block
    gathered = executables[graphs.gather_name(hidden_states.shape[0])](hidden_states, indices)
    table: jax.Array = executables[graphs.LOGPROBS](gathered, token_ids, num_top)
    table.copy_to_host_async()
    return table


def start_sums(hidden_states: jax.Array, reads: Sequence[PromptRead]) -> PendingReads:
    """The host adds them up, so no sum has to outlast a preemption on the device."""
    hidden_states.copy_to_host_async()

    def collect() -> list[ReadOutput]:
        on_host = np.asarray(hidden_states)
        outputs = []
        for read in reads:
            total = on_host[read.batch_indices].astype(np.float32).sum(axis=0, keepdims=True)
            outputs.append(ReadOutput(read.request_id, read.positions, PoolerOutput(total)))
        return outputs

    return collect
