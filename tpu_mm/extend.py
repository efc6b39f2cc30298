"""The parts for a family in another package. docs/new-family.md describes them."""

from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import LayerNorm, RMSNorm
from tpu_mm.layers.transformer import MLP
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers.tiled import clip_or_siglip, llava_names

__all__ = [
    "MLP",
    "Decoder",
    "LayerNorm",
    "Linear",
    "MultiModalModel",
    "Names",
    "RMSNorm",
    "clip_or_siglip",
    "llava_names",
]
