"""Qwen2-Audio: Whisper's encoder, the mean of each pair of frames, and Qwen2."""

from typing import Any

from torch import Tensor

from tpu_mm.layers.linear import Linear
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.mel import MelFrames
from tpu_mm.models.interfaces import MultiModalModel
from tpu_mm.models.names import OPT_LAYER, Names, llava_prefixes
from tpu_mm.models.towers import whisper

FRAMES_PER_EMBED = 2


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
        mel_frames = MelFrames(
            token_id=config.audio_token_id,
            num_mel_bins=audio.num_mel_bins,
            frames_per_window=audio.max_source_positions,
            frames_per_embed=FRAMES_PER_EMBED,
            max_spare_embeds=1,
        )
        self.encoders = {"audio": mel_frames}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        pooled = self.tower(kwargs).unflatten(0, (-1, FRAMES_PER_EMBED)).mean(1)
        return self.projector(self.tower.layer_norm(pooled))
