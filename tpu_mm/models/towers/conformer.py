"""Gemma 4's audio encoder, over packed rows: two strided convolutions, and conformer layers.

A row reads only itself and a few rows before it. Those are found by shifting, and a row's position in its own clip says
how many of them belong to that clip.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.clipped import ClippedLinear, clip_linears
from tpu_mm.layers.linear import Heads, Linear, parameter
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import COLUMN_PARALLEL, ROW_PARALLEL, activation
from tpu_mm.models.decoders.base import require
from tpu_mm.models.encoder_inputs.mel import KERNEL_SIZE, STRIDE, SubsampledMel

EPS = 1e-6  # of the norms that do not read the config's
MLP_RATIO = 4
MAX_TIMESCALE = 10_000  # of the sinusoids that encode a distance


class Conformer(nn.Module):
    def __init__(self, audio: Any) -> None:
        super().__init__()
        # With other values, transformers' encoding of a distance depends on how it cuts the rows into blocks.
        require(audio, attention_context_right=0, attention_chunk_size=audio.attention_context_left - 1)
        self.config = audio
        self.width = audio.output_proj_dims
        self.eps = audio.rms_norm_eps
        first_channels, second_channels = audio.subsampling_conv_channels
        self.num_mel_bins = first_channels  # transformers sizes the projection below for as many
        self.conv1 = _StridedConv(1, first_channels, self.eps)
        self.conv2 = _StridedConv(first_channels, second_channels, self.eps)
        self.input_proj = Linear(self.num_mel_bins // STRIDE**2 * second_channels, audio.hidden_size, bias=False)
        self.layers = nn.ModuleList(_ConformerLayer(audio) for _ in range(audio.num_hidden_layers))
        self.output_proj = Linear(audio.hidden_size, self.width)

    def layout(self, token_id: int) -> SubsampledMel:
        return SubsampledMel(token_id=token_id, num_mel_bins=self.num_mel_bins)

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        """Gives [rows, width]."""
        dtype = self.output_proj.weight.dtype
        positions = kwargs["row_positions"]
        halved = self.conv1(kwargs["mel"].to(dtype)[..., None], kwargs["halved_positions"])
        halved = halved * kwargs["inside"][:, None, None].to(dtype)
        hidden = self.input_proj(self.conv2(halved, positions).flatten(1))
        distances = sinusoids(self.config.attention_context_left - 1, self.config.hidden_size, hidden.device)
        for layer in self.layers:
            hidden = layer(hidden, positions, distances.to(dtype))
        return self.output_proj(hidden)


def _earlier_rows(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    """[rows, count, ...]: each row, the one before it, and so on, with zeros for those before its clip's start."""
    padded = torch.cat([rows.new_zeros(count - 1, *rows.shape[1:]), rows])
    shifted = [padded[count - 1 - distance :][: len(rows)] for distance in range(count)]
    in_clip = _in_clip(positions, count).reshape(len(rows), count, *[1] * (rows.ndim - 1))
    # A product with 0 would let in a NaN from the clip before, which may be another request's.
    return torch.where(in_clip, torch.stack(shifted, dim=1), rows.new_zeros(()))


def _in_clip(positions: Tensor, count: int) -> Tensor:
    """[rows, count]: whether the row at each distance before a row is in the same clip."""
    return torch.arange(count, dtype=positions.dtype, device=positions.device) <= positions[:, None]


def sinusoids(count: int, width: int, device: torch.device) -> Tensor:
    """[count, width]: the encoding of each distance from 0 on."""
    num_rates = width // 2
    rates = torch.exp(torch.arange(num_rates) * -(math.log(MAX_TIMESCALE) / (num_rates - 1)))
    angles = torch.arange(count)[:, None].float().to(device) * rates.to(device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


class _StridedConv(nn.Module):
    """A 3 x 3 convolution that halves the frames and the bins, a layer norm with no bias, and a ReLU."""

    def __init__(self, inputs: int, outputs: int, eps: float) -> None:
        super().__init__()
        self.conv = Linear((inputs, KERNEL_SIZE, KERNEL_SIZE), outputs, bias=False)
        self.norm = RMSNorm(outputs, eps)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """`hidden` is [frames, bins, channels], and `positions` are those of the frames that come out."""
        even, odd = hidden.unflatten(0, (-1, STRIDE)).unbind(1)
        previous = _earlier_rows(odd, positions, 2)[:, 1]
        in_time = torch.stack([previous, even, odd], dim=-1)  # [frames, bins, channels, kernel]
        even, odd = in_time.unflatten(1, (-1, STRIDE)).unbind(2)
        previous = torch.cat([torch.zeros_like(odd[:, :1]), odd[:, :-1]], dim=1)
        windows = torch.stack([previous, even, odd], dim=-1).flatten(2)  # [frames, bins, channels * kernel * kernel]
        output = self.conv(windows).float()
        centred = output - output.mean(-1, keepdim=True)
        return functional.relu(self.norm(centred)).to(hidden.dtype)


class _ClampedNorm(RMSNorm):
    """The config's `gradient_clipping` bounds its input, in inference too."""

    def __init__(self, audio: Any, eps: float = EPS) -> None:
        super().__init__(audio.hidden_size, eps)
        self.bound = audio.gradient_clipping

    def forward(self, hidden: Tensor) -> Tensor:
        clamped = hidden.float().clamp(-self.bound, self.bound)
        return super().forward(clamped).to(hidden.dtype)


class _ConformerLayer(nn.Module):
    def __init__(self, audio: Any) -> None:
        super().__init__()
        self.feed_forward1 = _FeedForward(audio)
        self.norm_pre_attn = _ClampedNorm(audio)
        self.self_attn = _LocalAttention(audio)
        self.norm_post_attn = _ClampedNorm(audio)
        self.lconv1d = _CausalConv(audio)
        self.feed_forward2 = _FeedForward(audio)
        self.norm_out = _ClampedNorm(audio)

    def forward(self, hidden: Tensor, positions: Tensor, distances: Tensor) -> Tensor:
        hidden = hidden + self.feed_forward1(hidden)
        attended = self.self_attn(self.norm_pre_attn(hidden), positions, distances)
        hidden = hidden + self.norm_post_attn(attended)
        hidden = hidden + self.lconv1d(hidden, positions)
        hidden = hidden + self.feed_forward2(hidden)
        return self.norm_out(hidden)


class _FeedForward(nn.Module):
    def __init__(self, audio: Any) -> None:
        super().__init__()
        width = audio.hidden_size
        self.pre_layer_norm = _ClampedNorm(audio)
        self.ffw_layer_1 = Linear(width, MLP_RATIO * width, bias=False, axes=COLUMN_PARALLEL)
        self.ffw_layer_2 = Linear(MLP_RATIO * width, width, bias=False, axes=ROW_PARALLEL)
        self.post_layer_norm = _ClampedNorm(audio)
        self.act = activation(audio.hidden_act)
        self.residual_weight = audio.residual_weight
        clip_linears(self, has_bounds=audio.use_clipped_linears)

    def forward(self, hidden: Tensor) -> Tensor:
        inner = self.act(self.ffw_layer_1(self.pre_layer_norm(hidden)))
        return self.post_layer_norm(self.ffw_layer_2(inner)) * self.residual_weight


class _LocalAttention(nn.Module):
    """A row has so few keys that it needs no kernel."""

    def __init__(self, audio: Any) -> None:
        super().__init__()
        width = audio.hidden_size
        self.head_dim = width // audio.num_attention_heads
        self.soft_cap = audio.attention_logit_cap
        self.masked_score = audio.attention_invalid_logits_value
        heads = Heads(query=audio.num_attention_heads, kv=audio.num_attention_heads, dim=self.head_dim)

        def projection(*axes: str | None) -> Linear:
            return Linear(width, width, bias=False, axes=axes, heads=heads)

        has_bounds = audio.use_clipped_linears
        self.q_proj = ClippedLinear(projection("query_heads", None), has_bounds)
        self.k_proj = ClippedLinear(projection("kv_heads", None), has_bounds)
        self.v_proj = ClippedLinear(projection("kv_heads", None), has_bounds)
        self.post = ClippedLinear(projection(None, "query_heads"), has_bounds)
        self.relative_k_proj = projection("kv_heads", None)
        self.per_dim_scale = parameter(self.head_dim)

    def forward(self, hidden: Tensor, positions: Tensor, distances: Tensor) -> Tensor:
        """`distances` is [keys, width]. It encodes how far each of a row's keys lies before that row."""
        num_keys = len(distances)
        q_scale = functional.softplus(self.per_dim_scale.float()) * (self.head_dim**-0.5 / math.log(2))
        k_scale = math.log2(1 + math.e)
        q = self._by_head(self.q_proj(hidden)) * q_scale  # [rows, heads, dim]
        k = self._by_head(self.k_proj(hidden)) * k_scale
        v = self._by_head(self.v_proj(hidden))
        keys = _earlier_rows(k, positions, num_keys) + self._by_head(self.relative_k_proj(distances))
        scores = (q[:, None] * keys).sum(-1)  # [rows, keys, heads]
        scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        scores = scores.masked_fill(~_in_clip(positions, num_keys)[:, :, None], self.masked_score)
        output = (scores.softmax(1)[..., None] * _earlier_rows(v, positions, num_keys)).sum(1)
        return self.post(output.flatten(1).to(hidden.dtype))

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.float().unflatten(-1, (-1, self.head_dim))


class _CausalConv(nn.Module):
    """A gated linear layer, a depthwise convolution over the rows before, and a linear layer."""

    def __init__(self, audio: Any) -> None:
        super().__init__()
        width = audio.hidden_size
        self.pre_layer_norm = RMSNorm(width, audio.rms_norm_eps)
        self.linear_start = Linear(width, 2 * width, bias=False)
        self.taps = parameter(width, 1, audio.conv_kernel_size, matrix=True)  # the last is for the row itself
        self.conv_norm = _ClampedNorm(audio, audio.rms_norm_eps)
        self.linear_end = Linear(width, width, bias=False)
        self.act = activation(audio.hidden_act)
        clip_linears(self, has_bounds=audio.use_clipped_linears)

    def forward(self, hidden: Tensor, positions: Tensor) -> Tensor:
        values, gates = self.linear_start(self.pre_layer_norm(hidden)).float().chunk(2, dim=-1)
        taps = self.taps.float().T.flip(0)  # [distances, width]
        windows = _earlier_rows(values * torch.sigmoid(gates), positions, len(taps))
        convolved = (windows * taps).sum(1).to(hidden.dtype)
        return self.linear_end(self.act(self.conv_norm(convolved)))
