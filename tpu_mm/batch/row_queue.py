"""Which replica has which of a job's rows, and what becomes of the rows of a replica that is lost."""

import itertools
import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from tpu_mm.api.errors import ApiError
from tpu_mm.batch.requests import Row, RowResult, failed
from tpu_mm.batch.results import RowSource
from tpu_mm.process import show_logs

log = logging.getLogger(__name__)

# How many rows run together, by the number of replicas that were lost while they ran. Most losses are no row's fault,
# so the first retry is still a batch. The last two are alone, so that one chance loss cannot get a row blamed.
RETRY_GROUP_SIZES = {1: 16, 2: 1, 3: 1}
MAX_TRIES = len(RETRY_GROUP_SIZES) + 1


@dataclass
class Chunk:
    """Rows that Ray assigns together. A row is named by its key."""

    unanswered: dict[str, Row]
    replica: str | None = None  # the last that asked for it
    running: set[str] = field(default_factory=set)  # handed to that replica, and not yet answered
    num_losses: Counter[str] = field(default_factory=Counter)  # of replicas, while each row ran

    @property
    def is_retried(self) -> bool:
        return bool(self.num_losses)

    def next_rows(self) -> list[Row]:
        rows = list(self.unanswered.values())
        if not self.is_retried:
            return rows
        fewest_losses = min(self.num_losses[row.key] for row in rows)
        least_suspect = [row for row in rows if self.num_losses[row.key] == fewest_losses]
        return least_suspect[: RETRY_GROUP_SIZES[fewest_losses]]


class RowQueue:
    """A Ray actor that hands out chunks of rows, and keeps the first result that comes back for each row.

    Ray does not tell it of a lost replica. It sees the loss when another replica asks for the same chunk.
    """

    def __init__(self, source: RowSource, finished: Collection[str], chunk_size: int) -> None:
        show_logs()
        self._unread_rows = (row for row in source.rows() if row.key not in finished)
        self._chunk_size = chunk_size
        self._num_chunks_read = 0
        self._chunks: dict[int, Chunk] = {}  # those with unanswered rows, by number
        self._results: list[RowResult] = []

    def take(self, number: int, replica: str) -> list[Row] | None:
        """Returns the rows of a chunk that the replica is to run now, or None once every row has a result.

        An empty list means that the chunk must wait for the replica's other chunks.
        """
        self._read_up_to(number)
        chunk = self._chunks.get(number)
        if chunk and chunk.running and chunk.replica != replica:
            self._record_loss(number)
        chunk = self._chunks.get(number)  # the loss may have failed its last row
        if chunk is None:
            return None

        chunk.replica = replica
        rows = [] if self._must_wait(chunk) else chunk.next_rows()
        chunk.running = {row.key for row in rows}
        return rows

    def give(self, number: int, results: list[RowResult]) -> None:
        chunk = self._chunks.get(number)
        if chunk is None:
            return
        for result in results:
            if result.key in chunk.unanswered:
                del chunk.unanswered[result.key]
                chunk.running.discard(result.key)
                self._results.append(result)
        if not chunk.unanswered:
            del self._chunks[number]

    def collect(self) -> list[RowResult]:
        """Returns the results that have come since the last call."""
        results = self._results
        self._results = []
        return results

    def _read_up_to(self, number: int) -> None:
        while self._num_chunks_read <= number:
            rows = {row.key: row for row in itertools.islice(self._unread_rows, self._chunk_size)}
            if rows:
                self._chunks[self._num_chunks_read] = Chunk(rows)
            self._num_chunks_read += 1

    def _must_wait(self, chunk: Chunk) -> bool:
        """Rows that are retried have their replica to themselves, and go before new rows."""
        others = [other for other in self._chunks.values() if other is not chunk and other.replica == chunk.replica]
        if chunk.is_retried:
            return any(other.running for other in others)
        return any(other.is_retried for other in others)

    def _record_loss(self, number: int) -> None:
        chunk = self._chunks[number]
        log.warning("a replica was lost before it had answered %d row(s)", len(chunk.running))
        chunk.num_losses.update(chunk.running)
        blamed = [chunk.unanswered[key] for key in chunk.running if chunk.num_losses[key] == MAX_TRIES]
        error = ApiError(
            500,
            f"a replica was lost each of the {MAX_TRIES} times that this row ran, even when it ran alone; "
            "the job's log may say why",
            code="replica_lost",
        )
        self.give(number, [failed(row, error) for row in blamed])
