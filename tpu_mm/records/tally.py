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
