"""Runs plans on the device. Starting a step only queues its work."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import jax
import numpy as np

from precompile.target import Target
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS, EncoderBuckets
from tpu_mm.models.interfaces import Model
from tpu_mm.runner import graphs
from tpu_mm.runner.input_batch import InputBatch, SamplingBatch, all_allowed, settings_packing, unpack_sampled
from tpu_mm.runner.shapes import Shapes
from tpu_mm.scheduling.limits import padded_size
from tpu_mm.scheduling.output import EncoderInput, ModelRunnerOutput, PaddingStats, PoolerOutput, SchedulerOutput


class PendingStep:
    """A step that may still be running."""

    def __init__(self, last_written: jax.Array | None, sampled: bool = False, scored: bool = False) -> None:
        self._array, self._sampled, self._scored = last_written, sampled, scored

    def done(self) -> bool:
        return self._awaited is None or self._awaited.is_ready()

    def result(self) -> ModelRunnerOutput | None:
        if self._sampled or self._scored:
            return (unpack_sampled if self._sampled else PoolerOutput)(np.asarray(self._array))
        # Wait all the same, or the host would queue a long prefill far ahead of the device.
        jax.block_until_ready(self._awaited)
        return None

    @property
    def _awaited(self) -> Any:
        """The pool is gone once a later step has taken it over."""
        return None if self._array is None or self._array.is_deleted() else self._array


class ModelRunner:
    _pages: Any
    _pool: Any
    _slot_state: Any
    _unsampled: tuple[jax.Array, np.ndarray, np.ndarray | None]  # `_sample`'s arguments, while they wait for masks

    def __init__(self, model: Model, shapes: Shapes, target: Target, executables: Mapping[str, Any]) -> None:
        """The executables have their weights bound."""
        self.shapes, self.executables, self._model = shapes, executables, model
        self._slots = InputBatch(shapes, model.position_axes)
        self._settings = SamplingBatch(shapes.max_num_seqs, model.decoder.vocab_size)
        self._all_allowed = {
            bucket: _everywhere(all_allowed(bucket, model.decoder.vocab_size), target)
            for bucket in shapes.request_buckets
        }
        self.decoder_padding, self.encoder_padding = PaddingStats(), PaddingStats()
        self.reset()

    def reset(self) -> None:
        """Start from an empty device state."""
        self._pages = self._pool = self._slot_state = None  # free the old first: there is no room for both
        self._pages, self._pool, self._slot_state = jax.block_until_ready(self.executables[graphs.ALLOCATE]())

    def warm_up(self) -> None:
        """Run each graph on padding. A first run loads a program onto a TPU, and shows whether it fits."""
        shapes = self.shapes
        for encoder, buckets in shapes.encoder_buckets.items():
            for bucket in buckets:
                self._encode(encoder, [], bucket)
        for bucket in shapes.token_buckets:
            batch = self._slots.packings[bucket].fields(packed := self._slots.packings[bucket].usual.copy())
            batch.num_seqs[0] = batch.seq_lens[0] = batch.query_start_loc[1:] = 1  # the Pallas kernel needs a request
            hidden = self._decode(
                bucket, packed, np.zeros((shapes.max_num_seqs, shapes.max_pages_per_request), np.int32)
            )
        for bucket in shapes.request_buckets:
            self._sample(hidden, settings_packing(bucket, shapes.max_num_seqs).usual, None)
        if self._model.num_labels:
            jax.block_until_ready(self.executables[graphs.CLASSIFY](hidden))
        jax.block_until_ready((self._pool, self._slot_state))

    def execute_model(self, plan: SchedulerOutput) -> PendingStep:
        for join in plan.new_requests:
            self._slots.join(join)
            if rows := self._settings.join(join):
                self._slot_state = self.executables[graphs.SEAT](self._slot_state, np.int32(join.slot), *rows)
        for slot, pages in plan.new_pages:
            self._slots.add_pages(slot, pages)
        for (encoder, _), run in groupby(plan.encoder_inputs, lambda each: (each.encoder, each.batch)):
            encodes = list(run)
            size = sum(encode.unit.num_embeds for encode in encodes)
            self._encode(encoder, encodes, bucket := padded_size(self.shapes.encoder_buckets[encoder], size))
            self.encoder_padding.add(bucket, size)
        if not plan.slots:
            return PendingStep(self._pool if plan.encoder_inputs else None)

        tokens = sum(plan.num_scheduled_tokens)
        batch, slots, drawn = self._slots.advance(plan, bucket := padded_size(self.shapes.token_buckets, tokens))
        hidden = self._decode(bucket, *batch)
        self.decoder_padding.add(bucket, tokens)
        if not len(slots):
            return PendingStep(hidden)
        if self._model.num_labels:
            return PendingStep(self.executables[graphs.CLASSIFY](hidden).logits, scored=True)
        inputs = self._settings.pack(slots, drawn, padded_size(self.shapes.request_buckets, len(slots)))
        if plan.constrained:
            self._unsampled = hidden, *inputs
            return PendingStep(hidden)
        return self._sample(hidden, *inputs)

    def sample_tokens(self, masks: Mapping[int, np.ndarray | None]) -> PendingStep:
        """Finish a step whose plan has constrained rows, with the tokens that each may draw. None draws nothing."""
        hidden, settings, allowed = self._unsampled
        allowed = all_allowed(len(settings), self._model.decoder.vocab_size) if allowed is None else allowed
        for row, mask in masks.items():
            if mask is None:
                self._slots.rewind(self._settings.withdraw(settings, row))
            else:
                allowed[row] = mask[: allowed.shape[1]]
        return self._sample(hidden, settings, allowed)

    def _encode(self, encoder: str, encodes: Sequence[EncoderInput], bucket: int) -> None:
        inputs = pack_units(self._model.graph_inputs(encoder), encodes, bucket, self.shapes.encoder_cache_size)
        self._pool = self.executables[graphs.encode_name(encoder, bucket)](self._pool, *inputs)

    def _decode(self, bucket: int, *inputs: np.ndarray) -> jax.Array:
        executable = self.executables[graphs.decode_name(bucket)]
        hidden, self._pages = executable(self._pages, self._pool, self._slot_state.last_token, *inputs)
        return hidden

    def _sample(self, hidden: jax.Array, settings: np.ndarray, allowed: np.ndarray | None) -> PendingStep:
        bucket = len(settings)
        mask = self._all_allowed[bucket] if allowed is None else allowed
        executable = self.executables[graphs.sample_name(bucket)]
        sampled, self._slot_state = executable(self._slot_state, hidden, settings, mask)
        sampled.copy_to_host_async()  # so that it is there when it is asked for
        return PendingStep(sampled, sampled=True)


def _everywhere(array: np.ndarray, target: Target) -> jax.Array:
    """On several hosts, device_put would compile a graph to check that they all passed the same."""
    return jax.make_array_from_callback(array.shape, target.sharding(), array.__getitem__)


def pack_units(
    encoder: EncoderBuckets, encodes: Sequence[EncoderInput], bucket: int, pool_size: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The pieces' kwargs, joined and padded with zeros, and the pool row of each embedding."""
    kwargs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in encoder.shapes(bucket).items()}
    pool_rows, done = np.full(bucket, pool_size, np.int32), 0
    for number, encode in enumerate(encodes):
        start, done = done, done + encode.unit.num_embeds
        pool_rows[start:done] = encode.pool_rows
        for name, array in kwargs.items():
            # Counting down to the padding's 0 keeps the segments sorted, which lets the kernel skip blocks.
            value = len(encodes) - number if name == SEGMENT_IDS else encode.unit.kwargs[name]
            array[start * len(array) // bucket : done * len(array) // bucket] = value
    return kwargs, pool_rows
