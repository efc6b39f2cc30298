"""Any audio, as one channel of float32 samples from -1 to 1."""

import numbers
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import soxr

from tpu_mm.inputs.containers import File, opened, reading
from tpu_mm.inputs.limits import USUAL, MediaLimits

MOST_SAMPLES = 2**28  # of a file: 93 minutes at 48 kHz, and 1 GiB
MOST_CHANNELS = 64
BARE = ("mp3", "aac", "wav")
LOUDEST = 100  # a mix may pass 1, but not as PCM that was cast to floats does


class Audio(NamedTuple):
    samples: np.ndarray
    rate: float | None  # None if it is the model's

    def at(self, rate: int) -> np.ndarray:
        return self.samples if self.rate in (None, rate) else soxr.resample(self.samples, self.rate, rate)


def load_audio(source: Any, name: str, limits: MediaLimits = USUAL) -> Audio:
    """`source` is (array, rate), an array at the model's rate, a file's bytes or a `Path`. `name` is for errors."""
    with reading(name):
        if isinstance(source, bytes | os.PathLike):
            source = _decode(source, limits)
        array, rate = source if is_array_and_rate(source) else (source, None)
        if not hasattr(array, "__array__") and not isinstance(array, list):
            raise ValueError(
                f"it is a {type(array).__name__}; pass (array, rate) in that order, a file's bytes or a Path"
            )
        if rate is None and getattr(array, "ndim", 0) > 1:
            raise ValueError("audio takes no embeddings; an array with channels must be passed as (array, rate)")
        if rate is not None and not 1 <= rate <= 10**7:
            raise ValueError(f"its sampling rate is {rate}")
        samples = _mono(_scaled(np.asarray(array)))
        if not len(samples):
            raise ValueError("it has no samples")
        if not np.isfinite(samples).all():
            raise ValueError("it has samples that are not finite")
        if (peak := np.abs(samples).max()) > LOUDEST:
            raise ValueError(f"its samples reach {peak:g}, and floats must go from -1 to 1")
        return Audio(samples, rate and float(rate))


def is_array_and_rate(source: Any) -> bool:
    pair = isinstance(source, tuple | list) and len(source) == 2
    return pair and isinstance(source[1], numbers.Real | None) and not isinstance(source[0], numbers.Real)


def _decode(file: File, limits: MediaLimits) -> tuple[np.ndarray, int]:
    """At the rate that it starts with."""
    runs: list[tuple[int, list[np.ndarray]]] = []  # a rate, and what was decoded at it
    with opened(file, "audio") as container:
        stream, count, seconds = container.streams.best("audio"), 0, 0.0
        limits.check_seconds(stated := float((stream.duration or 0) * (stream.time_base or 0)))
        for frame in _frames(container, stream):
            limits.check_seconds(seconds := seconds + frame.samples / frame.sample_rate)  # the header may be wrong
            if (count := count + frame.samples) > MOST_SAMPLES:
                raise ValueError(f"it has over {MOST_SAMPLES} samples")
            if not runs or runs[-1][0] != frame.sample_rate:
                runs.append((frame.sample_rate, []))
            array = _scaled(frame.to_ndarray())
            channels = array if frame.format.is_planar else array.reshape(frame.samples, -1).T
            runs[-1][1].append(channels.mean(0))
        if container.format.name == "flac" and seconds < stated - 0.001:  # its header counts every sample
            raise ValueError("it is damaged or cut short")
    if not runs:
        raise ValueError("it has no samples")
    rate = runs[0][0]
    return np.concatenate([Audio(np.concatenate(parts), own).at(rate) for own, parts in runs]), rate


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """A bare stream has no index, so a tag or a stray byte in it reaches the decoder as a packet. Players skip it."""
    import av

    good = bad = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
            good += 1
        except av.InvalidDataError:
            if container.format.name not in BARE:
                raise
            bad += 1
    if bad > 2 + good / 10:
        raise ValueError("it is damaged or cut short")


def _scaled(array: np.ndarray) -> np.ndarray:
    """Whole numbers are PCM."""
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype == np.uint8:
        return (array.astype(np.float32) - 128) / 128
    if array.dtype in (np.int16, np.int32):
        return array.astype(np.float32) / -np.iinfo(array.dtype).min
    raise ValueError(f"its samples must be floats, int16, int32 or uint8, not {array.dtype}")


def _mono(array: np.ndarray) -> np.ndarray:
    """soundfile puts the channels last, and librosa and torchaudio first."""
    if array.ndim == 2 and 0 < min(array.shape) <= MOST_CHANNELS:
        return array.mean(int(np.argmin(array.shape)))
    if array.ndim != 1:
        raise ValueError(f"its array must be [samples], or that with an axis of channels, not {list(array.shape)}")
    return np.ascontiguousarray(array)
