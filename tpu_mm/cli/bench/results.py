"""What a workload reports."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpu_mm.engine.engine import Engine


@dataclass(frozen=True)
class Result:
    workload: str
    seconds: float
    peer: str
    peer_seconds: float
    details: dict[str, float] = field(default_factory=dict)

    @property
    def speed_ratio(self) -> float:
        return self.peer_seconds / self.seconds


def medians(measure: Callable[[], list[float]], runs: int) -> list[float]:
    return [statistics.median(column) for column in zip(*(measure() for _ in range(runs)))]


@contextmanager
def tallied(engine: "Engine", details: dict[str, float]) -> Iterator[None]:
    """Puts the engine's own account of the steps within into `details`."""

    def totals() -> tuple[float, ...]:
        return *astuple(engine.pace), *astuple(engine.runner.decoder_padding), *astuple(engine.runner.encoder_padding)

    before, start = totals(), time.monotonic()
    yield
    steps, host, _, idle, tokens, padding, rows, empty = (b - a for a, b in zip(before, totals()))
    details |= {"host_seconds_per_step": host / steps, "device_idle_share": idle / (time.monotonic() - start)}
    details |= {"decoder_padding_share": padding / tokens} | ({"encoder_padding_share": empty / rows} if rows else {})
