"""The transformer that the towers configure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tpu_mm.models.attention import Attend, Attention
from tpu_mm.models.layers import MLP, Embedding, GatedMLP, LayerNorm, Linear, Norm, RMSNorm
from tpu_mm.models.parameters import Heads, parameter
from tpu_mm.models.rotary import Angles


@dataclass(frozen=True)
class VitShape:
    width: int
    heads: int
    hidden: int
    act: str
    eps: float
    biased: str = "qkvo"  # attention's products
    mlp_bias: bool = True
    like_llama: bool = False  # RMS norms and a gated MLP

    def norm(self) -> Norm:
        return (RMSNorm if self.like_llama else LayerNorm)(self.width, self.eps)

    def mlp(self) -> nn.Module:
        if self.like_llama:
            return GatedMLP(self.width, self.hidden, self.act, self.mlp_bias)
        return MLP(self.width, self.hidden, self.width, self.act, self.mlp_bias)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
        return cls(*sizes, config.hidden_act, config.layer_norm_eps)


class VitLayer(nn.Module):
    def __init__(self, shape: VitShape) -> None:
        super().__init__()
        heads = Heads(shape.heads, shape.heads, shape.width // shape.heads)
        self.layer_norm1, self.self_attn = shape.norm(), Attention(shape.width, heads, shape.biased)
        self.layer_norm2, self.mlp = shape.norm(), shape.mlp()

    def forward(self, x: Tensor, angles: Angles | None, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x), angles, attend)
        return x + self.mlp(self.layer_norm2(x))


class Vit(nn.Module):
    def __init__(self, shape: VitShape, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(VitLayer(shape) for _ in range(depth))

    def forward(self, x: Tensor, attend: Attend | Sequence[Attend], angles: Angles | None = None) -> list[Tensor]:
        """The input, then each layer's output: [tiles, patches, width]. `attend` may differ by layer."""
        states = [x]
        for index, layer in enumerate(self.layers):
            states.append(layer(states[-1], angles, attend[index] if isinstance(attend, Sequence) else attend))
        return states


class TileEmbeddings(nn.Module):
    """Square tiles -> patches with learned positions."""

    def __init__(self, config: Any, class_token: bool, bias: bool, order: np.ndarray | None = None) -> None:
        super().__init__()
        width, self.patch, self.side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        self.patch_embedding = Linear((config.num_channels, self.patch, self.patch), width, bias)
        self.class_embedding = parameter(width) if class_token else None
        self.position_embedding = Embedding(self.side**2 + class_token, width, order)

    def forward(self, pixels: Tensor) -> Tensor:
        tiles, side, patch, positions = len(pixels), self.side, self.patch, self.position_embedding.weight
        grid = pixels[:, :, : side * patch, : side * patch].reshape(tiles, -1, side, patch, side, patch)
        x = self.patch_embedding(grid.permute(0, 2, 4, 1, 3, 5).reshape(tiles, side * side, -1).to(positions.dtype))
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(tiles, 1, -1), x], dim=1)
        return x + positions
