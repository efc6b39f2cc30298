"""What the scheduler may use. Any of its budgets can shrink without a compile."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tpu_mm.errors import RequestError
from tpu_mm.records.request import Prompt, Span

POOL_PAGE = 16  # rows


def pages_for(count: int, page: int) -> int:
    return -(-count // page)


@dataclass(frozen=True)
class Limits:
    slots: int
    step_tokens: int
    step_rows: int  # the encoder's budget; a step's first piece may exceed it
    page_size: int
    kv_pages: int
    pool_pages: int
    prefix_caching: bool = True
    chunk_prompts: bool = True
    chunk_items: bool = True
    # The sizes that the runner pads to, which plans try to fill.
    token_buckets: tuple[int, ...] = ()
    encoder_buckets: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    step_cost: int = 0  # what a step costs whatever its size, in tokens

    def unsplittable(self, prompt: Prompt) -> list[Span]:
        """The spans that no chunk may end inside, merged and in order."""
        spans = list(prompt.unsplittable)
        if not self.chunk_prompts:
            spans.append((0, len(prompt.token_ids)))
        if not self.chunk_items:
            spans += [(placeholder.start, placeholder.end) for placeholder in prompt.placeholders]
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def check(self, prompt: Prompt, max_tokens: int) -> None:
        """Refuse a request that could not finish even alone."""
        pool, capacity = self.pool_pages * POOL_PAGE, self.kv_pages * self.page_size
        if (length := len(prompt.token_ids) + max_tokens - 1) > capacity:
            raise RequestError(
                f"the request needs {length} tokens of KV cache, which holds {capacity}; "
                "raise --num-gpu-blocks-override"
            )
        items = [placeholder.item for placeholder in prompt.placeholders]
        for index, item in enumerate(items):
            if item.rows > pool:
                number = sum(each.modality == item.modality for each in items[: index + 1])
                raise RequestError(
                    f"{item.modality} {number} needs {item.rows} rows of the embedding pool, which has {pool}; "
                    "raise --encoder-cache-size, or scale it down with mm_processor_kwargs"
                )
        for start, end in self.unsplittable(prompt):
            if end - start > self.step_tokens:
                looks_ahead = any(start <= first < end for first, _ in prompt.unsplittable)
                why = " attend in both directions, so they" if looks_ahead else ""
                raise RequestError(
                    f"tokens {start} to {end} of the prompt{why} must run in one step, which takes {self.step_tokens}; "
                    "raise --max-num-batched-tokens"
                )
            inside = {p.item.key: p.item.rows for p in prompt.placeholders if p.start < end and start < p.end}
            if (rows := sum(pages_for(each, POOL_PAGE) for each in inside.values()) * POOL_PAGE) > pool:
                raise RequestError(
                    f"{len(inside)} items must run in one step and need {rows} rows of the embedding pool, "
                    f"which has {pool}; raise --encoder-cache-size"
                )
