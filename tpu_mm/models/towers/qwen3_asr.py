"""Qwen3-ASR's audio encoder, over packed chunks: three strided convolutions, sinusoids and transformer layers."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.layers.attention import Attend, within_segments
from tpu_mm.layers.linear import Linear, parameter
from tpu_mm.layers.transformer import LayerStack
from tpu_mm.models.decoders.base import require
from tpu_mm.models.encoder_inputs.base import MIN_PACKED_BUCKET, SEGMENT_IDS, SUBSEGMENTS
from tpu_mm.models.encoder_inputs.mel import CHUNK_EMBEDS, CHUNK_FRAMES, CHUNK_STRIDE, KERNEL_SIZE, STRIDE, MelChunks
from tpu_mm.models.towers import whisper
from tpu_mm.models.towers.conformer import sinusoids


class ChunkTower(nn.Module):
    def __init__(self, audio: Any) -> None:
        super().__init__()
        require(audio, n_window=CHUNK_FRAMES // 2)  # transformers counts tokens for no other
        self.width = audio.d_model
        self.num_mel_bins = audio.num_mel_bins
        self.chunks_per_block = max(audio.n_window_infer // CHUNK_FRAMES, 1)
        channels = audio.downsample_hidden_size
        self.conv2d1 = _StridedConv(1, channels)
        self.conv2d2 = _StridedConv(channels, channels)
        self.conv2d3 = _StridedConv(channels, channels)
        self.conv_out = Linear(channels * math.ceil(audio.num_mel_bins / CHUNK_STRIDE), self.width, bias=False)
        layer_config = whisper.layer_config_of(audio, biased="qkvo")
        self.encoder = LayerStack(layer_config, audio.encoder_layers)
        self.ln_post = layer_config.make_norm()

    def layout(self, token_id: int) -> MelChunks:
        return MelChunks(token_id=token_id, num_mel_bins=self.num_mel_bins, chunks_per_block=self.chunks_per_block)

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        """Gives [rows, width]. Each chunk is convolved alone, and its positions start at 0."""
        mel = kwargs["mel"].to(self.conv_out.weight.dtype)  # [chunks, bins, frames]
        planes = self.conv2d3(self.conv2d2(self.conv2d1(mel[:, None])))  # [chunks, channels, bins, rows]
        hidden = self.conv_out(planes.permute(0, 3, 1, 2).flatten(2))
        hidden = hidden + sinusoids(CHUNK_EMBEDS, self.width, hidden.device).to(hidden.dtype)
        states = self.encoder(hidden.flatten(0, 1)[None], self._within_blocks(kwargs))
        return self.ln_post(states[-1][0])

    def _within_blocks(self, kwargs: Mapping[str, Tensor]) -> Attend:
        """The XLA kernel works in the largest power of two that divides the rows, which for whole chunks is tiny."""
        num_rows = len(kwargs[SEGMENT_IDS])
        padding = -num_rows % MIN_PACKED_BUCKET
        segment_ids = functional.pad(kwargs[SEGMENT_IDS], (0, padding))
        subsegments = functional.pad(kwargs[SUBSEGMENTS], (0, padding))
        attend = within_segments(segment_ids, subsegments, window=self.chunks_per_block * CHUNK_EMBEDS)

        def attend_padded(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            q, k, v = (functional.pad(operand, (0, 0, 0, 0, 0, padding)) for operand in (q, k, v))
            return attend(q, k, v, scale)[:, :num_rows]

        return attend_padded


class _StridedConv(nn.Module):
    """Halves the bins and the frames, and applies GELU. It is not sharded: every device has all of its weights."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, KERNEL_SIZE, KERNEL_SIZE)
        self.bias = parameter(outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        output = functional.conv2d(hidden, self.weight, self.bias, stride=STRIDE, padding=KERNEL_SIZE // 2)
        return functional.gelu(output)
