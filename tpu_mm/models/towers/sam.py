"""Segment Anything's image encoder, as DeepSeek-OCR has it: with two more convolutions that each halve the sides.

It takes a square of any size. Hidden states are [images, height, width, channels].
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.attention import Attention, within_tiles
from tpu_mm.layers.linear import Linear, parameter
from tpu_mm.layers.norms import LayerNorm
from tpu_mm.layers.transformer import LayerConfig, with_barrier
from tpu_mm.models.decoders.base import require
from tpu_mm.models.encoder_inputs.patches import PositionTable

DOWNSAMPLING = 4  # of a side, by the last two convolutions
NECK_EPS = 1e-6


class SamTower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        require(config, use_abs_pos=True, use_rel_pos=True)
        layer_config = LayerConfig.of_tower(
            width=config.hidden_size,
            num_heads=config.num_attention_heads,
            intermediate_size=config.mlp_dim,
            act=config.hidden_act,
            eps=config.layer_norm_eps,
            biased="qkvo" if config.qkv_bias else "o",
        )
        width = layer_config.width
        self.patch_size = config.patch_size
        side = config.image_size // self.patch_size
        self.patch_embedding = Linear((config.num_channels, self.patch_size, self.patch_size), width)
        self.pos_embed = parameter(side, side, width)
        self.layers = nn.ModuleList(
            SamLayer(layer_config, side, window=0 if index in config.global_attn_indexes else config.window_size)
            for index in range(config.num_hidden_layers)
        )

        neck_width = config.output_channels
        middle_width, out_width = config.downsample_channels
        self.neck = nn.Sequential(
            Linear((width, 1, 1), neck_width, bias=False),
            LayerNorm(neck_width, NECK_EPS),
            Convolution(neck_width, neck_width, stride=1),
            LayerNorm(neck_width, NECK_EPS),
        )
        self.downsample = nn.Sequential(
            Convolution(neck_width, middle_width, stride=2), Convolution(middle_width, out_width, stride=2)
        )

    def num_outputs(self, image_size: int) -> int:
        return math.ceil(image_size // self.patch_size / DOWNSAMPLING) ** 2

    def forward(self, pixels: Tensor) -> Tensor:
        """[images, channels, height, width] -> [images, outputs, width]"""
        side = pixels.shape[-1] // self.patch_size
        patches = pixels.reshape(*pixels.shape[:2], side, self.patch_size, side, self.patch_size)
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        hidden = self.patch_embedding(patches.to(self.pos_embed.dtype)) + self._positions(side)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.downsample(self.neck(hidden)).flatten(1, 2)

    def _positions(self, side: int) -> Tensor:
        if side == len(self.pos_embed):
            return self.pos_embed
        table = PositionTable(len(self.pos_embed), "bicubic", align_corners=False, antialias=True)
        resized_rows = _resized(self.pos_embed.float(), table, side)
        return _resized(resized_rows.transpose(0, 1), table, side).transpose(0, 1).to(self.pos_embed.dtype)


class SamLayer(nn.Module):
    """It attends within windows of `window` patches a side, or over the whole image if that is 0."""

    def __init__(self, config: LayerConfig, image_side: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.attention_norm = config.make_norm()
        self.attn = RelativeAttention(config, trained_side=window or image_side)
        self.mlp_norm = config.make_norm()
        self.mlp = config.build_mlp()

    def forward(self, hidden: Tensor) -> Tensor:
        side = hidden.shape[1]
        window = self.window or side
        # The padding is added after the norm, and is attended to: its keys and values are the biases.
        windows = _into_windows(self.attention_norm(hidden), window)
        attended = self.attn(windows, None, self.attn.attend)
        hidden = hidden + _out_of_windows(attended, window, side)
        hidden = hidden + self.mlp(self.mlp_norm(hidden))
        return with_barrier(hidden.flatten(1, 2)).view_as(hidden)


class RelativeAttention(Attention):
    """A score also has the query's products with two learned vectors: for the key's offset in rows, and in columns.

    As a matrix, those terms would take 800 MB for one image. So a query is extended by its term for each row and each
    column, and a key by a one-hot row and column. The plain kernel's product then includes them.
    """

    def __init__(self, config: LayerConfig, trained_side: int) -> None:
        super().__init__(config.width, config.heads, config.biased)
        self.rel_pos_h = parameter(2 * trained_side - 1, config.heads.dim)
        self.rel_pos_w = parameter(2 * trained_side - 1, config.heads.dim)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """All are [windows, patches, heads, dim], with a window's patches row by row."""
        side = math.isqrt(q.shape[1])
        grid = q.unflatten(1, (side, side))
        row_terms = torch.einsum("nyxhd,ykd->nyxhk", grid, _by_pair(self.rel_pos_h, side))
        column_terms = torch.einsum("nyxhd,xkd->nyxhk", grid, _by_pair(self.rel_pos_w, side))
        terms = torch.cat([row_terms, column_terms], dim=-1).flatten(1, 2) / scale  # the kernel's scale is not theirs

        identity = torch.eye(side, dtype=k.dtype).to(k.device)
        rows = identity[:, None].expand(side, side, side)
        columns = identity[None].expand(side, side, side)
        places = torch.cat([rows, columns], dim=-1).reshape(side**2, 1, -1).expand(terms.shape)

        extended_q = torch.cat([q, terms], dim=-1)
        extended_k = torch.cat([k, places], dim=-1)
        padded_v = functional.pad(v, (0, 2 * side))  # the kernels take one size of head
        return within_tiles(extended_q, extended_k, padded_v, scale)[..., : self.head_dim]


class Convolution(nn.Module):
    """3 x 3, with no bias. It is not sharded: every device has all of its weights."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, 3, 3)
        self.stride = stride

    def forward(self, hidden: Tensor) -> Tensor:
        output = functional.conv2d(hidden.permute(0, 3, 1, 2), self.weight, stride=self.stride, padding=1)
        return output.permute(0, 2, 3, 1)


def _by_pair(by_offset: Tensor, side: int) -> Tensor:
    """[query's place, key's place, dim], from a vector for each offset. The table is stretched to the side."""
    num_offsets = 2 * side - 1
    if num_offsets != len(by_offset):
        table = PositionTable(len(by_offset), "bilinear", align_corners=False)
        by_offset = _resized(by_offset.float(), table, num_offsets).to(by_offset.dtype)
    places = torch.arange(side, dtype=torch.int32)
    offsets = places[:, None] - places + side - 1
    return by_offset.index_select(0, offsets.flatten().to(by_offset.device)).unflatten(0, (side, side))


def _resized(values: Tensor, table: PositionTable, length: int) -> Tensor:
    """Along the first axis. It is a matmul, since torch_xla cannot lower a bicubic `interpolate`."""
    weights = torch.from_numpy(table.weights(length)).to(values.device)
    return (weights @ values.flatten(1)).unflatten(1, values.shape[1:])


def _into_windows(hidden: Tensor, window: int) -> Tensor:
    """[windows, patches, width]. Zeros fill the last row and the last column of windows."""
    num_images, side, _, width = hidden.shape
    padding = -side % window
    across = (side + padding) // window
    padded = functional.pad(hidden, (0, 0, 0, padding, 0, padding))
    windows = padded.reshape(num_images, across, window, across, window, width).transpose(2, 3)
    return windows.reshape(-1, window**2, width)


def _out_of_windows(windows: Tensor, window: int, side: int) -> Tensor:
    across = math.ceil(side / window)
    width = windows.shape[-1]
    padded = windows.reshape(-1, across, across, window, window, width).transpose(2, 3)
    return padded.reshape(-1, across * window, across * window, width)[:, :side, :side]
