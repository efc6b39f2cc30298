"""Qwen3-ASR: a convolutional audio encoder that attends in blocks of 8 s, an MLP, and Qwen3."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.transformer import MLP
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import Names
from tpu_mm.models.towers import whisper
from tpu_mm.models.towers.qwen3_asr import ChunkTower
from tpu_mm.models.transcription.base import SupportsTranscription
from tpu_mm.models.transcription.qwen3_asr import Qwen3AsrFormat

PREFIXES = {
    "model.language_model.": "decoder.",
    "lm_head.": "decoder.lm_head.",
    "model.multi_modal_projector.": "projector.",
}


class Qwen3AsrAdapter(HFAdapter):
    cuts_audio = False  # the mel's floor depends on the whole clip
    takes_text_alone = False

    def config(self, companions: Mapping[str, Path]) -> Any:
        if "thinker_config" in self.fields:  # transformers would ignore it, and take the defaults
            raise CheckpointError(
                "config.json has thinker_config, so this Qwen3-ASR is in its maker's format; "
                "use its -hf twin, such as Qwen/Qwen3-ASR-1.7B-hf"
            )
        return super().config(companions)


class Qwen3Asr(MultiModalModel, SupportsTranscription):
    architectures = ("Qwen3ASRForConditionalGeneration",)
    hf_adapter = Qwen3AsrAdapter
    names = Names(PREFIXES | whisper.prefixes("model.audio_tower."), whisper.SUBSTRINGS_WITH_MLP)
    transcription_format = Qwen3AsrFormat

    def __init__(self, config: Any) -> None:
        super().__init__()
        audio = config.audio_config
        self.decoder = Decoder(config.text_config, config.tie_word_embeddings)
        self.tower = ChunkTower(audio)
        self.projector = MLP(audio.d_model, audio.d_model, self.decoder.width, act=audio.activation_function)
        self.encoders = {"audio": self.tower.layout(config.audio_token_id)}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        return self.projector(self.tower(kwargs))
