"""Ultravox: Whisper's encoder, a projector over stacked frames, and a text model.

The encoder and the text model may each be another checkpoint, which config.json names. transformers lacks Ultravox,
so its config and its processor are built here.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Linear
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.layers.transformer import activation
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import SUBSEGMENTS, Arrays
from tpu_mm.models.encoder_inputs.mel import STRIDE, MelFrames
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import OPT_LAYER, Names, llava_prefixes
from tpu_mm.models.towers import whisper

DECODERS = ("llama", "mistral", "qwen2", "qwen3")
PROJECTOR_DEFAULTS = {"hidden_size": 4096, "stack_factor": 8, "projector_act": "swiglu", "projector_ln_mid": False}
PROJECTOR_EPS = 1e-6
UNSUPPORTED_FIELDS = ("audio_latency_block_size", "num_projector_layers", "llm_only_training")
# Every Whisper has these two.
HOP_LENGTH = 160
SAMPLING_RATE = 16000


class Backbone(NamedTuple):
    """The text model or the audio encoder."""

    id_field: str  # the field of config.json that may name another checkpoint for it
    config_field: str  # the field that has its config otherwise
    default_model_type: str
    prefix: str  # of its tensors


BACKBONES = (
    Backbone(
        id_field="text_model_id", config_field="text_config", default_model_type="llama", prefix="language_model."
    ),
    Backbone(
        id_field="audio_model_id", config_field="audio_config", default_model_type="whisper", prefix="audio_tower."
    ),
)


class UltravoxAdapter(HFAdapter):
    in_transformers = False
    adds_special_tokens = False
    template_takes_parts = False  # the template is the text model's
    cuts_audio = False

    def companions(self) -> dict[str, str]:
        names = {backbone.prefix: self.fields.get(backbone.id_field) for backbone in BACKBONES}
        return {prefix: name for prefix, name in names.items() if name}

    def config(self, companions: Mapping[str, Path]) -> Any:
        for name in UNSUPPORTED_FIELDS:
            if self.fields.get(name):
                raise CheckpointError(f"Ultravox with {name} set in config.json is not supported")
        fields = {name: self.fields.get(name, default) for name, default in PROJECTOR_DEFAULTS.items()}
        for backbone in BACKBONES:
            fields[backbone.config_field] = self._backbone_config(backbone, companions)
        return transformers.PreTrainedConfig(**fields)

    def _backbone_config(self, backbone: Backbone, companions: Mapping[str, Path]) -> Any:
        if backbone.prefix in companions:
            return transformers.AutoConfig.from_pretrained(companions[backbone.prefix], trust_remote_code=False)
        stated = self.fields.get(backbone.config_field) or {}
        fields = {"model_type": backbone.default_model_type, **stated}
        return transformers.AutoConfig.for_model(**fields)

    def processor(self, config: Any) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, config=config.text_config, trust_remote_code=False
        )
        return UltravoxProcessor(tokenizer, self.preprocessor(config, "audio"), config)

    def preprocessor(self, config: Any, modality: str) -> Any:
        return transformers.WhisperFeatureExtractor(
            feature_size=config.audio_config.num_mel_bins, sampling_rate=SAMPLING_RATE, hop_length=HOP_LENGTH
        )


class UltravoxProcessor:
    """As much of a transformers processor as one clip needs."""

    audio_token = "<|audio|>"

    def __init__(self, tokenizer: Any, feature_extractor: Any, config: Any) -> None:
        tokenizer.add_tokens([self.audio_token], special_tokens=True)  # older checkpoints lack it
        self.tokenizer = tokenizer
        self.feature_extractor = feature_extractor
        self.chat_template = tokenizer.chat_template
        self.audio_token_id = tokenizer.convert_tokens_to_ids(self.audio_token)
        self._mel_frames_per_window = config.audio_config.max_source_positions * STRIDE
        self._mel_frames_per_token = config.stack_factor * STRIDE

    def __call__(self, *, audio: Sequence[np.ndarray], **_: Any) -> dict[str, torch.Tensor]:
        """The mel frames are normalised over the whole clip, however many windows it has."""
        mel = self.feature_extractor(
            audio,
            sampling_rate=SAMPLING_RATE,
            return_tensors="pt",
            padding="longest",
            pad_to_multiple_of=HOP_LENGTH,
            truncation=False,
            return_attention_mask=True,
        )
        num_tokens = self._num_tokens(int(mel["attention_mask"].sum()))
        return {
            "input_ids": torch.full((1, num_tokens), self.audio_token_id),
            "input_features": mel["input_features"],
            "feature_attention_mask": mel["attention_mask"],
        }

    def _num_tokens(self, num_mel_frames: int) -> int:
        """Each window is rounded up to whole tokens by itself."""
        num_full_windows, remainder = divmod(num_mel_frames, self._mel_frames_per_window)
        tokens_per_window = math.ceil(self._mel_frames_per_window / self._mel_frames_per_token)
        return num_full_windows * tokens_per_window + math.ceil(remainder / self._mel_frames_per_token)


class Clips(MelFrames):
    """Every token of a clip takes an embedding, whatever its id.

    Only the tokenizer knows the placeholder's id, which may lie outside the vocabulary.
    """

    def gather(self, processed: Arrays, token_ids: np.ndarray) -> np.ndarray:
        return np.arange(len(token_ids))


class Projector(nn.Module):
    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gated = config.projector_act == "swiglu"
        mid_width = config.hidden_size // 2 if self.gated else config.hidden_size
        self.act = activation("silu" if self.gated else config.projector_act)
        self.ln_pre = RMSNorm(inputs, PROJECTOR_EPS)
        self.linear_1 = Linear(inputs, config.hidden_size, bias=False)
        self.ln_mid = RMSNorm(mid_width, PROJECTOR_EPS) if config.projector_ln_mid else nn.Identity()
        self.linear_2 = Linear(mid_width, outputs, bias=False)
        self.ln_post = nn.Identity() if config.projector_ln_mid else RMSNorm(outputs, PROJECTOR_EPS)

    def forward(self, stacked_frames: Tensor) -> Tensor:
        hidden = self.linear_1(self.ln_pre(stacked_frames))
        if self.gated:
            value, gate = hidden.chunk(2, dim=-1)
            hidden = value * self.act(gate)
        else:
            hidden = self.act(hidden)
        return self.ln_post(self.linear_2(self.ln_mid(hidden)))


class Ultravox(MultiModalModel):
    architectures = ("UltravoxModel",)
    hf_adapter = UltravoxAdapter
    names = Names(
        llava_prefixes({"": "projector."}) | whisper.prefixes("audio_tower.", "audio_tower.model.encoder."),
        OPT_LAYER,
    )
    skipped = (*MultiModalModel.skipped, r"tower\.(model\.decoder|proj_out)\..*")  # the rest of a whole Whisper

    def __init__(self, config: Any) -> None:
        super().__init__()
        text = config.text_config
        audio = config.audio_config
        if text.model_type not in DECODERS:
            raise CheckpointError(f"Ultravox with {text.model_type} is not supported; {', '.join(DECODERS)} are")
        self.stack_factor = config.stack_factor
        self.decoder = Decoder(text, text.tie_word_embeddings)
        self.tower = whisper.WhisperTower(audio)
        self.projector = Projector(config, audio.d_model * self.stack_factor, self.decoder.width)
        clips = Clips(
            token_id=self.decoder.vocab_size,  # so that the decoder never looks the placeholder up in its table
            num_mel_bins=audio.num_mel_bins,
            frames_per_window=audio.max_source_positions,
            frames_per_embed=self.stack_factor,
        )
        self.encoders = {"audio": clips}

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        frames = self.tower.layer_norm(self.tower(kwargs))
        is_audio = kwargs[SUBSEGMENTS] == 0
        frames = frames * is_audio[:, None].to(frames.dtype)  # the last stack is filled up with zeros
        return self.projector(frames.reshape(len(frames) // self.stack_factor, -1))
