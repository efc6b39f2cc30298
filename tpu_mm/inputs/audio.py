"""Audio as one channel of float32 samples, and as a multimodal item."""

import hashlib
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import soxr

from tpu_mm.inputs.base import USUAL, MediaLimits, ModalityProcessor, keyed
from tpu_mm.inputs.containers import File, opened, reading
from tpu_mm.models.encoder_inputs.base import Options
from tpu_mm.models.encoder_inputs.mel import STRIDE
from tpu_mm.request import MultiModalItem

MOST_SAMPLES = 2**28  # of a file: 93 minutes at 48 kHz, and 1 GiB
MOST_CHANNELS = 64
STREAMED = ("wav", "aiff")  # their stated length may be a stand-in
BARE = ("mp3", "aac", "wav")
OPPOSED = -0.5  # a channel whose correlation with the others is below this is wired the wrong way round
BLOCK = 2**20  # samples that are mixed down at a time, so that a long file's channels are never all in memory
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
    runs: list[tuple[int, np.ndarray]] = []  # a rate, and what was decoded at it
    with opened(file, "audio") as container:
        stream = container.streams.best("audio")
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        if container.format.name not in STREAMED:
            limits.check_seconds(stated)
        frames = _within(limits, _frames(container, stream))
        for (rate, _), alike in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels)):
            runs.append((rate, np.concatenate([_mixed(block) for block in _blocks(alike)])))
        seconds = sum(len(samples) / rate for rate, samples in runs)
        if container.format.name == "flac" and seconds < stated - 0.001:  # its header counts every sample
            raise ValueError("it is damaged or cut short")
    if not runs:
        raise ValueError("it has no samples")
    rate = runs[0][0]
    return np.concatenate([Audio(samples, own).at(rate) for own, samples in runs]), rate


def _within(limits: MediaLimits, frames: Iterable[Any]) -> Iterator[Any]:
    """The header may be wrong."""
    count, seconds = 0, 0.0
    for frame in frames:
        count += frame.samples
        seconds += frame.samples / frame.sample_rate
        limits.check_seconds(seconds)
        if count > MOST_SAMPLES:
            raise ValueError(f"it has over {MOST_SAMPLES} samples")
        yield frame


def _blocks(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """Each is [channels, samples]."""
    parts, count = list[np.ndarray](), 0
    for frame in frames:
        array = _scaled(frame.to_ndarray())
        parts.append(array if frame.format.is_planar else array.reshape(frame.samples, -1).T)
        count += frame.samples
        if count >= BLOCK:
            yield np.concatenate(parts, 1)
            parts, count = [], 0
    if parts:
        yield np.concatenate(parts, 1)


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
        channels = array.T if np.argmin(array.shape) else array
        return np.concatenate([_mixed(block) for block in np.split(channels, range(BLOCK, max(array.shape), BLOCK), 1)])
    if array.ndim != 1:
        raise ValueError(f"its array must be [samples], or that with an axis of channels, not {list(array.shape)}")
    return np.ascontiguousarray(array)


def _mixed(channels: np.ndarray) -> np.ndarray:
    """The mean of [channels, samples]. A channel that would cancel those before it is inverted first."""
    total = channels[0].copy()
    for channel in channels[1:]:
        total += -channel if _correlation(total, channel) < OPPOSED else channel
    return total / len(channels)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(all="ignore"):  # it is NaN for silence, and below nothing
        first, second = first - first.mean(), second - second.mean()
        return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)))


class AudioProcessor(ModalityProcessor):
    modality = "audio"

    @property
    def known_options(self) -> Set[str]:
        return {"sampling_rate"}

    def options(self, given: Options, frames: int = 1) -> dict[str, Any]:
        if given.get("sampling_rate") not in (None, rate := self.hf_preprocessor.sampling_rate):
            raise ValueError(f"sampling_rate is the model's, {rate}; give a clip's own as (array, rate)")
        return {"sampling_rate": rate}

    def make(self, source: Any, name: str, given: Options) -> MultiModalItem:
        options = self.options(given)
        if isinstance(source, bytes | os.PathLike):
            digest, process = keyed(
                source, name, lambda key: self._item(load_audio(source, name, self.limits), name, options, key)
            )
            return self._cached(digest, "file", process)
        audio = load_audio(source, name, self.limits)
        digest = hashlib.sha256(audio.samples.data).digest()
        return self._cached(digest, audio.rate, lambda key: self._item(audio, name, options, key))

    def _item(self, audio: Audio, name: str, options: Options, key: bytes) -> MultiModalItem:
        extractor = self.hf_preprocessor
        seconds = len(audio.samples) / (audio.rate or extractor.sampling_rate)
        row_samples = self.layout.patches(1) * STRIDE * extractor.hop_length
        self._check_length(
            f"{name} lasts {seconds:.0f} s", seconds * extractor.sampling_rate / row_samples, "shorten it"
        )
        clips = self.clips(audio)
        return self._checked(self._process(name, key, len(clips), audio=clips, audio_kwargs=options), name)

    def sample(self) -> Any:
        return np.zeros(1600, np.float32)

    def clips(self, audio: Audio) -> list[np.ndarray]:
        """transformers' processors drop what is past the window. Silence makes the last clip long enough for a row."""
        samples = audio.at(self.hf_preprocessor.sampling_rate)
        window = self.hf_preprocessor.n_samples if self.checkpoint.hf_adapter.cuts_audio else max(len(samples), 1)
        *whole, last = np.split(samples, range(window, len(samples), window))
        least = (STRIDE + 1) * self.hf_preprocessor.hop_length
        return [*whole, np.pad(last, (0, max(least - len(last), 0)))]
