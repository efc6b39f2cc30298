"""Every static size in the graphs, and the state that lives on the devices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

from precompile.target import Chip
from tpu_mm.config.options import Config
from tpu_mm.kernels.sampler import SlotState
from tpu_mm.models.interfaces import Model
from tpu_mm.scheduling.limits import ENCODER_PAGE_SIZE, SchedulerLimits, pages_for


@dataclass(frozen=True)
class Defaults:
    dtype: str
    max_model_len: int  # unless the largest image needs more
    max_num_batched_tokens: int
    max_num_seqs: int
    page_size: int
    small_token_buckets: tuple[int, ...]
    small_request_buckets: tuple[int, ...]
    max_num_encoder_embeds: int  # the most that a step encodes, unless one piece has more
    encoder_batch_rows: int  # a CPU gains nothing from batching tiles
    step_cost: int  # tokens whose products take as long as reading the weights does


CPU = Defaults("float32", 8192, 256, 32, 16, (1, 4, 16), (1, 4, 16), 1024, 1, 16)
TPU = Defaults("bfloat16", 8192, 2048, 128, 32, (16,), (8,), 2048, 2048, 256)


def defaults(chip: Chip | None) -> Defaults:
    return TPU if chip else CPU


@dataclass(frozen=True)
class Shapes:
    dtype: str
    max_model_len: int
    max_num_seqs: int
    page: tuple[int, ...]  # its tokens, then their keys and values as the kernel lays them out
    num_kv_pages: int
    encoder_cache_size: int
    token_buckets: tuple[int, ...]
    request_buckets: tuple[int, ...]
    encoder_buckets: dict[str, tuple[int, ...]]  # in rows
    bidirectional: bool = False
    fp8: bool = False  # the KV pages
    page_dtype: str = "float32"
    step_cost: int = 0
    max_num_encoder_embeds: int = TPU.max_num_encoder_embeds

    @property
    def page_size(self) -> int:
        return self.page[0]

    @property
    def max_pages_per_request(self) -> int:
        return pages_for(self.max_model_len, self.page_size)

    def limits(self, config: Config) -> SchedulerLimits:
        largest = max((buckets[-1] for buckets in self.encoder_buckets.values()), default=0)
        # Many small images in the largest bucket would stall every other request, and attention costs more there.
        step_rows = max(self.token_buckets[-1], min(largest, self.max_num_encoder_embeds))
        return SchedulerLimits(
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.token_buckets[-1],
            max_num_encoder_embeds=config.max_num_encoder_input_tokens or step_rows,
            page_size=self.page_size,
            num_kv_pages=self.num_kv_pages,
            num_encoder_pages=self.encoder_cache_size // ENCODER_PAGE_SIZE,
            prefix_caching=config.prefix_caching,
            chunk_prompts=config.chunked_prefill,
            chunk_items=not config.disable_chunked_mm_input,
            token_buckets=self.token_buckets,
            encoder_buckets=self.encoder_buckets,
            step_cost=self.step_cost,
        )


class DeviceState(NamedTuple):
    pages: Any  # a list, with an array for each layer. The devices split these by KV head, and each has all the rest
    pool: Any  # [rows, row width], or None for text alone
    slots: Any


def state_shapes(model: Model, shapes: Shapes) -> DeviceState:
    dtype, table = jnp.dtype(shapes.dtype), (shapes.max_num_seqs, 1 if model.num_labels else model.decoder.vocab_size)
    return DeviceState(
        pages=[Spec((shapes.num_kv_pages, *shapes.page), jnp.dtype(shapes.page_dtype)) for _ in model.decoder.layers],
        pool=Spec((shapes.encoder_cache_size, model.row_width), dtype) if shapes.encoder_cache_size else None,
        slots=SlotState(Spec(table[:1], jnp.int32), Spec(table, jnp.int32), Spec(table, jnp.float32)),
    )
