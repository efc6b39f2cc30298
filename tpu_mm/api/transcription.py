"""OpenAI's requests to transcribe and to translate, and their responses."""

import math
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, model_validator

from tpu_mm.api.fields import RequestModel, field_error
from tpu_mm.api.protocol import OpenAIRequest
from tpu_mm.api.responses import Json
from tpu_mm.api.routes import TRANSLATIONS_ROUTE
from tpu_mm.api.subtitles import to_srt, to_vtt
from tpu_mm.engine.transcriber import Transcription
from tpu_mm.transcripts import RESPONSE_FORMATS, Segment, Transcript, TranscriptionParams

SEEKS_PER_SECOND = 100  # OpenAI counts a window's start in mel frames


class TranscriptionRequest(OpenAIRequest):
    """The fields of the form, without its file."""

    model_config = RequestModel.model_config | ConfigDict(strict=False)  # a form's values are all text
    translates: ClassVar[bool] = False

    language: str | None = None
    to_language: str | None = None  # vLLM's
    prompt: str = ""
    response_format: str = "json"
    temperature: float = 0.0
    seed: int | None = None
    stream: bool = False
    timestamp_granularities: tuple[str, ...] = ()
    chunking_strategy: str = "auto"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.response_format not in RESPONSE_FORMATS:
            raise field_error("response_format", f"must be one of {', '.join(RESPONSE_FORMATS)}")
        if "word" in self.timestamp_granularities:
            raise field_error("timestamp_granularities", "has word, but word times are not supported; use segment")
        if set(self.timestamp_granularities) - {"segment"}:
            raise field_error("timestamp_granularities", "must have only segment")
        if self.timestamp_granularities and self.response_format in ("json", "text"):
            raise field_error("timestamp_granularities", "needs the response_format verbose_json")
        if self.stream and self.response_format not in ("json", "text"):
            raise field_error("stream", "needs the response_format json or text, since its events have no times")
        if self.to_language and not (self.translates and self.to_language == "en"):
            raise field_error("to_language", f"must be en, on {TRANSLATIONS_ROUTE}: no model translates into another")
        if self.chunking_strategy != "auto":
            raise field_error("chunking_strategy", "must be auto")
        return self

    def to_params(self) -> TranscriptionParams:
        return TranscriptionParams(
            language=self.language,
            translate=self.translates,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            needs_times=self.response_format in ("srt", "vtt") or bool(self.timestamp_granularities),
        )

    def to_response(self, transcript: Transcript) -> Json | str:
        if self.response_format == "text":
            return transcript.text + "\n"
        if self.response_format == "srt":
            return to_srt(transcript.segments)
        if self.response_format == "vtt":
            return to_vtt(transcript.segments)
        response: Json = {"text": transcript.text}
        if self.response_format == "verbose_json":
            response["task"] = "translate" if self.translates else "transcribe"
            response["language"] = transcript.language or "unknown"
            response["duration"] = round(transcript.seconds, 3)
            if transcript.has_times:
                response["segments"] = [_describe(*numbered) for numbered in enumerate(transcript.segments)]
        response["usage"] = {"type": "duration", "seconds": math.ceil(transcript.seconds)}
        return response


class TranslationRequest(TranscriptionRequest):
    """Its `language` is the recording's."""

    translates = True


def _describe(index: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": index,
        "seek": round(segment.window_start * SEEKS_PER_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": list(segment.token_ids),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }


async def stream_events(transcription: Transcription) -> AsyncGenerator[Json, None]:
    """A delta for each segment, once its window's text is final. The deltas add up to the last event's text."""
    is_first = True
    async for segments in transcription.windows():
        for segment in segments:
            yield {"type": "transcript.text.delta", "delta": segment.text.lstrip() if is_first else segment.text}
            is_first = False
    yield {"type": "transcript.text.done", "text": transcription.transcript.text}
