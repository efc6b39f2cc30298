"""Every size in the graphs, and each target's defaults for them."""

from dataclasses import dataclass

from precompile.accelerators import Chip
from tpu_mm.config.options import Config
from tpu_mm.scheduling.limits import POOL_PAGE, Limits, pages_for


@dataclass(frozen=True)
class Defaults:
    dtype: str
    max_length: int  # unless the largest image needs more
    step_tokens: int
    slots: int
    page_size: int
    small_token_buckets: tuple[int, ...]
    small_request_buckets: tuple[int, ...]
    step_rows: int  # the most that a step encodes, unless one piece has more
    encoder_batch_rows: int  # a CPU gains nothing from batching tiles
    step_cost: int  # tokens whose products take as long as reading the weights does


CPU = Defaults("float32", 8192, 256, 32, 16, (1, 4, 16), (1, 4, 16), 1024, 1, 16)
TPU = Defaults("bfloat16", 8192, 2048, 128, 32, (16,), (8,), 2048, 2048, 256)


def defaults(chip: Chip | None) -> Defaults:
    return TPU if chip else CPU


@dataclass(frozen=True)
class Shapes:
    dtype: str
    max_length: int
    slots: int
    page: tuple[int, ...]  # its tokens, then their keys and values as the kernel lays them out
    kv_pages: int
    pool_rows: int
    token_buckets: tuple[int, ...]
    request_buckets: tuple[int, ...]
    encoder_buckets: dict[str, tuple[int, ...]]  # in rows
    bidirectional: bool = False
    fp8: bool = False  # the KV pages
    page_dtype: str = "float32"
    step_cost: int = 0
    step_rows: int = TPU.step_rows

    @property
    def page_size(self) -> int:
        return self.page[0]

    @property
    def request_pages(self) -> int:
        return pages_for(self.max_length, self.page_size)

    def limits(self, config: Config) -> Limits:
        largest = max((buckets[-1] for buckets in self.encoder_buckets.values()), default=0)
        # Many small images in the largest bucket would stall every other request, and attention costs more there.
        step_rows = max(self.token_buckets[-1], min(largest, self.step_rows))
        return Limits(
            slots=self.slots,
            step_tokens=self.token_buckets[-1],
            step_rows=config.max_num_encoder_input_tokens or step_rows,
            page_size=self.page_size,
            kv_pages=self.kv_pages,
            pool_pages=self.pool_rows // POOL_PAGE,
            prefix_caching=config.prefix_caching,
            chunk_prompts=config.chunked_prefill,
            chunk_items=not config.disable_chunked_mm_input,
            token_buckets=self.token_buckets,
            encoder_buckets=self.encoder_buckets,
            step_cost=self.step_cost,
        )
