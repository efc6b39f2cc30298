"""What transcription asks of a family: the prompt for one window of audio, and the reading of its answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tpu_mm.errors import RequestError


class Instruction(NamedTuple):
    """What the model is to do with a window. It holds only what the format says that it supports."""

    language: str | None = None  # a key of `languages`; None leaves it to the model
    translate: bool = False  # into English
    context: str = ""  # earlier text, or spellings to follow


class Phrase(NamedTuple):
    """A stretch of an answer. Its times are seconds from the window's start, or None where the model gave none."""

    text: str  # with the space before it, if the model writes one
    token_ids: Sequence[int]
    start: float | None = None
    end: float | None = None


class Answer(NamedTuple):
    phrases: Sequence[Phrase]
    language: str | None = None  # a key of `languages`, if the answer names one
    resume_at: float | None = None  # the model has left the audio from this second on for another window


class DetectionStep(NamedTuple):
    """A prompt that is run for one token, to learn a window's language and whether it has speech."""

    token_ids: Sequence[int]
    choices: Sequence[int]  # the tokens that may follow it


class Detection(NamedTuple):
    language: str | None
    language_prob: float = 1.0
    no_speech_prob: float = 0.0


class TranscriptionFormat(ABC):
    """One checkpoint's prompts and answers. Each prompt runs with one clip of at most 30 s as its audio."""

    languages: Mapping[str, str]  # English names, by ISO 639 code
    gives_times = False
    translates = False
    takes_context = False
    max_tokens = 448  # of a window's answer
    num_forced_tokens = 0  # at an answer's start. Their logprobs say nothing of how sure the model is
    detection_step: DetectionStep | None = None  # with one, every instruction has its language

    def __init__(self, tokenizer: Any, folder: Path) -> None:
        """`folder` has the checkpoint's small files."""
        self.tokenizer = tokenizer

    @abstractmethod
    def prompt(self, instruction: Instruction) -> list[int]:
        """The token ids, with the audio's placeholder once and unexpanded, if the family has one."""

    @abstractmethod
    def parse(self, token_ids: Sequence[int], instruction: Instruction) -> Answer:
        """`token_ids` has no end token. It may be cut short or be nonsense, and that must raise nothing."""

    def detect(self, logprobs: Mapping[int, float]) -> Detection:
        """`logprobs` is from the detection step, by token id: the likeliest choice, and the likeliest tokens of all."""
        raise NotImplementedError

    def encode_context(self, text: str) -> list[int]:
        """A caller's text must not be able to change the rest of the prompt."""
        token_ids = list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        added_tokens = self.tokenizer.added_tokens_decoder
        for token_id in token_ids:
            token = str(added_tokens.get(token_id, ""))
            if token.strip():
                raise RequestError(f"the prompt has {token}, which is one of the model's own tokens", param="prompt")
        return token_ids


class SupportsTranscription:
    """A second base of a family that transcribes."""

    transcription_format: ClassVar[type[TranscriptionFormat]]
