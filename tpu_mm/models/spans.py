"""Which of a prompt's tokens attend in both directions."""

from collections.abc import Sequence

import numpy as np

from tpu_mm.request import TEXT, Placeholder


def runs_of_embeddings(num_tokens: int, placeholders: Sequence[Placeholder]) -> np.ndarray:
    """Span ids, as `Model.spans` gives them, with a span for each unbroken run of these items' embeddings."""
    is_embed = np.zeros(num_tokens, np.int32)
    for placeholder in placeholders:
        is_embed[placeholder.start : placeholder.end] = placeholder.item.gather != TEXT
    starts_run = np.diff(is_embed, prepend=0) == 1
    return is_embed * starts_run.cumsum()
