"""Qwen3-ASR answers `language English<asr_text>` and then the words. A prompt that ends so forces the language."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tpu_mm.models.transcription.base import Answer, Instruction, Phrase, TranscriptionFormat

PROMPT = (
    "<|im_start|>system\n{context}<|im_end|>\n"
    "<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n"
    "<|im_start|>assistant\n"
)
TEXT_TAG = "<asr_text>"


class Qwen3AsrFormat(TranscriptionFormat):
    takes_context = True

    def __init__(self, tokenizer: Any, folder: Path) -> None:
        # Here, since every start imports the families, and this import brings in all of transformers' processing.
        from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

        super().__init__(tokenizer, folder)
        self.languages = {code: name.lower() for code, name in LANGUAGE_CODE_TO_NAME.items()}
        self._headers = {code: f"language {name}" for code, name in LANGUAGE_CODE_TO_NAME.items()}
        self._tag_id = tokenizer.convert_tokens_to_ids(TEXT_TAG)

    def prompt(self, instruction: Instruction) -> list[int]:
        self.encode_context(instruction.context)  # only for its check, since the text may merge with the line break
        text = PROMPT.format(context=instruction.context)
        if instruction.language:
            text += self._headers[instruction.language] + TEXT_TAG
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def parse(self, token_ids: Sequence[int], instruction: Instruction) -> Answer:
        """As in transformers, an answer with no tag is all words. One to silence names the language `None`."""
        language = instruction.language
        if not language and self._tag_id in token_ids:
            tag_index = token_ids.index(self._tag_id)
            language = self._language_in(self.tokenizer.decode(token_ids[:tag_index], skip_special_tokens=True))
            token_ids = token_ids[tag_index:]
        text_ids = [token_id for token_id in token_ids if token_id != self._tag_id]
        text = self.tokenizer.decode(text_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Answer([Phrase(text, text_ids)] if text.strip() else [], language)

    def _language_in(self, header: str) -> str | None:
        codes = {known.lower(): code for code, known in self._headers.items()}
        return codes.get(header.strip().lower())
