"""Whisper's prompt is a few control tokens, and its answer has a timestamp token before and after each phrase."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES

from tpu_mm.models.transcription.base import Answer, Detection, DetectionStep, Instruction, Phrase, TranscriptionFormat

TIMESTAMPS_PER_SECOND = 50
MAX_CONTEXT_TOKENS = 223  # with its marker, half of the decoder's positions
MIN_MULTILINGUAL_VOCAB_SIZE = 51865
TURBO_LAYERS = {"encoder_layers": 32, "decoder_layers": 4}  # asked to translate, it writes the spoken language


class WhisperFormat(TranscriptionFormat):
    gives_times = True
    takes_context = True
    max_tokens = 224  # the other half
    num_forced_tokens = 1  # a timestamp, where the model would often choose to give none

    def __init__(self, tokenizer: Any, folder: Path) -> None:
        super().__init__(tokenizer, folder)
        self._ids: Mapping[str, int] = tokenizer.get_vocab()
        self._end_id = self._ids["<|endoftext|>"]
        self._start_id = self._ids["<|startoftranscript|>"]
        self._first_timestamp_id = self._ids["<|notimestamps|>"] + 1
        self._no_speech_id = self._ids["<|notimestamps|>"] - 1  # tokenizers spell it in two ways

        config = json.loads((folder / "config.json").read_bytes())
        is_turbo = all(config.get(name) == count for name, count in TURBO_LAYERS.items())
        # An English-only tokenizer has the languages' tokens too, but its model was never trained on them.
        self._is_multilingual = _is_multilingual(folder, config)
        codes = [code for code in LANGUAGES if f"<|{code}|>" in self._ids] if self._is_multilingual else ["en"]
        self.languages = {code: LANGUAGES[code] for code in codes}
        self.translates = self._is_multilingual and not is_turbo
        choices = [self._ids[f"<|{code}|>"] for code in codes] if self._is_multilingual else [self._no_speech_id]
        self.detection_step = DetectionStep([self._start_id], choices)

    def prompt(self, instruction: Instruction) -> list[int]:
        token_ids = []
        if context := instruction.context.strip():
            token_ids.append(self._ids["<|startofprev|>"])
            token_ids += self.encode_context(" " + context)[-MAX_CONTEXT_TOKENS:]
        token_ids.append(self._start_id)
        if self._is_multilingual:
            token_ids.append(self._ids[f"<|{instruction.language}|>"])
            token_ids.append(self._ids["<|translate|>" if instruction.translate else "<|transcribe|>"])
        return token_ids

    def parse(self, token_ids: Sequence[int], instruction: Instruction) -> Answer:
        """An answer that opens a phrase and does not close it has left that phrase for the next window."""
        phrases = []
        start = None
        text_ids: list[int] = []
        for token_id in token_ids:
            if token_id < self._end_id:
                text_ids.append(token_id)
            elif token_id >= self._first_timestamp_id:
                seconds = (token_id - self._first_timestamp_id) / TIMESTAMPS_PER_SECOND
                if text_ids:
                    phrases.append(self._phrase(text_ids, start, seconds))
                start = None if text_ids else seconds
                text_ids = []
        is_open = start is not None or bool(text_ids)
        if is_open and phrases:
            return Answer(phrases, resume_at=phrases[-1].end)
        return Answer([self._phrase(text_ids, start, None)] if text_ids else phrases)

    def detect(self, logprobs: Mapping[int, float]) -> Detection:
        no_speech_prob = math.exp(logprobs.get(self._no_speech_id, -math.inf))
        if not self._is_multilingual:
            return Detection("en", language_prob=1 - no_speech_prob, no_speech_prob=no_speech_prob)
        by_code = {code: logprobs.get(self._ids[f"<|{code}|>"], -math.inf) for code in self.languages}
        likeliest = max(by_code, key=by_code.__getitem__)
        return Detection(likeliest, language_prob=math.exp(by_code[likeliest]), no_speech_prob=no_speech_prob)

    def _phrase(self, text_ids: list[int], start: float | None, end: float | None) -> Phrase:
        text = self.tokenizer.backend_tokenizer.decode(text_ids)
        return Phrase(text, text_ids, start, end)


def _is_multilingual(folder: Path, config: Mapping[str, Any]) -> bool:
    """An old fine-tune does not say, and then its vocabulary's size tells."""
    settings_file = folder / "generation_config.json"
    settings = json.loads(settings_file.read_bytes()) if settings_file.exists() else {}
    if settings.get("is_multilingual") is not None:
        return bool(settings["is_multilingual"])
    return bool(config.get("vocab_size", MIN_MULTILINGUAL_VOCAB_SIZE) >= MIN_MULTILINGUAL_VOCAB_SIZE)
