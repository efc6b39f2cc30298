"""The share of the buckets' rows that is padding, on a seeded trace under load. The scheduler runs without a device."""

import random
from collections import deque
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tpu_mm.cli.table import print_table
from tpu_mm.config.options import Config
from tpu_mm.kernels.backend import CPU, TPU, Defaults
from tpu_mm.models.encoder_inputs.base import packed_buckets
from tpu_mm.request import EncoderUnit, EngineCoreRequest, MultiModalItem, Placeholder, Prompt
from tpu_mm.runner.shapes import Shapes
from tpu_mm.sampling_params import SamplingParams
from tpu_mm.scheduling.limits import SchedulerLimits, bucket_sizes, padded_size
from tpu_mm.scheduling.output import PaddingStats
from tpu_mm.scheduling.scheduler import Scheduler

NUM_REQUESTS = 1000
PIXELS_PER_EMBED = 28  # along each side, as in Qwen2.5-VL


class PaddingShares(NamedTuple):
    decoder: float
    encoder: float


def random_image_size(rng: random.Random) -> int:
    """In embeddings, for sides of 224 to 1,280 pixels."""
    height = rng.randint(224, 1280) // PIXELS_PER_EMBED
    width = rng.randint(224, 1280) // PIXELS_PER_EMBED
    return height * width


def random_request(rng: random.Random, number: int, max_image_embeds: int) -> EngineCoreRequest:
    """Up to two images, 10 to 1,000 tokens of text, and an output of 16 to 256 tokens."""
    image_sizes = [min(random_image_size(rng), max_image_embeds) for _ in range(2)]
    num_images = rng.choice([0, 1, 1, 1, 2])
    token_ids = [number + 2]  # so that no two prompts share a prefix
    placeholders = []
    for num_embeds in image_sizes[:num_images]:
        item = MultiModalItem(
            modality="image",
            key=rng.randbytes(8),
            units=(EncoderUnit({}, num_embeds),),
            token_ids=np.ones(num_embeds, int),
            gather=np.arange(num_embeds),
            encoder="image",
        )
        placeholders.append(Placeholder(item, start=len(token_ids)))
        token_ids += [1] * num_embeds
    token_ids += [0] * round(10 ** rng.uniform(1, 3))
    prompt = Prompt(token_ids, np.arange(len(token_ids))[None], tuple(placeholders))
    return EngineCoreRequest(str(number), prompt, SamplingParams(), seed=0, max_tokens=rng.randint(16, 256))


def limits_of(defaults: Defaults) -> SchedulerLimits:
    """A backend's defaults, for a native-resolution tower, with pages to spare."""
    shapes = Shapes(
        dtype=defaults.dtype,
        max_model_len=defaults.max_model_len,
        max_num_seqs=defaults.max_num_seqs,
        page_size=defaults.page_size,
        num_kv_pages=defaults.max_num_seqs * defaults.max_model_len // defaults.page_size,
        encoder_cache_size=2 * defaults.max_model_len,
        token_buckets=bucket_sizes(defaults.small_token_buckets, defaults.max_num_batched_tokens),
        request_buckets=(),
        encoder_buckets={"image": tuple(packed_buckets(defaults.max_num_encoder_embeds))},
        max_num_encoder_embeds=defaults.max_num_encoder_embeds,
        step_cost=defaults.step_cost,
    )
    return shapes.limits(Config())


def padding(defaults: Defaults, filled: bool, seed: int = 0) -> PaddingShares:
    """There are twice as many clients as slots, and each asks again once it has its answer.

    Unless `filled`, the scheduler is not told the buckets.
    """
    limits = limits_of(defaults)
    scheduler = Scheduler(limits if filled else replace(limits, token_buckets=(), encoder_buckets={}))
    rng = random.Random(seed)
    queue = deque(random_request(rng, number, defaults.max_num_encoder_embeds) for number in range(NUM_REQUESTS))
    decoder = PaddingStats()
    encoder = PaddingStats()
    while queue or scheduler.running or scheduler.waiting:
        while queue and len(scheduler.running) + len(scheduler.waiting) < 2 * limits.max_num_seqs:
            scheduler.add_request(queue.popleft())
        scheduler_output = scheduler.schedule()
        assert scheduler_output
        if num_tokens := sum(scheduler_output.num_scheduled_tokens):
            decoder.add(padded_size(limits.token_buckets, num_tokens), num_tokens)
        for _, batch in groupby(scheduler_output.encoder_inputs, lambda encoder_input: encoder_input.batch):
            num_embeds = sum(encoder_input.unit.num_embeds for encoder_input in batch)
            encoder.add(padded_size(limits.encoder_buckets["image"], num_embeds), num_embeds)
        scheduler.update_from_output([[0]] * limits.max_num_seqs)
    return PaddingShares(decoder=decoder.wasted / decoder.rows, encoder=encoder.wasted / encoder.rows)


def table_row(name: str, defaults: Defaults) -> dict[str, object]:
    filled = padding(defaults, filled=True)
    unfilled = padding(defaults, filled=False)
    return {
        "buckets": name,
        "decoder": f"{filled.decoder:.1%}",
        "encoder": f"{filled.encoder:.1%}",
        "decoder, unfilled": f"{unfilled.decoder:.1%}",
        "encoder, unfilled": f"{unfilled.encoder:.1%}",
    }


if __name__ == "__main__":
    print_table([table_row("TPU", TPU.defaults), table_row("CPU", CPU.defaults)])
