"""Running totals of the engine's work."""

from dataclasses import dataclass


@dataclass
class Hits:
    queries: int = 0
    hits: int = 0

    def add(self, queries: int, hits: int) -> None:
        self.queries += queries
        self.hits += hits


@dataclass
class Padding:
    """Of the rows that a kind of graph has run."""

    rows: int = 0
    wasted: int = 0

    def add(self, bucket: int, used: int) -> None:
        self.rows += bucket
        self.wasted += bucket - used


@dataclass
class Pace:
    """Of the step loop, in seconds."""

    steps: int = 0
    host: float = 0  # a step's time, less its waits
    waiting: float = 0  # for the device, or for a grammar while the device works
    device_idle: float = 0  # at most: the time to queue each step that found the device done

    def add(self, seconds: float, waiting: float) -> None:
        self.steps += 1
        self.host += seconds - waiting
        self.waiting += waiting
