"""Ultravox: Whisper's encoder, a projector over stacked frames, and a text model. Either end may be another
checkpoint, which config.json names."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.models.contract import MultiModalModel
from tpu_mm.models.decoders.decoder import Decoder
from tpu_mm.models.encoders.encoder import SUBSEGMENTS, Arrays
from tpu_mm.models.encoders.mel import MelFrames
from tpu_mm.models.layers import Linear, activation
from tpu_mm.models.names import OPT_LAYER, Names, llava_prefixes
from tpu_mm.models.norms import RMSNorm
from tpu_mm.models.towers import whisper
from tpu_mm.models.ultravox_reader import UltravoxReader

EPS = 1e-6
DECODERS = ("llama", "mistral", "qwen2", "qwen3")


class Clips(MelFrames):
    """The placeholder's id is the tokenizer's business, and may lie outside the vocabulary."""

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        return np.arange(len(token_ids))


class Projector(nn.Module):
    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gated = config.projector_act == "swiglu"
        hidden = config.hidden_size // 2 if self.gated else config.hidden_size
        self.act = activation("silu" if self.gated else config.projector_act)
        self.ln_pre = RMSNorm(inputs, EPS)
        self.linear_1 = Linear(inputs, config.hidden_size, bias=False)
        self.ln_mid = RMSNorm(hidden, EPS) if config.projector_ln_mid else nn.Identity()
        self.linear_2 = Linear(hidden, outputs, bias=False)
        self.ln_post = nn.Identity() if config.projector_ln_mid else RMSNorm(outputs, EPS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear_1(self.ln_pre(x))
        if self.gated:
            value, gate = x.chunk(2, dim=-1)
            x = value * self.act(gate)
        else:
            x = self.act(x)
        return self.ln_post(self.linear_2(self.ln_mid(x)))


class Ultravox(MultiModalModel):
    architectures = ("UltravoxModel",)
    reader = UltravoxReader
    names = Names(
        llava_prefixes({"": "projector."}) | whisper.prefixes("audio_tower.", "audio_tower.model.encoder."),
        OPT_LAYER,
    )
    skipped = (*MultiModalModel.skipped, r"tower\.(model\.decoder|proj_out)\..*")  # the rest of a whole Whisper

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, audio, self.stack = config.text_config, config.audio_config, config.stack_factor
        if text.model_type not in DECODERS:
            raise CheckpointError(f"Ultravox with {text.model_type} is not supported; {', '.join(DECODERS)} are")
        self.decoder = Decoder(text, text.tie_word_embeddings)
        self.tower = whisper.WhisperTower(audio)
        self.projector = Projector(config, audio.d_model * self.stack, self.decoder.width)
        self.encoders = {"audio": Clips(self.decoder.vocab, audio.num_mel_bins, audio.max_source_positions, self.stack)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        x = self.tower.layer_norm(self.tower(kwargs))
        x = x * (kwargs[SUBSEGMENTS] == 0)[:, None].to(x.dtype)  # the last stack is filled with zeros
        return self.projector(x.reshape(len(x) // self.stack, -1))
