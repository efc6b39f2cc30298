"""The encoder of a VQGAN: convolutions, and for each place the nearest entry of a codebook."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.attention import Attention, plainly
from tpu_mm.layers.linear import Embedding, Heads, parameter
from tpu_mm.layers.norms import LayerNorm

GROUPS = 32
SPELLINGS = {
    ".q.": (".attention.q_proj.",),
    ".k.": (".attention.k_proj.",),
    ".v.": (".attention.v_proj.",),
    ".proj_out.": (".attention.o_proj.",),
    ".downsample.conv.": (".downsample.",),
}


class Convolution(nn.Module):
    """Every device has all of its weights."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, halving: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.halving = parameter(outputs, inputs, size, size), parameter(outputs), halving

    def forward(self, x: Tensor) -> Tensor:
        if self.halving:
            return functional.conv2d(functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias, stride=2)
        return functional.conv2d(x, self.weight, self.bias, padding=self.weight.shape[-1] // 2)


class GroupNorm(LayerNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # Each channel's moments come first: regrouping the pixels themselves would make a TPU copy them.
        def group_mean(y: Tensor) -> Tensor:
            means = y.mean((2, 3)).unflatten(1, (GROUPS, -1))
            return means.mean(-1, keepdim=True).expand_as(means).flatten(1)[:, :, None, None]

        y = x.float() - group_mean(x.float())
        y = y * torch.rsqrt(group_mean(y * y) + self.eps)
        return (y * self.weight.float()[:, None, None] + self.bias.float()[:, None, None]).to(x.dtype)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = GroupNorm(inputs), Convolution(inputs, outputs)
        self.norm2, self.conv2 = GroupNorm(outputs), Convolution(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else Convolution(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(functional.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(functional.silu(self.norm2(y)))


class PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.attention = GroupNorm(channels), Attention(channels, Heads(1, 1, channels), "qkvo")

    def forward(self, x: Tensor) -> Tensor:
        return x + self.attention(self.norm(x).flatten(2).mT, None, plainly()).mT.reshape(x.shape)


class Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int, attends: bool, last: bool) -> None:
        super().__init__()
        self.block = nn.ModuleList(Residual(outputs if index else inputs, outputs) for index in range(depth))
        self.attn = nn.ModuleList(PixelAttention(outputs) if attends else nn.Identity() for _ in range(depth))
        self.downsample = nn.Identity() if last else Convolution(outputs, outputs, halving=True)

    def forward(self, x: Tensor) -> Tensor:
        for block, attend in zip(self.block, self.attn):
            x = attend(block(x))
        return self.downsample(x)


class Vqgan(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        widths, attends = (
            [config.base_channels * n for n in (1, *config.channel_multiplier)],
            config.attn_type == "vanilla",
        )
        levels, width = len(widths) - 1, widths[-1]
        self.side = config.resolution >> (levels - 1)
        self.conv_in = Convolution(config.in_channels, widths[0])
        self.down = nn.ModuleList()
        for level in range(levels):
            here = attends and config.resolution >> level in (config.attn_resolutions or ())
            self.down.append(Level(widths[level], widths[level + 1], config.num_res_blocks, here, level == levels - 1))
        middle = Residual(width, width), PixelAttention(width) if attends else nn.Identity(), Residual(width, width)
        self.mid = nn.ModuleDict(dict(zip(("block_1", "attn_1", "block_2"), middle)))
        self.norm_out, self.conv_out = GroupNorm(width), Convolution(width, config.latent_channels)
        self.quant_conv = Convolution(config.latent_channels, config.embed_dim, 1)
        self.codebook = Embedding(config.num_embeddings, config.embed_dim)

    def forward(self, pixels: Tensor) -> Tensor:
        """The codes of every tile, row by row."""
        x = self.conv_in(pixels.to(self.codebook.weight.dtype))
        for part in (*self.down, *self.mid.values()):
            x = part(x)
        x = self.quant_conv(self.conv_out(functional.silu(self.norm_out(x)))).permute(0, 2, 3, 1).flatten(0, 2).float()
        entries = self.codebook.weight.float()
        return ((entries * entries).sum(1) - 2 * x @ entries.T).argmin(1).to(torch.int32)
