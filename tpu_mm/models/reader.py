"""Reads a checkpoint's small files, and calls its processor. A family whose are unusual brings a subclass."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers

PREPROCESSORS = {"image": "AutoImageProcessor", "video": "AutoVideoProcessor", "audio": "AutoFeatureExtractor"}


class Reader:
    in_transformers = True
    adds_special_tokens = True  # whether a text prompt gets the tokenizer's own, such as BOS
    template_takes_parts = True  # false if the chat template is a text model's
    cuts_audio = True  # whether the processor takes only one window of a clip
    takes_text_alone = True  # whether transformers runs a prompt with no media
    template: str | None = None  # for chats, if the checkpoint has none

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

    def process(self, processor: Any, text: str, **arguments: Any) -> dict[str, np.ndarray]:
        """The arrays of one item, whose placeholder is `text`. `input_ids` has the item's own tokens, and no others."""
        output = processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments)
        processed = {field: np.asarray(value) for field, value in output.items()}
        return processed | {"input_ids": processed["input_ids"][0]}

    def frame(self, processor: Any, token_ids: list[int], images: int) -> list[int]:
        """With what the processor adds to a prompt as a whole. Each placeholder is still one token."""
        return token_ids


def plain_template(image: str = "", user: str = "{}", assistant: str = "{}", answer: str = "") -> str:
    """A chat template from each turn's form, the text that stands for an image, and what asks for the answer."""

    def turn(form: str) -> str:
        before, after = map(json.dumps, form.split("{}"))
        parts = "message['content']" if image else "message['content'] if part['type'] == 'text'"
        # A line break keeps two texts apart, and two turns that have no words of their own.
        gap = "{{ '\\n' if not loop.first and loop.previtem['type'] == part['type'] == 'text' else '' }}"
        part = f"{{{{ part['text'] if part['type'] == 'text' else {json.dumps(image)} }}}}"
        end = after if form != "{}" else "'' if loop.last else '\\n'"
        return f"{{{{ {before} }}}}{{% for part in {parts} %}}{gap}{part}{{% endfor %}}{{{{ {end} }}}}"

    either = f"{{% if message['role'] == 'assistant' %}}{turn(assistant)}{{% else %}}{turn(user)}{{% endif %}}"
    ending = f"{{{{ {json.dumps(answer)} if add_generation_prompt else '' }}}}"
    return f"{{% for message in messages %}}{either}{{% endfor %}}{ending}"
