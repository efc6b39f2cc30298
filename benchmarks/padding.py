"""The share of the buckets' rows that is padding, on a seeded trace under load. The scheduler runs without a device."""

import random
from collections import deque
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np

from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.models.encoders.encoder import packs
from tpu_mm.records.request import Item, Piece, Placeholder, Prompt, Request
from tpu_mm.records.sampling_params import SamplingParams
from tpu_mm.records.tally import Padding
from tpu_mm.runner.shapes import CPU, TPU, Defaults, Shapes
from tpu_mm.scheduling.buckets import fitting, ladder
from tpu_mm.scheduling.limits import Limits
from tpu_mm.scheduling.scheduler import Scheduler

REQUESTS = 1000
PATCH = 28  # pixels on the side of a row, as in Qwen2.5-VL


def trace(most_rows: int, seed: int) -> list[Request]:
    """Up to two images with sides of 224 to 1,280 pixels, 10 to 1,000 tokens of text, and answers of 16 to 256."""
    draw, requests = random.Random(seed), []
    for number in range(REQUESTS):
        sizes = [(draw.randint(224, 1280) // PATCH) * (draw.randint(224, 1280) // PATCH) for _ in range(2)]
        sizes = [min(size, most_rows) for size in sizes[: draw.choice([0, 1, 1, 1, 2])]]
        items = [
            Item("image", draw.randbytes(8), (Piece({}, rows),), np.ones(rows, int), np.arange(rows), "image")
            for rows in sizes
        ]
        ids = [number + 2, *[1] * sum(sizes), *[0] * round(10 ** draw.uniform(1, 3))]
        placeholders = tuple(map(Placeholder, items, accumulate(sizes, initial=1)))
        prompt = Prompt(ids, np.arange(len(ids))[None], placeholders)
        requests.append(Request(str(number), prompt, SamplingParams(), 0, draw.randint(16, 256)))
    return requests


def limits_of(usual: Defaults) -> Limits:
    """A target's defaults, for a native-resolution tower, with pages to spare."""
    tokens, images = ladder(usual.small_token_buckets, usual.step_tokens), {"image": tuple(packs(usual.step_rows))}
    pages = usual.slots * usual.max_length // usual.page_size
    sizes = usual.max_length, usual.slots, (usual.page_size,), pages, 2 * usual.max_length, tokens, (), images
    return Shapes(usual.dtype, *sizes, step_cost=usual.step_cost).limits(Config())


def padding(usual: Defaults, filled: bool, seed: int = 0) -> tuple[float, float]:
    """The decoder's and the encoder's. The clients are twice the slots, and each asks again once it has its answer."""
    limits = limits_of(usual)
    scheduler = Scheduler(limits if filled else replace(limits, token_buckets=(), encoder_buckets={}))
    decoder, encoder, queue = Padding(), Padding(), deque(trace(usual.step_rows, seed))
    while queue or scheduler.running or scheduler.waiting:
        while queue and len(scheduler.running) + len(scheduler.waiting) < 2 * limits.slots:
            scheduler.add(queue.popleft())
        plan = scheduler.plan()
        assert plan
        if tokens := sum(plan.counts):
            decoder.add(fitting(limits.token_buckets, tokens), tokens)
        for _, batch in groupby(plan.encodes, lambda each: each.batch):
            rows = sum(each.piece.rows for each in batch)
            encoder.add(fitting(limits.encoder_buckets["image"], rows), rows)
        scheduler.update([0] * limits.slots)
    return decoder.wasted / decoder.rows, encoder.wasted / encoder.rows


if __name__ == "__main__":
    table = []
    for name, usual in {"TPU": TPU, "CPU": CPU}.items():
        shares = (f"{share:.1%}" for filled in (True, False) for share in padding(usual, filled))
        table.append(
            {"buckets": name, **dict(zip(["decoder", "encoder", "decoder, unfilled", "encoder, unfilled"], shares))}
        )
    print_table(table)
