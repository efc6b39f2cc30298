"""A transcript as SubRip (srt) or WebVTT (vtt). Whatever the model wrote is shown as text, and is never markup."""

import html
import re
from collections.abc import Sequence

from tpu_mm.transcripts import Segment

# SubRip has no escapes. An invisible word joiner breaks up what players read as a tag, an entity, a style or a time.
WORD_JOINER = "\u2060"
SUBRIP_MARKUP = re.compile(r"[<{\\]|&(?=[#\w]+;)|--(?=>)")
SPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f]+")


def to_srt(segments: Sequence[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, 1):
        text = SUBRIP_MARKUP.sub(rf"\g<0>{WORD_JOINER}", _one_line(segment.text))
        cues.append(f"{number}\n{_times(segment, decimal_mark=',')}\n{text}\n\n")
    return "".join(cues)


def to_vtt(segments: Sequence[Segment]) -> str:
    cues = []
    for segment in segments:
        text = html.escape(_one_line(segment.text), quote=False)
        cues.append(f"{_times(segment, decimal_mark='.')}\n{text}\n\n")
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(text: str) -> str:
    """A blank line would end the cue."""
    return SPACE_OR_CONTROL.sub(" ", text).strip()


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
