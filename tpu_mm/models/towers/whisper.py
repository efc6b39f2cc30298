"""Whisper's encoder, over packed frames: two convolutions, learned positions and transformer layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.attention import within_segments
from tpu_mm.layers.linear import Embedding, Linear
from tpu_mm.layers.transformer import LayerConfig, LayerStack
from tpu_mm.models.encoder_inputs.base import SEGMENT_IDS, SUBSEGMENTS
from tpu_mm.models.encoder_inputs.mel import KERNEL_SIZE
from tpu_mm.models.names import OPT_LAYER, under

EPS = 1e-5
# For a family whose `projector` is an `MLP`. If a prefix renamed its layers, the rule for the tower's would match too.
SUBSTRINGS_WITH_MLP = OPT_LAYER | {"projector.linear_": ("projector.fc",)}


class WhisperTower(nn.Module):
    """The family applies the final `layer_norm`, since Qwen2-Audio pools the frames first."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        if type(config).model_type not in ("whisper", "qwen2_audio_encoder", "voxtral_encoder"):
            raise CheckpointError(f"the audio tower {config.model_type} is not supported; Whisper is")
        width = config.d_model
        layer_config = layer_config_of(config, biased="qvo")
        self.conv1 = Linear((config.num_mel_bins, KERNEL_SIZE), width)
        self.conv2 = Linear((width, KERNEL_SIZE), width)
        self.embed_positions = Embedding(config.max_source_positions, width)
        self.encoder = LayerStack(layer_config, config.encoder_layers)
        self.layer_norm = layer_config.make_norm()

    def forward(self, kwargs: Mapping[str, Tensor]) -> Tensor:
        """Gives [frames, width]. Each frame comes with the mel frames it reads, so no convolution crosses a unit."""
        mel = kwargs["mel"].to(self.conv1.weight.dtype)  # [frames, receptive field, bins]
        shifted = [mel[:, shift : shift + KERNEL_SIZE] for shift in range(KERNEL_SIZE)]
        windows = torch.stack(shifted, dim=-1).flatten(2)  # [frames, kernel, bins * kernel]
        hidden = functional.gelu(self.conv1(windows))
        hidden = hidden * kwargs["inside"][:, :, None].to(mel.dtype)  # the second convolution's zero padding
        hidden = functional.gelu(self.conv2(hidden.transpose(1, 2).flatten(1)))
        hidden = hidden + self.embed_positions(kwargs["frame_positions"])
        states = self.encoder(hidden[None], within_segments(kwargs[SEGMENT_IDS], kwargs[SUBSEGMENTS]))
        return states[-1][0]


def layer_config_of(config: Any, biased: str) -> LayerConfig:
    """For an encoder whose config has Whisper's names."""
    return LayerConfig.of_tower(
        width=config.d_model,
        num_heads=config.encoder_attention_heads,
        intermediate_size=config.encoder_ffn_dim,
        act=config.activation_function,
        eps=EPS,
        biased=biased,
    )


def prefixes(*parents: str) -> dict[str, str]:
    """The prefixes for an encoder that a checkpoint has under any of `parents`, and a family keeps as `tower`."""
    return under(parents, {"": "tower.", "layers.": "tower.encoder.layers."})
