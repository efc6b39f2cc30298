"""Reads a checkpoint's small files. A family whose files transformers cannot read brings a subclass."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

PREPROCESSORS = {"image": "AutoImageProcessor", "video": "AutoVideoProcessor", "audio": "AutoFeatureExtractor"}


class Reader:
    in_transformers = True
    adds_special_tokens = True  # whether a text prompt gets the tokenizer's own, such as BOS
    template_takes_parts = True  # false if the chat template is a text model's
    cuts_audio = True  # whether the processor takes only one window of a clip

    def __init__(self, folder: Path, fields: Mapping[str, Any]) -> None:
        self.folder, self.fields = folder, fields  # of config.json

    def companions(self) -> dict[str, str]:
        """Other checkpoints that hold parts of this one, by the prefix that their tensors would have here."""
        return {}

    def config(self, companions: Mapping[str, Path]) -> Any:
        return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def processor(self, config: Any) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def preprocessor(self, config: Any, modality: str) -> Any:
        """The processor's part for one modality, which needs no tokenizer."""
        return getattr(transformers, PREPROCESSORS[modality]).from_pretrained(self.folder, trust_remote_code=False)
