"""Ultravox's config and processor. transformers has neither, and we never run the checkpoint's own code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tpu_mm.errors import CheckpointError
from tpu_mm.models.encoders.mel import STRIDE
from tpu_mm.models.reader import Reader

PROJECTOR = {"hidden_size": 4096, "stack_factor": 8, "projector_act": "swiglu", "projector_ln_mid": False}  # defaults
UNSUPPORTED = ("audio_latency_block_size", "num_projector_layers", "llm_only_training")
PARTS = {"text": ("language_model.", "llama"), "audio": ("audio_tower.", "whisper")}  # tensors' prefix, default type
HOP, RATE = 160, 16000  # every Whisper's


class UltravoxReader(Reader):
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
