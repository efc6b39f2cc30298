"""The share of the buckets' rows that is padding, on a seeded trace under load. The scheduler runs without a device."""

import random
from collections import deque
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np

from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.models.encoder_inputs.base import packs
from tpu_mm.request import EncoderUnit, EngineCoreRequest, MultiModalItem, Placeholder, Prompt
from tpu_mm.runner.shapes import CPU, TPU, Defaults, Shapes
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.limits import SchedulerLimits, bucket_sizes, padded_size
from tpu_mm.scheduling.output import PaddingStats
from tpu_mm.scheduling.scheduler import Scheduler

REQUESTS = 1000
PATCH = 28  # pixels on the side of a row, as in Qwen2.5-VL


def trace(most_rows: int, seed: int) -> list[EngineCoreRequest]:
    """Up to two images with sides of 224 to 1,280 pixels, 10 to 1,000 tokens of text, and answers of 16 to 256."""
    draw, requests = random.Random(seed), []
    for number in range(REQUESTS):
        sizes = [(draw.randint(224, 1280) // PATCH) * (draw.randint(224, 1280) // PATCH) for _ in range(2)]
        sizes = [min(size, most_rows) for size in sizes[: draw.choice([0, 1, 1, 1, 2])]]
        items = [
            MultiModalItem(
                "image", draw.randbytes(8), (EncoderUnit({}, rows),), np.ones(rows, int), np.arange(rows), "image"
            )
            for rows in sizes
        ]
        ids = [number + 2, *[1] * sum(sizes), *[0] * round(10 ** draw.uniform(1, 3))]
        placeholders = tuple(map(Placeholder, items, accumulate(sizes, initial=1)))
        prompt = Prompt(ids, np.arange(len(ids))[None], placeholders)
        requests.append(EngineCoreRequest(str(number), prompt, SamplingParams(), 0, draw.randint(16, 256)))
    return requests


def limits_of(usual: Defaults) -> SchedulerLimits:
    """A target's defaults, for a native-resolution tower, with pages to spare."""
    tokens, images = (
        bucket_sizes(usual.small_token_buckets, usual.max_num_batched_tokens),
        {"image": tuple(packs(usual.max_num_encoder_embeds))},
    )
    pages = usual.max_num_seqs * usual.max_model_len // usual.page_size
    sizes = (
        usual.max_model_len,
        usual.max_num_seqs,
        (usual.page_size,),
        pages,
        2 * usual.max_model_len,
        tokens,
        (),
        images,
    )
    return Shapes(usual.dtype, *sizes, step_cost=usual.step_cost).limits(Config())


def padding(usual: Defaults, filled: bool, seed: int = 0) -> tuple[float, float]:
    """The decoder's and the encoder's. The clients are twice the slots, and each asks again once it has its answer."""
    limits = limits_of(usual)
    scheduler = Scheduler(limits if filled else replace(limits, token_buckets=(), encoder_buckets={}))
    decoder, encoder, queue = PaddingStats(), PaddingStats(), deque(trace(usual.max_num_encoder_embeds, seed))
    while queue or scheduler.running or scheduler.waiting:
        while queue and len(scheduler.running) + len(scheduler.waiting) < 2 * limits.max_num_seqs:
            scheduler.add_request(queue.popleft())
        plan = scheduler.schedule()
        assert plan
        if tokens := sum(plan.num_scheduled_tokens):
            decoder.add(padded_size(limits.token_buckets, tokens), tokens)
        for _, batch in groupby(plan.encoder_inputs, lambda each: each.batch):
            rows = sum(each.unit.num_embeds for each in batch)
            encoder.add(padded_size(limits.encoder_buckets["image"], rows), rows)
        scheduler.update_from_output([0] * limits.max_num_seqs)
    return decoder.wasted / decoder.rows, encoder.wasted / encoder.rows


if __name__ == "__main__":
    table = []
    for name, usual in {"TPU": TPU, "CPU": CPU}.items():
        shares = (f"{share:.1%}" for filled in (True, False) for share in padding(usual, filled))
        table.append(
            {"buckets": name, **dict(zip(["decoder", "encoder", "decoder, unfilled", "encoder, unfilled"], shares))}
        )
    print_table(table)
