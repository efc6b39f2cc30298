"""Judges a speech model's answer for one window: whether to try again or to split the window, and its segments."""

import math
import unicodedata
import zlib
from dataclasses import replace
from typing import NamedTuple

from tpu_mm.inputs.windows import Window
from tpu_mm.models.transcription.base import Answer, Detection
from tpu_mm.outputs import CompletionOutput
from tpu_mm.transcripts import MAX_TEMPERATURE, Segment

# These three are the defaults of OpenAI's reference.
TEMPERATURE_STEP = 0.2
MAX_COMPRESSION_RATIO = 2.4
MIN_AVG_LOGPROB = -1.0

# The reference's is 0.6, which lets a rustle through as "you". Speech is safe here if its language is likelier still.
MAX_NO_SPEECH_PROB = 0.4

MIN_PART_SECONDS = 1.5  # of a window that is split
MIN_UNHEARD_SECONDS = 0.7  # of speech after an answer's last time. Less may be an error in that time
PAUSE_SEARCH_SECONDS = 2  # on each side of that time


class Attempt(NamedTuple):
    """One run of the model on a window."""

    answer: Answer
    is_cut_off: bool  # by the limit on tokens
    temperature: float
    avg_logprob: float
    compression_ratio: float
    detection: Detection

    @property
    def loops(self) -> bool:
        return self.compression_ratio > MAX_COMPRESSION_RATIO

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < MIN_AVG_LOGPROB

    @property
    def is_silence(self) -> bool:
        return self.is_unsure and hears_no_speech(self.detection)


def hears_no_speech(detection: Detection) -> bool:
    return detection.no_speech_prob > max(MAX_NO_SPEECH_PROB, detection.language_prob)


def rising_temperatures(first: float) -> list[float]:
    num_steps = math.floor((MAX_TEMPERATURE - first) / TEMPERATURE_STEP + 1e-6)
    return [round(first + step * TEMPERATURE_STEP, 6) for step in range(num_steps + 1)]


def avg_logprob_of(output: CompletionOutput, num_forced_tokens: int) -> float:
    assert output.logprobs
    logprobs = [top[token_id].logprob for token_id, top in zip(output.token_ids, output.logprobs)]
    return sum(logprobs[num_forced_tokens:]) / len(logprobs)


def compression_ratio_of(answer: Answer) -> float:
    data = "".join(phrase.text for phrase in answer.phrases).strip().encode(errors="replace")
    return len(data) / len(zlib.compress(data))


def pause_at_early_stop(window: Window, attempt: Attempt) -> float | None:
    """Where to split a window whose answer leaves some of its speech out, or None if it leaves none."""
    phrases = attempt.answer.phrases
    if attempt.loops or not phrases or window.seconds <= 2 * MIN_PART_SECONDS + 0.1:
        return None
    stop = attempt.answer.resume_at
    if stop is None and attempt.is_cut_off:
        stop = window.seconds / 2
    elif stop is None:
        stop = phrases[-1].end
        if stop is None or window.loud_seconds_after(stop) < MIN_UNHEARD_SECONDS:
            return None
    elif not window.loud_seconds_after(stop) and not attempt.is_cut_off:
        return None
    stop = min(stop, window.seconds)
    earliest = max(stop - PAUSE_SEARCH_SECONDS, MIN_PART_SECONDS)
    latest = min(stop + PAUSE_SEARCH_SECONDS, window.seconds - MIN_PART_SECONDS)
    return window.find_pause(earliest, latest, preferred=stop)


def segments_of(window: Window, attempt: Attempt) -> list[Segment]:
    """Their times stay inside the window, and in order. A phrase with no time of its own joins the one before it."""
    segments: list[Segment] = []
    for phrase in attempt.answer.phrases:
        text = phrase.text.rstrip()
        if not text:
            continue
        start, end = window.narrowed_to_sound(phrase.start or 0, window.seconds if phrase.end is None else phrase.end)
        start = max(window.start + start, segments[-1].end if segments else 0)
        end = min(window.start + end, window.end)
        has_time = round(start, 3) < round(end, 3)
        if segments and not has_time:
            last = segments[-1]
            segments[-1] = replace(last, text=last.text + text, token_ids=[*last.token_ids, *phrase.token_ids])
            continue
        segment = Segment(
            text=text if segments else _with_joining_space(text),
            token_ids=phrase.token_ids,
            start=round(start if has_time else window.start, 3),
            end=round(end if has_time else window.end, 3),
            window_start=window.start,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=attempt.detection.no_speech_prob,
        )
        segments.append(segment)
    return segments


def _with_joining_space(text: str) -> str:
    """Chinese and Japanese have no spaces."""
    is_unspaced = unicodedata.name(text[0], "").startswith(("CJK", "HIRAGANA", "KATAKANA"))
    return text if is_unspaced or text[0].isspace() else " " + text
