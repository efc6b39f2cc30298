"""Voxtral's prompt for a transcript is mistral-common's: a user's turn with the audio, any language, and a tag."""

from collections.abc import Sequence

from tpu_mm.models.transcription.base import Answer, Instruction, Phrase, TranscriptionFormat

PROMPT = "<s>[INST][BEGIN_AUDIO][AUDIO][/INST]{language}[TRANSCRIBE]"
LANGUAGES = {
    "de": "german",
    "en": "english",
    "es": "spanish",
    "fr": "french",
    "hi": "hindi",
    "it": "italian",
    "nl": "dutch",
    "pt": "portuguese",
}


class VoxtralFormat(TranscriptionFormat):
    languages = LANGUAGES

    def prompt(self, instruction: Instruction) -> list[int]:
        language = f"lang:{instruction.language}" if instruction.language else ""
        return list(self.tokenizer.encode(PROMPT.format(language=language), add_special_tokens=False))

    def parse(self, token_ids: Sequence[int], instruction: Instruction) -> Answer:
        """The answer is only the words, so a language that the model has detected stays unknown."""
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Answer([Phrase(text, token_ids)] if text.strip() else [], instruction.language)
