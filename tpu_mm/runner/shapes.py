"""Every size in the graphs. They come from the options and the target's table, never from free memory, so a bundle
built on one machine fits another."""

import math
from dataclasses import dataclass

from precompile.target import GIB, Target
from tpu_mm.config.options import Config
from tpu_mm.errors import OptionError
from tpu_mm.kernels.paged_attention import page_shape
from tpu_mm.models.contract import Model, MultiModalModel
from tpu_mm.runner.buckets import ladder
from tpu_mm.scheduling.limits import POOL_PAGE, Limits, pages_for

PAGE_TABLE_ENTRIES = 2**17  # the Pallas kernel keeps the table in 512 KiB of scalar memory
CPU_CACHE_BYTES = GIB  # what stands for free memory on a target with no table


@dataclass(frozen=True)
class Defaults:
    dtype: str
    max_length: int
    step_tokens: int
    slots: int
    page_size: int
    small_token_buckets: tuple[int, ...]
    small_request_buckets: tuple[int, ...]
    image_rows: int  # the most for an image whose size is free
    encoder_batch_rows: int  # a CPU gains nothing from batching tiles


CPU = Defaults("float32", 8192, 256, 32, 16, (1, 4, 16), (1, 4, 16), 1024, 1)
TPU = Defaults("bfloat16", 8192, 2048, 128, 32, (16,), (8,), 2048, 2048)


def defaults(target: Target) -> Defaults:
    return TPU if target.chip else CPU


@dataclass(frozen=True)
class Shapes:
    dtype: str
    max_length: int
    slots: int
    page: tuple[int, int, int]  # tokens, keys and values, head size
    kv_pages: int
    pool_rows: int
    token_buckets: tuple[int, ...]
    request_buckets: tuple[int, ...]
    encoder_buckets: dict[str, tuple[int, ...]]  # in rows

    @property
    def page_size(self) -> int:
        return self.page[0]

    @property
    def request_pages(self) -> int:
        return pages_for(self.max_length, self.page_size)

    def limits(self, config: Config) -> Limits:
        return Limits(
            slots=self.slots,
            step_tokens=self.token_buckets[-1],
            step_rows=config.max_num_encoder_input_tokens or self.token_buckets[-1],
            page_size=self.page_size,
            kv_pages=self.kv_pages,
            pool_pages=self.pool_rows // POOL_PAGE,
            prefix_caching=config.prefix_caching,
            chunk_prompts=config.chunked_prefill,
            chunk_items=not config.disable_chunked_mm_input,
        )


def wanted_length(config: Config, model: Model, target: Target) -> int:
    """Before memory has its say."""
    if (config.max_model_len or 0) > model.decoder.max_length:
        raise OptionError(
            f"--max-model-len is {config.max_model_len}, more than the model's {model.decoder.max_length} positions"
        )
    return config.max_model_len or min(model.decoder.max_length, defaults(target).max_length)


def choose_shapes(config: Config, model: Model, target: Target, encoder_buckets: dict[str, tuple[int, ...]]) -> Shapes:
    usual, heads, tpu = defaults(target), model.decoder.heads, target.chip is not None
    dtype = usual.dtype if config.dtype == "auto" else config.dtype
    length = wanted_length(config, model, target)
    slots = config.max_num_seqs or min(usual.slots, config.max_num_batched_tokens or usual.slots)
    page = page_shape(_page_size(config, usual, slots, length, tpu), heads.kv, heads.dim, tpu)
    # By default the pool holds the images of any prompt, each rounded up to whole pages.
    pool_rows = pages_for(config.encoder_cache_size or 2 * length, POOL_PAGE) * POOL_PAGE if encoder_buckets else 0

    request_pages = pages_for(length, page[0])
    room = _pages_that_fit(config, model, target, dtype, slots, page, pool_rows)
    if not tpu:
        room = max(room, request_pages)
    kv_pages = config.num_gpu_blocks_override or min(slots * request_pages, room)
    if kv_pages < request_pages and config.max_model_len:
        remedy = "--num-gpu-blocks-override" if config.num_gpu_blocks_override else "--gpu-memory-utilization"
        raise OptionError(
            f"the KV cache holds {kv_pages * page[0]} tokens, fewer than --max-model-len ({length}); "
            f"lower that, or raise {remedy}"
        )
    if kv_pages * page[0] >= 2**31:
        raise OptionError(
            f"{kv_pages} KV pages hold more tokens than an index can count; lower --num-gpu-blocks-override"
        )
    length = min(length, kv_pages * page[0])

    tokens = config.max_num_batched_tokens or max(usual.step_tokens, slots, _whole(config, length, encoder_buckets))
    if not config.chunked_prefill and tokens < length:
        raise OptionError(
            f"without chunked prefill (VLLM_USE_V1=0) a step must hold any prompt, but --max-num-batched-tokens "
            f"({tokens}) is less than --max-model-len ({length})"
        )
    token_buckets = ladder(usual.small_token_buckets, tokens, config.bucket_padding_gap)
    request_buckets = ladder(usual.small_request_buckets, slots)
    return Shapes(dtype, length, slots, page, kv_pages, pool_rows, token_buckets, request_buckets, encoder_buckets)


def _whole(config: Config, length: int, encoder_buckets: dict[str, tuple[int, ...]]) -> int:
    """The longest span that the options keep in one step."""
    return length if not config.chunked_prefill or (config.disable_chunked_mm_input and encoder_buckets) else 0


def _page_size(config: Config, usual: Defaults, slots: int, length: int, tpu: bool) -> int:
    size = config.block_size or usual.page_size
    while tpu and slots * pages_for(length, size) > PAGE_TABLE_ENTRIES:
        if config.block_size or size >= length:
            raise OptionError(
                f"{slots} requests of {length} tokens in pages of {size} overflow the TPU kernel's page table of "
                f"{PAGE_TABLE_ENTRIES} entries; raise --block-size, or lower --max-num-seqs or --max-model-len"
            )
        size *= 2
    return size


def _pages_that_fit(
    config: Config, model: Model, target: Target, dtype: str, slots: int, page: tuple[int, ...], pool_rows: int
) -> int:
    """On a TPU, the share of memory that the utilisation leaves out is for the graphs' temporaries."""
    value_bytes = 4 if dtype == "float32" else 2
    page_bytes = math.prod(page) * len(model.decoder.layers) * value_bytes
    if not target.chip:
        return int(CPU_CACHE_BYTES * config.gpu_memory_utilization) // page_bytes
    pool = pool_rows * model.row_width if isinstance(model, MultiModalModel) else 0
    fixed = (sum(each.numel() for each in model.parameters()) + pool) * value_bytes + slots * model.decoder.vocab * 8
    budget = int(target.chip.memory * config.gpu_memory_utilization)
    if fixed + (least := (config.num_gpu_blocks_override or 1) * page_bytes) > budget:
        raise OptionError(
            f"the model does not fit {target.name}: in {dtype}, its weights, embedding pool and sampler take "
            f"{fixed / GIB:.1f} GiB and its KV cache at least {least / GIB:.1f} GiB, but --gpu-memory-utilization "
            f"{config.gpu_memory_utilization} allows {budget / GIB:.1f} GiB"
        )
    return (budget - fixed) // page_bytes
