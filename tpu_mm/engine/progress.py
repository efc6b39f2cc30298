"""The bar that counts answered prompts and tokens per second."""

import time
from typing import Any, Self

from tqdm.auto import tqdm

from tpu_mm.records.outputs import Output


class Progress:
    def __init__(self, prompts: int, use_tqdm: Any) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make(total=prompts, desc="Prompts", unit="prompt", miniters=0) if use_tqdm else None
        self._start = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, grown: list[Output], tokens: int) -> None:
        """`tokens` counts from the call's start."""
        if self._bar is not None and grown:
            rate = tokens / (time.perf_counter() - self._start)
            self._bar.set_postfix_str(f"output: {rate:.1f} tokens/s", refresh=False)
            self._bar.update(sum(output.finished for output in grown))
