"""Qwen2-Audio: Whisper's encoder, the mean of each two frames, and Qwen2."""

from typing import Any

from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.mel import MelFrames
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import OPT_LAYER, Names, llava_prefixes
from tpu_mm.models.towers import whisper

POOLED = 2  # frames


class Qwen2Audio(MultiModalModel):
    architectures = ("Qwen2AudioForConditionalGeneration",)
    names = Names(
        llava_prefixes({"linear.": "projector."})
        | whisper.prefixes("audio_tower.", "model.audio_tower.")
        | {"language_model.model.model.": "decoder."},  # as save_pretrained writes it
        OPT_LAYER,
    )

    def __init__(self, config: Any) -> None:
        super().__init__()
        audio = config.audio_config
        self.decoder = Decoder(config.text_config, tied=False)
        self.tower = whisper.WhisperTower(audio)
        self.projector = Linear(audio.d_model, self.decoder.width)
        sizes = audio.num_mel_bins, audio.max_source_positions, POOLED
        self.encoders = {"audio": MelFrames(config.audio_token_id, *sizes, spare_rows=1)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.tower.layer_norm(self.tower(kwargs).unflatten(0, (-1, POOLED)).mean(1)))
