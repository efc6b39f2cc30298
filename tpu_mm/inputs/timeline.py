"""Frames that each last their own time -> frames at an even rate, which is all that a model's processor knows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

WHOLE_RATES = range(2, 61)  # processors take up to 2 frames a second, and never more than a video has
USUAL_RATE, FASTEST_RATE = 30, 240
MOST_TICKS = 2**20  # so that a wild timestamp costs no memory
ROUNDING = 0.001  # seconds: many containers count in milliseconds
JITTER = 0.05  # seconds


class Timeline(NamedTuple):
    fps: float
    shown: np.ndarray  # for each tick at that rate, the number of the frame that is on show


class Footage(NamedTuple):
    """A file's own frames, before any is chosen."""

    frame_count: int
    size: tuple[int, int]  # height and width
    timeline: Timeline | None  # None if the frames have no times
    pictures: Callable[[Sequence[int]], Iterator[Image.Image]]  # from distinct ascending numbers, one at a time


def timeline_of(starts: np.ndarray, end: float, stated_fps: float | None = None) -> Timeline:
    """`starts` is when each frame appears, in ascending seconds from 0, and `end` is when the last one goes."""
    if fps := _steady_rate(starts, end, stated_fps):
        return Timeline(fps, np.arange(len(starts)))
    fps = min(_fitting_rate(starts), max(MOST_TICKS, len(starts)) / end)
    ticks = max(round(end * fps), round(starts[-1] * fps) + 1)
    middles = (np.arange(ticks) + 0.5) / fps
    return Timeline(fps, np.searchsorted(starts, middles) - 1)


def _steady_rate(starts: np.ndarray, end: float, stated_fps: float | None) -> float | None:
    """Of an ordinary video, which keeps its own frames. One with less than a frame a second is a slide show."""
    steps = len(starts) - 1
    step = float(starts[-1] / steps if steps else end)
    drift = np.abs(starts - step * np.arange(len(starts))).max()
    held = end - starts[-1] - step
    if step > 1 + ROUNDING or drift >= min(step / 2, JITTER) or held > max(step / 2, JITTER):
        return None
    if stated_fps and abs(stated_fps * step - 1) * max(steps, 1) < 0.1:  # timestamps are rounded, and it is not
        return stated_fps
    return 1 / step


def _fitting_rate(starts: np.ndarray) -> float:
    """The lowest at which every frame appears on a tick, or else one that is fine enough for most."""
    for rate in WHOLE_RATES:
        if np.abs(starts - np.rint(starts * rate) / rate).max() <= ROUNDING:
            return float(rate)
    usual_step = max(np.median(np.diff(starts)), 1 / FASTEST_RATE)
    return float(max(1 / usual_step, USUAL_RATE))
