"""The engine with a few lines of NumPy in place of its graphs, for tests that need tokens and no model.

Run as a script, it is the tpu-mm command. The inputs, the scheduler, the runner's packing and the outputs are real.
An answer follows from every token, position and pixel of its prompt, by way of the KV pages and the pool, so a wrong
input or a wrong cache hit still changes it. The sampler has masks, `logit_bias` and seeds, and no other option.
"""

from functools import cache, partial

import numpy as np

from tpu_mm.cli.main import main
from tpu_mm.engine import engine
from tpu_mm.kernels.sampling import SlotState
from tpu_mm.models.encoders.encoder import SEGMENT_IDS
from tpu_mm.records.request import TEXT
from tpu_mm.records.sampling_params import MAX_LOGPROBS
from tpu_mm.runner import graphs
from tpu_mm.runner.runner import Runner
from tpu_mm.runner.settings import settings_packing
from tpu_mm.runner.slots import ON_DEVICE, batch_packing


class Result(np.ndarray):
    """With as much of a JAX array as the runner uses."""

    def is_ready(self):
        return True

    def is_deleted(self):
        return False

    def copy_to_host_async(self):
        pass


@cache
def weights(count):
    return np.random.default_rng(0).standard_normal(count)


class Script:
    """A token's KV, a row of the pool and a hidden state are one number each."""

    def __init__(self, setup):
        self.shapes, self.vocab = setup.shapes, setup.model.decoder.vocab

    def allocate(self):
        shapes = self.shapes
        pages = np.zeros(shapes.kv_pages * shapes.page_size + 1)  # padding writes one past the end
        pool = np.zeros(shapes.pool_rows + 1).view(Result)
        slots = SlotState(np.zeros(shapes.slots, np.int32), seen=None, bias=np.zeros((shapes.slots, self.vocab)))
        return pages, pool, slots

    def seat(self, slots, slot, seen, bias):
        slots.bias[slot] = bias
        return slots

    def encode(self, pool, kwargs, rows):
        embeddings = np.zeros(len(rows))
        for name in kwargs.keys() - {SEGMENT_IDS}:
            flat = kwargs[name].reshape(len(kwargs[name]), -1)
            parts = flat @ weights(flat.shape[1]) / flat.shape[1] ** 0.5  # of each tile, patch or frame
            embeddings += parts.repeat(len(rows)).reshape(len(rows), -1).sum(axis=1) / len(rows)
        pool[rows] = embeddings
        return pool

    def decode(self, packing, pages, pool, last_token, packed, page_table):
        batch, page_size = packing.fields(packed), self.shapes.page_size
        tokens = np.where(batch.token_ids == ON_DEVICE, last_token[batch.slots], batch.token_ids)
        merged = np.where(batch.pool_rows == TEXT, tokens, pool[batch.pool_rows])
        pages[batch.kv_slots] = merged + np.sin(batch.positions.sum(axis=0))
        hidden = np.zeros(self.shapes.slots).view(Result)
        for row, place in enumerate(batch.sample_places[: batch.count[0]]):
            request = np.searchsorted(batch.starts, place, side="right") - 1
            context = np.arange(batch.kv_lens[request])
            kv = pages[page_table[request, context // page_size] * page_size + context % page_size]
            hidden[row] = kv @ weights(self.shapes.max_length)[context]
        return hidden, pages

    def sample(self, packing, slots, hidden, packed, allowed):
        settings = packing.fields(packed)
        table = np.zeros((len(packed), 3 + 2 * MAX_LOGPROBS), np.int32)
        for row in np.flatnonzero(settings.slot < self.shapes.slots):
            logits = 2 * np.sin(hidden[row] * weights(self.vocab) + np.arange(self.vocab))
            noise = np.random.default_rng([*settings.seed[row], settings.drawn[row]]).gumbel(size=self.vocab)
            scores = (
                logits + settings.adjusted[row] * slots.bias[settings.slot[row]] + settings.temperature[row] * noise
            )
            mask = np.unpackbits(np.asarray(allowed)[row].view(np.uint8), count=self.vocab, bitorder="little")
            token = np.where(mask, scores, -np.inf).argmax()
            slots.last_token[settings.slot[row]] = token

            logprobs = (logits - np.logaddexp.reduce(logits)).astype(np.float32)
            bits, top = logprobs.view(np.int32), np.argsort(-logprobs)[:MAX_LOGPROBS]
            rank = (logprobs > logprobs[token]).sum() + 1
            table[row] = [token, bits[token], rank, *top, *bits[top]]  # as `pack_sampled` lays them out
        return table.view(Result), slots


def start_runner(setup):
    setup.announce()
    script, shapes = Script(setup), setup.shapes
    executables = {graphs.ALLOCATE: script.allocate, graphs.SEAT: script.seat}
    for encoder, buckets in shapes.encoder_buckets.items():
        executables |= {graphs.encode_name(encoder, rows): script.encode for rows in buckets}
    for tokens in shapes.token_buckets:
        packing = batch_packing(shapes, setup.model.position_axes, tokens)
        executables[graphs.decode_name(tokens)] = partial(script.decode, packing)
    for requests in shapes.request_buckets:
        executables[graphs.sample_name(requests)] = partial(script.sample, settings_packing(requests, shapes.slots))
    return Runner(setup.model, shapes, setup.target, executables)


def run_scripted_command():
    engine.start_runner = start_runner
    main()


if __name__ == "__main__":
    run_scripted_command()
