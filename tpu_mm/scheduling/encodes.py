"""Puts a step's pieces into batches, and fills their padding with pieces that later steps will need."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from tpu_mm.records.plan import Encode
from tpu_mm.records.request import Item
from tpu_mm.scheduling.buckets import best_batch
from tpu_mm.scheduling.limits import POOL_PAGE, Limits
from tpu_mm.scheduling.pool import EmbeddingPool
from tpu_mm.scheduling.sequence import Sequence

CANDIDATES = 16  # the most due pieces, early pieces and requests that are looked at for one batch


def in_batches(due: list[Encode], line: Iterable[Sequence], pool: EmbeddingPool, limits: Limits) -> list[Encode]:
    """`line` has the requests with a prefill ahead of them, the next first."""
    items = list({item.key: item for item in _soon_needed(line, limits)}.values())
    spare, batches = limits.step_rows - sum(each.piece.rows for each in due), list[list[Encode]]()
    while due:
        encoder = due[0].encoder
        buckets = limits.encoder_buckets.get(encoder, (due[0].piece.rows,))
        own = [each for each in due if each.encoder == encoder][:CANDIDATES]
        missing = ((item, index) for item in items if item.encoder == encoder for index in pool.missing(item))
        early = list(islice(missing, CANDIDATES))
        sizes = [each.piece.rows for each in own], [item.pieces[index].rows for item, index in early]
        chosen = best_batch(buckets, *sizes, spare)
        batches.append(batch := [own[place] for place in chosen if place < len(own)])
        due = [each for each in due if each not in batch]
        for item, index in [early[place - len(own)] for place in chosen if place >= len(own)]:
            if resident := pool.pin(item):
                batch.append(resident.encode(item, index))
                spare -= item.pieces[index].rows
    return [replace(each, batch=number) for number, batch in enumerate(batches) for each in batch]


def _soon_needed(line: Iterable[Sequence], limits: Limits) -> Iterator[Item]:
    """No more than half of the pool, or one could be evicted before its turn."""
    room = limits.pool_pages * POOL_PAGE // 2
    for sequence in islice(line, CANDIDATES):
        for placeholder in sequence.request.prompt.placeholders:
            if sequence.slot is None or placeholder.start >= sequence.computed:
                if (room := room - placeholder.item.rows) < 0:
                    return
                yield placeholder.item
