"""Embeddings that the caller made. Their graph only writes them into the pool."""

from dataclasses import dataclass

import numpy as np

from tpu_mm.models.encoders.encoder import Graphs, Shapes
from tpu_mm.records.request import Piece

READY = "embeddings"  # names their graph, as a modality names a tower's, and its one kwarg
READY_ROWS = 256  # its one bucket


@dataclass
class Ready(Graphs):
    width: int

    def shapes(self, rows: int) -> Shapes:
        return {READY: ((rows, self.width), "float32")}

    def patches(self, rows: int) -> int:
        return 0

    def split(self, embeddings: np.ndarray) -> list[Piece]:
        parts = np.split(embeddings, range(READY_ROWS, len(embeddings), READY_ROWS))
        return [Piece({READY: part}, len(part)) for part in parts]
