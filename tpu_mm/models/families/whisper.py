"""Whisper: an encoder over 30 s of audio, and a decoder whose every block cross-attends to it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tpu_mm.layers.attention import within_tiles
from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.decoders.whisper import decoder_prefixes
from tpu_mm.models.encoder_inputs.mel import KERNEL_SIZE, STRIDE
from tpu_mm.models.encoder_inputs.padded_window import INPUT_FEATURES, PaddedWindow
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import OPT_LAYER, Names
from tpu_mm.models.towers import whisper
from tpu_mm.models.transcription.base import SupportsTranscription
from tpu_mm.models.transcription.whisper import WhisperFormat


class WhisperAdapter(HFAdapter):
    adds_special_tokens = False  # the tokenizer would add a header of its own, and an end token
    takes_text_alone = False


class Whisper(MultiModalModel, SupportsTranscription):
    architectures = ("WhisperForConditionalGeneration",)
    hf_adapter = WhisperAdapter
    transcription_format = WhisperFormat
    is_encoder_decoder = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        prefixes = decoder_prefixes("model.decoder.", config.decoder_layers) | whisper.prefixes("model.encoder.")
        self.names = Names(prefixes | {"proj_out.": "decoder.lm_head."}, OPT_LAYER)
        self.decoder = Decoder(config, tied=config.tie_word_embeddings)
        self.tower = whisper.WhisperTower(config)
        window = PaddedWindow(num_mel_bins=config.num_mel_bins, num_frames=config.max_source_positions)
        self.encoders = {"audio": window}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        """Whole windows need none of the masks with which the tower's own `forward` keeps packed clips apart."""
        tower = self.tower
        mel = kwargs[INPUT_FEATURES].transpose(1, 2).to(tower.conv1.weight.dtype)  # [windows, mel frames, bins]
        hidden = functional.gelu(_convolve(tower.conv1, mel, stride=1))
        hidden = functional.gelu(_convolve(tower.conv2, hidden, stride=STRIDE))
        states = tower.encoder(hidden + tower.embed_positions.weight, within_tiles)
        return tower.layer_norm(states[-1].flatten(0, 1))


def _convolve(layer: Linear, frames: Tensor, *, stride: int) -> Tensor:
    """Along the middle axis of [windows, frames, channels], with zeros past both ends."""
    num_frames = frames.shape[1]
    margin = KERNEL_SIZE // 2
    padded = functional.pad(frames, (0, 0, margin, margin))
    shifted = [padded[:, shift : shift + num_frames : stride] for shift in range(KERNEL_SIZE)]
    return layer(torch.stack(shifted, dim=-1).flatten(2))
