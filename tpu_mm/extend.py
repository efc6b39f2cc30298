"""The parts for a family in another package. docs/new-family.md describes them."""

from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.decoders.decoder import Decoder
from tpu_mm.models.layers import MLP, Linear
from tpu_mm.models.names import Names
from tpu_mm.models.norms import LayerNorm, RMSNorm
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
