"""Cuts a recording at its pauses, into windows that a speech model takes whole, and finds the silence in them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tpu_mm.inputs.audio import stream_audio
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.containers import File

MAX_WINDOW_SECONDS = 30
LATEST_CUT_SECONDS = 28  # Whisper takes a phrase that ends later for one that goes on, and leaves it out
MIN_WINDOW_SECONDS = 18  # but for the last. The encoder's cost is for each window, however short

FRAMES_PER_SECOND = 50
BANDS = ((100, 700), (700, 1700), (1700, 4000))  # in Hz. Speech stands out of most noises in one of them
PAUSE_SECONDS = 0.8  # a longer pause is no better a place to cut
GAP_SECONDS = 0.12  # between two words. A short word between two gaps is no pause
PAUSE_DECIBELS = 40  # below the speech; a deeper pause is no better either
DECIBELS_PER_SECOND = 0.3  # a pause must be so much deeper for each second that it is from the preferred place

SYLLABLE_SECONDS = 0.2
SILENT_DECIBELS = -75  # of full scale
STEADY_DECIBELS = 4  # hiss and hum stay within this of their quietest
MIN_STEADY_SECONDS = 2  # a shorter clip may be one steady vowel
FAINT_DECIBELS = 20  # below the loudest syllable
MAX_SILENT_EDGE_SECONDS = 1  # a model that gives times puts its first within so much of the start
KEPT_EDGE_SECONDS = 0.3


@dataclass(frozen=True)
class Window:
    """A stretch of a recording. Its methods count seconds from its own start."""

    samples: np.ndarray
    rate: int
    first_sample: int  # in the recording
    is_last: bool = False

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def start(self) -> float:
        return self.first_sample / self.rate

    @property
    def end(self) -> float:
        return (self.first_sample + len(self.samples)) / self.rate

    def split(self, seconds: float) -> tuple[Self, Self]:
        index = round(seconds * self.rate)
        head = replace(self, samples=self.samples[:index], is_last=False)
        tail = replace(self, samples=self.samples[index:], first_sample=self.first_sample + index)
        return head, tail

    def find_pause(self, earliest: float, latest: float, preferred: float) -> float:
        """The middle of the deepest and longest pause between two times. With no pause, the quietest moment."""
        levels = _decibels(self._band_powers().sum(axis=0))
        levels = np.maximum(levels, np.percentile(levels, 95) - PAUSE_DECIBELS)
        of_pause = _smoothed(levels, np.hanning(round(PAUSE_SECONDS * FRAMES_PER_SECOND) + 1))
        of_gap = _smoothed(levels, np.hanning(round(GAP_SECONDS * FRAMES_PER_SECOND) + 1))
        times = (np.arange(len(levels)) + 0.5) / FRAMES_PER_SECOND
        costs = of_pause + of_gap + DECIBELS_PER_SECOND * np.abs(times - preferred)
        costs[(times < earliest) | (times > latest)] = np.inf
        return float(times[costs.argmin()])

    def without_silent_edges(self) -> Self | None:
        """None if it is all silence, or a noise that never changes."""
        sounding = self._sounding_times()
        if not len(sounding):
            return None
        kept = self
        if self.seconds - sounding[-1] > MAX_SILENT_EDGE_SECONDS:
            kept, _ = kept.split(sounding[-1] + KEPT_EDGE_SECONDS)
        if sounding[0] > MAX_SILENT_EDGE_SECONDS:
            _, kept = kept.split(sounding[0] - KEPT_EDGE_SECONDS)
        return kept

    def narrowed_to_sound(self, start: float, end: float) -> tuple[float, float]:
        """A phrase's times without the long pauses at their edges, which a model often gives to the phrase."""
        sounding = self._sounding_times()
        stretches = np.split(sounding, np.flatnonzero(np.diff(sounding) > MAX_SILENT_EDGE_SECONDS) + 1)
        own = []
        for stretch in stretches:
            inside = stretch[(start <= stretch) & (stretch <= end)]
            is_brief = len(inside) < MAX_SILENT_EDGE_SECONDS * FRAMES_PER_SECOND
            if len(inside) and not (is_brief and 2 * len(inside) < len(stretch)):  # or it is a neighbour's edge
                own.append(inside)
        if own and own[0][0] - start > MAX_SILENT_EDGE_SECONDS:
            start = float(own[0][0]) - KEPT_EDGE_SECONDS
        if own and end - own[-1][-1] > MAX_SILENT_EDGE_SECONDS:
            end = float(own[-1][-1]) + KEPT_EDGE_SECONDS
        return start, end

    def loud_seconds_after(self, seconds: float) -> float:
        """For how long it is about as loud as its speech, from this time on."""
        loudness = self._loudness
        is_loud = loudness > loudness.max() - FAINT_DECIBELS
        return np.count_nonzero(is_loud[round(seconds * FRAMES_PER_SECOND) :]) / FRAMES_PER_SECOND

    def _sounding_times(self) -> np.ndarray:
        return np.flatnonzero(self._loudness > -np.inf) / FRAMES_PER_SECOND

    @cached_property
    def _loudness(self) -> np.ndarray:
        """Each frame's level in its loudest band. Minus infinity where nothing stands out of the background."""
        syllable = np.ones(round(SYLLABLE_SECONDS * FRAMES_PER_SECOND) + 1)
        levels = _decibels(np.stack([_smoothed(powers, syllable) for powers in self._band_powers()]))
        stands_out = levels > SILENT_DECIBELS
        if self.seconds >= MIN_STEADY_SECONDS:
            stands_out &= levels > np.percentile(levels, 5, axis=1, keepdims=True) + STEADY_DECIBELS
        return np.where(stands_out, levels, -np.inf).max(axis=0)

    def _band_powers(self) -> np.ndarray:
        """[bands, frames], as mean squares."""
        frame_length = self.rate // FRAMES_PER_SECOND
        samples = np.pad(self.samples, (0, max(frame_length - len(self.samples), 0)))
        frames = samples[: len(samples) - len(samples) % frame_length].reshape(-1, frame_length)
        taper = np.hanning(frame_length).astype(np.float32)
        spectra = np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * taper)
        powers = np.abs(spectra) ** 2 * (2 / frame_length / np.square(taper).sum())
        hertz = np.fft.rfftfreq(frame_length, 1 / self.rate)
        return np.stack([powers[:, (low <= hertz) & (hertz < high)].sum(axis=1) for low, high in BANDS])


class Recording(NamedTuple):
    """A file of audio or video, and how to read it."""

    file: File
    name: str  # for errors
    limits: MediaLimits
    rate: int

    def windows(self) -> Iterator[Window]:
        return cut_at_pauses(stream_audio(self.file, self.name, self.limits, self.rate), self.rate)


def cut_at_pauses(blocks: Iterable[np.ndarray], rate: int) -> Iterator[Window]:
    """Every sample is in exactly one window."""
    rest = Window(np.zeros(0, np.float32), rate, first_sample=0)
    unjoined: list[np.ndarray] = []
    for block in blocks:
        unjoined.append(block)
        if len(rest.samples) + sum(map(len, unjoined)) <= MAX_WINDOW_SECONDS * rate:
            continue
        rest = replace(rest, samples=np.concatenate([rest.samples, *unjoined]))
        unjoined = []
        while rest.seconds > MAX_WINDOW_SECONDS:
            longest, _ = rest.split(MAX_WINDOW_SECONDS)
            pause = longest.find_pause(MIN_WINDOW_SECONDS, LATEST_CUT_SECONDS, preferred=LATEST_CUT_SECONDS)
            window, rest = rest.split(pause)
            yield window
    yield replace(rest, samples=np.concatenate([rest.samples, *unjoined]), is_last=True)


def _smoothed(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`weights` has an odd length."""
    return np.convolve(np.pad(values, len(weights) // 2, "reflect"), weights / weights.sum(), "valid")


def _decibels(powers: np.ndarray) -> np.ndarray:
    return 10 * np.log10(np.maximum(powers, 1e-12))
