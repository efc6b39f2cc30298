"""The inputs of an encoder-decoder model: one clip for the encoder, and tokens for the decoder."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpu_mm.errors import RequestError
from tpu_mm.inputs.audio import Audio, AudioProcessor
from tpu_mm.request import MultiModalItem

ENCODER_PROMPT = "encoder_prompt"
DECODER_PROMPT = "decoder_prompt"
TEXT_FIELDS = ("prompt", "prompt_token_ids")
CONTROL_TOKEN = re.compile(r"<\|[\w.-]{1,30}\|>", re.ASCII)
TRANSCRIPTION = "use tpu-mm transcribe or /v1/audio/transcriptions"


class WindowProcessor(AudioProcessor):
    """A clip is one window of the encoder's, and has no tokens."""

    def _check_duration(self, audio: Audio, name: str) -> None:
        extractor = self.hf_preprocessor
        seconds = len(audio.samples) / (audio.rate or extractor.sampling_rate)
        max_seconds = extractor.n_samples / extractor.sampling_rate
        if seconds > max_seconds:
            raise RequestError(
                f"{name} lasts {seconds:.2f} s, and this model hears at most {max_seconds:g} s in a prompt; "
                f"{TRANSCRIPTION}, which take any length"
            )

    def _process(self, name: str, key: bytes, num_placeholders: int = 1, **hf_kwargs: Any) -> MultiModalItem:
        with self._refusing(name):
            processed = self.hf_preprocessor(hf_kwargs["audio"], return_tensors="np", **hf_kwargs["audio_kwargs"])
        no_tokens = np.zeros(0, np.int32)
        return MultiModalItem(
            modality=self.modality,
            key=key,
            units=tuple(self.layout.split(processed)),
            token_ids=no_tokens,
            gather=no_tokens,
            encoder=self.graphs,
        )


def multi_modal_data_of(prompt: Any) -> Any:
    """Of a prompt in either form. It raises nothing, however malformed the prompt is."""
    if isinstance(prompt, Mapping) and prompt.get(ENCODER_PROMPT) is not None:
        prompt = prompt[ENCODER_PROMPT]
    return prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None


def as_one_prompt(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's explicit form, with a prompt for the encoder and one for the decoder, as its usual form."""
    others = _without_nones(prompt)
    encoder_prompt = others.pop(ENCODER_PROMPT, None)
    decoder_prompt = others.pop(DECODER_PROMPT, "")
    if encoder_prompt is None and prompt.get(DECODER_PROMPT) is None:
        return others
    if not isinstance(encoder_prompt, Mapping):
        raise RequestError('encoder_prompt must be a dict, such as {"multi_modal_data": {"audio": audio}}')
    for field in others:
        if field != "mm_processor_kwargs":
            raise RequestError(f"a prompt with encoder_prompt takes no {field} beside it")

    encoder_fields = _without_nones(encoder_prompt)
    for field in TEXT_FIELDS:
        text = encoder_fields.pop(field, "")
        if not isinstance(text, str | list | tuple) or text:
            raise RequestError(f"encoder_prompt has {field}, but the encoder takes only audio; use decoder_prompt")
    return others | encoder_fields | _decoder_fields(decoder_prompt)


def _decoder_fields(decoder_prompt: Any) -> dict[str, Any]:
    if isinstance(decoder_prompt, str):
        return {"prompt": decoder_prompt}
    if isinstance(decoder_prompt, list):
        return {"prompt_token_ids": decoder_prompt}
    if not isinstance(decoder_prompt, Mapping):
        raise RequestError(f"decoder_prompt must be a string or a dict, not {type(decoder_prompt).__name__}")
    fields = _without_nones(decoder_prompt)
    for field in fields:
        if field not in TEXT_FIELDS:
            raise RequestError(f"decoder_prompt has {field}, but the decoder takes only {' or '.join(TEXT_FIELDS)}")
    return fields


def _without_nones(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
