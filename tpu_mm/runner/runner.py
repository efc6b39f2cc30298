"""Runs plans on the device. Starting a step only queues its work."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from precompile.target import Target
from tpu_mm.models.contract import Model
from tpu_mm.models.encoders.encoder import SEGMENT_IDS, Graphs
from tpu_mm.records.plan import Encode, Plan, Result, Sampled
from tpu_mm.records.tally import Padding
from tpu_mm.runner import graphs
from tpu_mm.runner.buckets import batches, fitting
from tpu_mm.runner.settings import SlotSettings, all_allowed, empty_settings
from tpu_mm.runner.shapes import Shapes
from tpu_mm.runner.slots import Batch, Slots, empty_batch


class Step:
    """A step that may still be running."""

    def __init__(self, sampled: Result | None, last_written: Any) -> None:
        self._sampled, self._last_written = sampled, last_written

    def result(self) -> Result | None:
        if self._sampled is None:
            # Wait all the same, or the host would queue a long prefill far ahead of the device.
            jax.block_until_ready(self._last_written)
            return None
        return jax.device_get(self._sampled)


class Runner:
    _pages: Any
    _pool: Any
    _slot_state: Any
    _unsampled: tuple[jax.Array, Any, np.ndarray | None]  # `_sample`'s arguments, while they wait for masks

    def __init__(
        self, model: Model, shapes: Shapes, target: Target, executables: Mapping[str, Any], weights: Mapping[str, Any]
    ) -> None:
        self.shapes, self.executables = shapes, executables
        self._model, self._weights = model, weights
        self._slots = Slots(shapes, model.position_axes)
        self._settings = SlotSettings(shapes.slots, model.decoder.vocab)
        self._all_allowed = {
            bucket: _everywhere(all_allowed(bucket, model.decoder.vocab), target) for bucket in shapes.request_buckets
        }
        self.decoder_padding, self.encoder_padding = Padding(), Padding()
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
            batch = empty_batch(shapes, self._model.position_axes, bucket)
            batch.count[0] = batch.kv_lens[0] = batch.starts[1:] = 1  # the Pallas kernel needs a request
            hidden = self._decode(batch)
        for bucket in shapes.request_buckets:
            self._sample(hidden, empty_settings(bucket, shapes.slots), None)
        if self._model.labels:
            jax.block_until_ready(self.executables[graphs.CLASSIFY](self._weights, hidden))
        jax.block_until_ready((self._pool, self._slot_state))

    def start(self, plan: Plan) -> Step:
        for join in plan.joins:
            self._slots.join(join)
            if rows := self._settings.join(join):
                self._slot_state = self.executables[graphs.SEAT](self._slot_state, np.int32(join.slot), *rows)
        for slot, pages in plan.new_pages:
            self._slots.add_pages(slot, pages)
        for encoder, buckets in self.shapes.encoder_buckets.items():
            encodes = [encode for encode in plan.encodes if encode.encoder == encoder]
            sizes = [encode.piece.rows for encode in encodes]
            for part in batches(buckets, sizes):
                self._encode(encoder, encodes[part], bucket := fitting(buckets, sum(sizes[part])))
                self.encoder_padding.add(bucket, sum(sizes[part]))
        if not plan.slots:
            return Step(None, None)

        batch, slots, drawn = self._slots.advance(plan, fitting(self.shapes.token_buckets, sum(plan.counts)))
        hidden = self._decode(batch)
        self.decoder_padding.add(len(batch.token_ids), sum(plan.counts))
        if not len(slots):
            return Step(None, hidden)
        if self._model.labels:
            return Step(self.executables[graphs.CLASSIFY](self._weights, hidden), hidden)
        inputs = self._settings.pack(slots, drawn, fitting(self.shapes.request_buckets, len(slots)))
        if plan.constrained:
            self._unsampled = hidden, *inputs
            return Step(None, hidden)
        return Step(self._sample(hidden, *inputs), hidden)

    def sample(self, masks: Mapping[int, np.ndarray]) -> Step:
        """Finish a step whose plan has constrained rows, with the tokens that each may draw."""
        hidden, settings, allowed = self._unsampled
        allowed = all_allowed(len(settings.slot), self._model.decoder.vocab) if allowed is None else allowed
        for row, mask in masks.items():
            allowed[row] = mask[: allowed.shape[1]]
        return Step(self._sample(hidden, settings, allowed), hidden)

    def _encode(self, encoder: str, encodes: Sequence[Encode], bucket: int) -> None:
        inputs = pack_pieces(self._model.graph_inputs(encoder), encodes, bucket, self.shapes.pool_rows)
        self._pool = self.executables[graphs.encode_name(encoder, bucket)](self._weights, self._pool, *inputs)

    def _decode(self, batch: Batch) -> jax.Array:
        executable = self.executables[graphs.decode_name(len(batch.token_ids))]
        hidden, self._pages = executable(self._weights, self._pages, self._pool, self._slot_state.last_token, batch)
        return hidden

    def _sample(self, hidden: jax.Array, settings: Any, allowed: np.ndarray | None) -> Sampled:
        bucket = len(settings.slot)
        mask = self._all_allowed[bucket] if allowed is None else allowed
        executable = self.executables[graphs.sample_name(bucket)]
        sampled, self._slot_state = executable(self._weights, self._slot_state, hidden, settings, mask)
        return sampled


def _everywhere(array: np.ndarray, target: Target) -> jax.Array:
    """On several hosts, device_put would compile a graph to check that they all passed the same."""
    return jax.make_array_from_callback(array.shape, target.sharding(), array.__getitem__)


def pack_pieces(
    encoder: Graphs, encodes: Sequence[Encode], bucket: int, pool_size: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The pieces' kwargs, joined and padded with zeros, and the pool row of each embedding."""
    kwargs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in encoder.shapes(bucket).items()}
    pool_rows, done = np.full(bucket, pool_size, np.int32), 0
    for number, encode in enumerate(encodes):
        start, done = done, done + encode.piece.rows
        pool_rows[start:done] = encode.pool_rows
        for name, array in kwargs.items():
            # Counting down to the padding's 0 keeps the segments sorted, which lets the kernel skip blocks.
            value = len(encodes) - number if name == SEGMENT_IDS else encode.piece.kwargs[name]
            array[start * len(array) // bucket : done * len(array) // bucket] = value
    return kwargs, pool_rows
