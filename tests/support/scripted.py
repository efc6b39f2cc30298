"""The engine with a few lines of NumPy in place of its graphs, for tests that need tokens and no model.

Run as a script, it is the tpu-mm command. The inputs, the scheduler, the runner's packing and the outputs are real.
An answer follows from every token, position and pixel of its prompt, by way of the KV pages and the pool, so a wrong
input or a wrong cache hit still changes it. The sampler has masks, `logit_bias` and seeds, and no other option.
"""

from functools import cache, partial

import numpy as np

from tpu_mm.cli.main import main
from tpu_mm.engine import core
from tpu_mm.kernels.sampler import SlotState
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS
from tpu_mm.request import TEXT
from tpu_mm.runner import graphs
from tpu_mm.runner.input_batch import ON_DEVICE, batch_packing, settings_packing
from tpu_mm.runner.model_runner import ModelRunner
from tpu_mm.sampling_params import MAX_LOGPROBS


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

    def __init__(self, engine_config):
        self.shapes, self.vocab = engine_config.shapes, engine_config.model.decoder.vocab_size

    def allocate(self):
        shapes = self.shapes
        pages = np.zeros(shapes.num_kv_pages * shapes.page_size + 1)  # padding writes one past the end
        pool = np.zeros(shapes.encoder_cache_size + 1).view(Result)
        slots = SlotState(
            np.zeros(shapes.max_num_seqs, np.int32), seen=None, bias=np.zeros((shapes.max_num_seqs, self.vocab))
        )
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
        pages[batch.slot_mapping] = merged + np.sin(batch.positions.sum(axis=0))
        hidden = np.zeros(self.shapes.max_num_seqs).view(Result)
        for row, place in enumerate(batch.logits_indices[: batch.num_seqs[0]]):
            request = np.searchsorted(batch.query_start_loc, place, side="right") - 1
            context = np.arange(batch.seq_lens[request])
            kv = pages[page_table[request, context // page_size] * page_size + context % page_size]
            hidden[row] = kv @ weights(self.shapes.max_model_len)[context]
        return hidden, pages

    def sample(self, packing, slots, hidden, packed, allowed):
        settings = packing.fields(packed)
        table = np.zeros((len(packed), 3 + 2 * MAX_LOGPROBS), np.int32)
        for row in np.flatnonzero(settings.slot < self.shapes.max_num_seqs):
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


def start_runner(engine_config):
    engine_config.announce()
    script, shapes = Script(engine_config), engine_config.shapes
    executables = {graphs.ALLOCATE: script.allocate, graphs.SEAT: script.seat}
    for encoder, buckets in shapes.encoder_buckets.items():
        executables |= {graphs.encode_name(encoder, rows): script.encode for rows in buckets}
    for tokens in shapes.token_buckets:
        packing = batch_packing(shapes, engine_config.model.position_axes, tokens)
        executables[graphs.decode_name(tokens)] = partial(script.decode, packing)
    for requests in shapes.request_buckets:
        executables[graphs.sample_name(requests)] = partial(
            script.sample, settings_packing(requests, shapes.max_num_seqs)
        )
    return ModelRunner(engine_config.model, shapes, engine_config.target, executables)


def run_scripted_command():
    core.start_runner = start_runner
    main()


if __name__ == "__main__":
    run_scripted_command()
