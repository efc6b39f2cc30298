"""What a caller asks of a transcription, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tpu_mm.errors import RequestError

MAX_TEMPERATURE = 1.0
RESPONSE_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")


class WindowFailed(RuntimeError):
    """The model has failed on a window, as with logits that are not finite. That ends only its recording."""


@dataclass(frozen=True, kw_only=True)
class TranscriptionParams:
    language: str | None = None  # a code or an English name; None has it detected
    translate: bool = False  # into English
    prompt: str = ""  # earlier text, or spellings to follow
    temperature: float = 0.0  # of each window's first try
    seed: int | None = None
    needs_times: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= MAX_TEMPERATURE:
            raise RequestError(f"temperature must be from 0 to 1, not {self.temperature}", param="temperature")


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase. Its times are seconds from the recording's start, and its last four figures are its window's."""

    text: str  # with the space that joins it to the one before
    token_ids: Sequence[int]
    start: float
    end: float
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Transcript:
    """It grows while the recording is transcribed."""

    has_times: bool  # if not, a segment's times are its window's
    language: str | None = None  # the English name of the text's language, in lower case
    seconds: float = 0.0  # of the recording, so far
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
