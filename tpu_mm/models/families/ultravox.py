"""Ultravox: Whisper's encoder and a projector before a text model. transformers lacks it, so its adapter is ours.

Ultravox: Whisper's encoder, a projector over stacked frames, and a text model. Either end may be another
checkpoint, which config.json names.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from tpu_mm.errors import CheckpointError
from tpu_mm.layers.linear import Linear, activation
from tpu_mm.layers.norms import RMSNorm
from tpu_mm.models.decoder import Decoder
from tpu_mm.models.encoder_inputs.base import SUBSEGMENTS, Arrays
from tpu_mm.models.encoder_inputs.mel import STRIDE, MelFrames
from tpu_mm.models.interfaces import HFAdapter, MultiModalModel
from tpu_mm.models.names import OPT_LAYER, Names, llava_prefixes
from tpu_mm.models.towers import whisper

PROJECTOR = {"hidden_size": 4096, "stack_factor": 8, "projector_act": "swiglu", "projector_ln_mid": False}  # defaults
UNSUPPORTED = ("audio_latency_block_size", "num_projector_layers", "llm_only_training")
PARTS = {"text": ("language_model.", "llama"), "audio": ("audio_tower.", "whisper")}  # tensors' prefix, default type
HOP, RATE = 160, 16000  # every Whisper's


class UltravoxAdapter(HFAdapter):
    in_transformers = False
    adds_special_tokens = False
    template_takes_parts = False
    cuts_audio = False

    def companions(self) -> dict[str, str]:
        return {prefix: name for part, (prefix, _) in PARTS.items() if (name := self.fields.get(f"{part}_model_id"))}

    def config(self, companions: Mapping[str, Path]) -> Any:
        for name in filter(self.fields.get, UNSUPPORTED):
            raise CheckpointError(f"Ultravox with {name} set in config.json is not supported")
        fields = {name: self.fields.get(name, default) for name, default in PROJECTOR.items()}
        for part, (prefix, usual) in PARTS.items():
            if prefix in companions:
                config = transformers.AutoConfig.from_pretrained(companions[prefix], trust_remote_code=False)
            else:
                given = {"model_type": usual, **(self.fields.get(f"{part}_config") or {})}
                config = transformers.AutoConfig.for_model(**given)
            fields[f"{part}_config"] = config
        return transformers.PreTrainedConfig(**fields)

    def processor(self, config: Any) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, config=config.text_config, trust_remote_code=False
        )
        return UltravoxProcessor(tokenizer, self.preprocessor(config, "audio"), config)

    def preprocessor(self, config: Any, modality: str) -> Any:
        return transformers.WhisperFeatureExtractor(config.audio_config.num_mel_bins, RATE, HOP)


class UltravoxProcessor:
    """As much of a transformers processor as one clip needs."""

    audio_token = "<|audio|>"

    def __init__(self, tokenizer: Any, feature_extractor: Any, config: Any) -> None:
        tokenizer.add_tokens([self.audio_token], special_tokens=True)  # older checkpoints lack it
        self.tokenizer, self.feature_extractor = tokenizer, feature_extractor
        self.chat_template, self.audio_token_id = (
            tokenizer.chat_template,
            tokenizer.convert_tokens_to_ids(self.audio_token),
        )
        self._window, self._row = config.audio_config.max_source_positions * STRIDE, config.stack_factor * STRIDE

    def __call__(self, *, audio: Sequence[np.ndarray], **_: Any) -> dict[str, torch.Tensor]:
        """The mel frames are normalised over the whole clip, however many windows it has."""
        whole = {"padding": "longest", "pad_to_multiple_of": HOP, "truncation": False, "return_attention_mask": True}
        mel = self.feature_extractor(audio, sampling_rate=RATE, return_tensors="pt", **whole)
        full, rest = divmod(int(mel["attention_mask"].sum()), self._window)
        tokens = full * -(-self._window // self._row) + -(-rest // self._row)
        return {
            "input_ids": torch.full((1, tokens), self.audio_token_id),
            "input_features": mel["input_features"],
            "feature_attention_mask": mel["attention_mask"],
        }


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
    hf_adapter = UltravoxAdapter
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
        self.encoders = {
            "audio": Clips(self.decoder.vocab_size, audio.num_mel_bins, audio.max_source_positions, self.stack)
        }

    def get_multimodal_embeddings(self, **kwargs: Tensor) -> Tensor:
        x = self.tower.layer_norm(self.tower(kwargs))
        x = x * (kwargs[SUBSEGMENTS] == 0)[:, None].to(x.dtype)  # the last stack is filled with zeros
        return self.projector(x.reshape(len(x) // self.stack, -1))
