"""The encoder of a VQGAN: convolutions, and then the nearest entry of a codebook for each position."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.attention import Attention, eager_attention
from tpu_mm.layers.linear import Embedding, Heads, parameter
from tpu_mm.layers.norms import LayerNorm

NUM_GROUPS = 32
SUBSTRINGS = {
    ".q.": (".attention.q_proj.",),
    ".k.": (".attention.k_proj.",),
    ".v.": (".attention.v_proj.",),
    ".proj_out.": (".attention.o_proj.",),
    ".downsample.conv.": (".downsample.",),
}


class Vqgan(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        num_levels = len(config.channel_multiplier)
        has_attention = config.attn_type == "vanilla"
        attention_resolutions = config.attn_resolutions or ()
        self.side = config.resolution >> (num_levels - 1)  # of the grid of codes

        channels = config.base_channels
        self.conv_in = Convolution(config.in_channels, channels)
        self.down = nn.ModuleList()
        for index, multiplier in enumerate(config.channel_multiplier):
            outputs = config.base_channels * multiplier
            resolution = config.resolution >> index
            level = Level(
                channels,
                outputs,
                num_blocks=config.num_res_blocks,
                has_attention=has_attention and resolution in attention_resolutions,
                downsamples=index < num_levels - 1,
            )
            self.down.append(level)
            channels = outputs
        self.mid = nn.ModuleDict(
            {
                "block_1": ResnetBlock(channels, channels),
                "attn_1": PixelAttention(channels) if has_attention else nn.Identity(),
                "block_2": ResnetBlock(channels, channels),
            }
        )
        self.norm_out = GroupNorm(channels)
        self.conv_out = Convolution(channels, config.latent_channels)
        self.quant_conv = Convolution(config.latent_channels, config.embed_dim, kernel_size=1)
        self.codebook = Embedding(config.num_embeddings, config.embed_dim)

    def forward(self, pixels: Tensor) -> Tensor:
        """The codes of every tile, row by row."""
        hidden = self.conv_in(pixels.to(self.codebook.weight.dtype))
        for level in self.down:
            hidden = level(hidden)
        for block in self.mid.values():
            hidden = block(hidden)
        hidden = self.conv_out(functional.silu(self.norm_out(hidden)))
        latents = self.quant_conv(hidden).permute(0, 2, 3, 1).flatten(0, 2).float()  # [positions, embed_dim]
        entries = self.codebook.weight.float()
        # The squared distance, less the latent's own square, which is the same for every entry.
        distances = (entries * entries).sum(1) - 2 * latents @ entries.T
        return distances.argmin(1).to(torch.int32)


class Level(nn.Module):
    """The blocks at one resolution."""

    def __init__(self, inputs: int, outputs: int, *, num_blocks: int, has_attention: bool, downsamples: bool) -> None:
        super().__init__()
        self.block = nn.ModuleList()
        self.attn = nn.ModuleList()
        for index in range(num_blocks):
            self.block.append(ResnetBlock(inputs if index == 0 else outputs, outputs))
            self.attn.append(PixelAttention(outputs) if has_attention else nn.Identity())
        self.downsample = Convolution(outputs, outputs, downsamples=True) if downsamples else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn):
            hidden = attention(block(hidden))
        return self.downsample(hidden)


class ResnetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = GroupNorm(inputs)
        self.conv1 = Convolution(inputs, outputs)
        self.norm2 = GroupNorm(outputs)
        self.conv2 = Convolution(outputs, outputs)
        self.nin_shortcut = nn.Identity() if inputs == outputs else Convolution(inputs, outputs, kernel_size=1)

    def forward(self, hidden: Tensor) -> Tensor:
        branch = self.conv1(functional.silu(self.norm1(hidden)))
        return self.nin_shortcut(hidden) + self.conv2(functional.silu(self.norm2(branch)))


class PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = GroupNorm(channels)
        self.attention = Attention(channels, Heads(query=1, kv=1, dim=channels), "qkvo")

    def forward(self, hidden: Tensor) -> Tensor:
        pixels = self.norm(hidden).flatten(2).mT  # [tiles, pixels, channels]
        attended = self.attention(pixels, None, eager_attention())
        return hidden + attended.mT.reshape(hidden.shape)


class Convolution(nn.Module):
    """It is not sharded: every device has all of its weights."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int = 3, downsamples: bool = False) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, kernel_size, kernel_size)
        self.bias = parameter(outputs)
        self.downsamples = downsamples

    def forward(self, hidden: Tensor) -> Tensor:
        if self.downsamples:
            return functional.conv2d(functional.pad(hidden, (0, 1, 0, 1)), self.weight, self.bias, stride=2)
        return functional.conv2d(hidden, self.weight, self.bias, padding=self.weight.shape[-1] // 2)


class GroupNorm(LayerNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, hidden: Tensor) -> Tensor:
        centred = hidden.float() - _group_mean(hidden.float())
        normed = centred * torch.rsqrt(_group_mean(centred * centred) + self.eps)
        scaled = normed * self.weight.float()[:, None, None]
        return (scaled + self.bias.float()[:, None, None]).to(hidden.dtype)


def _group_mean(values: Tensor) -> Tensor:
    """The mean of each channel's group: [tiles, channels, height, width] becomes [tiles, channels, 1, 1].

    Each channel's own mean comes first, since regrouping the pixels themselves would make a TPU copy them.
    """
    channel_means = values.mean((2, 3)).unflatten(1, (NUM_GROUPS, -1))
    group_means = channel_means.mean(-1, keepdim=True).expand_as(channel_means)
    return group_means.flatten(1)[:, :, None, None]
