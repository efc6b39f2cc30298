"""Whisper's encoder, over packed frames: two convolutions, learned positions and the towers' transformer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import within_segments
from tpu_mm.layers.linear import Embedding, Linear
from tpu_mm.layers.transformer import LayerConfig, Stack
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS, SUBSEGMENTS
from tpu_mm.models.encoder_inputs.mel import KERNEL
from tpu_mm.models.names import under

EPS = 1e-5


def prefixes(*published: str) -> dict[str, str]:
    """For a tower that a family keeps as `tower`."""
    return under(published, {"": "tower.", "layers.": "tower.encoder.layers."})


class WhisperTower(nn.Module):
    """A family applies `layer_norm`, since one pools first."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        if type(config).model_type not in ("whisper", "qwen2_audio_encoder"):
            raise CheckpointError(f"the audio tower {config.model_type} is not supported; Whisper is")
        sizes = config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim
        shape = LayerConfig.of_tower(*sizes, config.activation_function, EPS, biased="qvo")
        self.conv1 = Linear((config.num_mel_bins, KERNEL), shape.width)
        self.conv2 = Linear((shape.width, KERNEL), shape.width)
        self.embed_positions = Embedding(config.max_source_positions, shape.width)
        self.encoder = Stack(shape, config.encoder_layers)
        self.layer_norm = shape.norm()

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        """[frames, width]. Each frame comes with the mel frames that it reads, so no convolution crosses a piece."""
        mel = kwargs["mel"].to(self.conv1.weight.dtype)
        taps = torch.stack([mel[:, shift : shift + KERNEL] for shift in range(KERNEL)], dim=-1)
        x = functional.gelu(self.conv1(taps.flatten(2))) * kwargs["inside"][:, :, None].to(mel.dtype)
        x = functional.gelu(self.conv2(x.transpose(1, 2).flatten(1))) + self.embed_positions(kwargs["frame_positions"])
        return self.encoder(x[None], within_segments(kwargs[SEGMENT_IDS], kwargs[SUBSEGMENTS]))[-1][0]
