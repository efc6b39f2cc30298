"""Audio as one channel of float32 samples, and as a multimodal item."""

import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import soxr

from tpu_mm.inputs.base import DEFAULT_LIMITS, MediaLimits, ModalityProcessor, decode_listener
from tpu_mm.inputs.channels import BLOCK_SAMPLES, mix_blocks, mix_down
from tpu_mm.inputs.containers import CLOCK_JUMP_SECONDS, DAMAGED, File, may_restart_clock, opened, reading, split_joined
from tpu_mm.inputs.fetch import MAX_CHANNELS, MAX_SAMPLING_RATE
from tpu_mm.models.encoder_inputs.base import Options
from tpu_mm.models.encoder_inputs.mel import MelLayout
from tpu_mm.request import MultiModalItem

MAX_SAMPLES = 2**28  # of a file: 93 minutes at 48 kHz, and 1 GiB
MAX_AMPLITUDE = 100  # a mix may go a little over 1, but PCM that was cast to floats goes far over this
SPEECH_RATE = 16000  # assumed for mixing down an array that has no rate
MIN_GAP_SECONDS = 0.2  # a timestamp that is less late than this is only uneven
MAX_JITTER_SECONDS = 1  # one that is earlier than this has started the clock again
STREAMED_FORMATS = ("wav", "aiff")  # their stated length may be a stand-in
# These store timestamps. For the others FFmpeg works them out, as from a stated bit rate, which may be wrong.
TIMESTAMPED_FORMATS = ("matroska", "mov", "flv", "mpegts", "mpeg", "ogg", "asf", "nut")
UNINDEXED_FORMATS = ("mp3", "aac", "wav")  # a tag or a stray byte in these reaches the decoder as a packet


class Audio(NamedTuple):
    samples: np.ndarray
    rate: float | None  # None if it is the model's

    def resampled(self, rate: float | None) -> np.ndarray:
        if self.rate in (None, rate):
            return self.samples
        return soxr.resample(self.samples, self.rate, rate)


class _Frame(NamedTuple):
    channels: np.ndarray  # [channels, samples] of float32
    rate: int

    @property
    def num_samples(self) -> int:
        return self.channels.shape[1]

    @property
    def seconds(self) -> float:
        return self.num_samples / self.rate


class AudioProcessor(ModalityProcessor):
    modality = "audio"
    layout: MelLayout

    @property
    def known_options(self) -> Set[str]:
        return {"sampling_rate"}

    def options(self, mm_kwargs: Options, num_frames: int = 1) -> dict[str, Any]:
        rate = self.hf_preprocessor.sampling_rate
        if mm_kwargs.get("sampling_rate") not in (None, rate):
            raise ValueError(f"sampling_rate is the model's, {rate}; give a clip's own as (array, rate)")
        return {"sampling_rate": rate}

    def make_item(self, source: Any, name: str, mm_kwargs: Options) -> MultiModalItem:
        options = self.options(mm_kwargs)

        def process(key: bytes, audio: Audio) -> MultiModalItem:
            self._check_duration(audio, name)
            clips = self.clips(audio)
            item = self._process(name, key, num_placeholders=len(clips), audio=clips, audio_kwargs=options)
            self._check_item(item, name)
            return item

        def process_file(key: bytes) -> MultiModalItem:
            return process(key, load_audio(source, name, self.limits))

        if isinstance(source, bytes | os.PathLike):
            return self._cached_file(source, name, description="file", make_item=process_file)
        audio = load_audio(source, name, self.limits)
        digest = hashlib.sha256(audio.samples.data).digest()
        return self._cached(digest, audio.rate, lambda key: process(key, audio))

    def dummy_source(self) -> Any:
        return np.zeros(1600, np.float32)

    def clips(self, audio: Audio) -> list[np.ndarray]:
        """The audio cut into the tower's windows, since transformers' processors drop what is past the first."""
        extractor = self.hf_preprocessor
        samples = audio.resampled(extractor.sampling_rate)
        counts = self.layout.sample_counts(extractor)
        window = counts.window if self.checkpoint.hf_adapter.cuts_audio else max(len(samples), 1)
        clips = np.split(samples, range(window, len(samples), window))
        # Silence makes the last clip long enough for one embedding.
        num_missing = max(counts.shortest - len(clips[-1]), 0)
        clips[-1] = np.pad(clips[-1], (0, num_missing))
        return clips

    def _check_duration(self, audio: Audio, name: str) -> None:
        extractor = self.hf_preprocessor
        seconds = len(audio.samples) / (audio.rate or extractor.sampling_rate)
        num_tokens = seconds * extractor.sampling_rate / self.layout.sample_counts(extractor).per_embed
        self._check_length(f"{name} lasts {seconds:.0f} s", num_tokens, "shorten it")


def load_audio(source: Any, name: str, limits: MediaLimits = DEFAULT_LIMITS) -> Audio:
    """`source` is (array, rate), an array at the model's rate, a file's bytes or a `Path`. `name` is for errors."""
    with reading(name):
        if isinstance(source, bytes | os.PathLike):
            source = _decode_file(source, limits)
        if not is_array_and_rate(source):
            source = Audio(source, rate=None)
        array, rate = source
        if not hasattr(array, "__array__") and not isinstance(array, list):
            raise ValueError(
                f"it is a {type(array).__name__}; pass (array, rate) in that order, a file's bytes or a Path"
            )
        if rate is None and getattr(array, "ndim", 0) > 1:
            raise ValueError("audio takes no embeddings; an array with channels must be passed as (array, rate)")
        if rate is not None and not 1 <= rate <= MAX_SAMPLING_RATE:
            raise ValueError(f"its sampling rate is {rate}")
        samples = _to_mono(_to_float(np.asarray(array)), rate or SPEECH_RATE)
        _check_samples(samples)
        return Audio(samples, None if rate is None else float(rate))


def stream_audio(file: File, name: str, limits: MediaLimits, rate: int) -> Iterator[np.ndarray]:
    """A file of any length as consecutive blocks of samples at `rate`. They start when its picture does."""
    with reading(name):
        seconds = 0.0
        parts = (_read_frames(part, limits, from_file_start=True) for part in split_joined(file))
        frames = itertools.chain.from_iterable(parts)
        for (own_rate, _), section in itertools.groupby(frames, _rate_and_channels):
            resampler = soxr.ResampleStream(own_rate, rate, num_channels=1)
            for block in mix_blocks(_blocks(section), own_rate):
                _check_samples(block)
                seconds += len(block) / own_rate
                limits.check_seconds(seconds)
                # A second at a time, since a block at a very low rate would grow to fill the memory.
                for second in np.split(block, range(own_rate, len(block), own_rate)):
                    yield second if own_rate == rate else resampler.resample_chunk(second)
            if own_rate != rate:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        if not seconds:
            raise ValueError("it has no samples")


def is_array_and_rate(source: Any) -> bool:
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    array, rate = source
    return isinstance(rate, numbers.Real | None) and not isinstance(array, numbers.Real)


def _check_samples(samples: np.ndarray) -> None:
    if not len(samples):
        raise ValueError("it has no samples")
    if not np.isfinite(samples).all():
        raise ValueError("it has samples that are not finite")
    peak = np.abs(samples).max()
    if peak > MAX_AMPLITUDE:
        raise ValueError(f"its samples reach {peak:g}, and floats must go from -1 to 1")


def _decode_file(file: File, limits: MediaLimits) -> Audio:
    """A file may change its rate or its channels midway. All of it is resampled to the rate that it starts with."""
    sections: list[Audio] = []
    frames = itertools.chain.from_iterable(_read_frames(part, limits) for part in split_joined(file))
    for (rate, _), section in itertools.groupby(_within_limits(frames, limits), _rate_and_channels):
        sections.append(Audio(mix_down(_blocks(section), rate), rate))
    if not sections:
        raise ValueError("it has no samples")
    first_rate = sections[0].rate
    return Audio(np.concatenate([section.resampled(first_rate) for section in sections]), first_rate)


def _rate_and_channels(frame: _Frame) -> tuple[int, int]:
    return frame.rate, len(frame.channels)


def _read_frames(file: File, limits: MediaLimits, from_file_start: bool = False) -> Iterator[_Frame]:
    with opened(file, "audio") as container:
        # FFmpeg has no best if the sound starts later than it has looked.
        stream = container.streams.best("audio") or next(each for each in container.streams.audio if each.codec_context)
        stated_seconds = float((stream.duration or 0) * (stream.time_base or 0))
        if container.format.name not in STREAMED_FORMATS:
            limits.check_seconds(stated_seconds)
        seconds = 0.0
        for frame in _frames_and_gaps(container, stream, from_file_start):
            seconds += frame.seconds
            yield frame
        if container.format.name == "flac" and seconds < stated_seconds - 0.001:  # its header counts every sample
            raise ValueError(DAMAGED)


def _frames_and_gaps(container: Any, stream: Any, from_file_start: bool) -> Iterator[_Frame]:
    """Where the timestamps skip ahead, as when a recorder was muted, there is silence.

    With `from_file_start`, so there is before a sound that starts later than the file's other streams.
    """
    has_timestamps = container.format.name.split(",")[0] in TIMESTAMPED_FORMATS
    max_gap = CLOCK_JUMP_SECONDS if may_restart_clock(container) else math.inf
    clock = -math.inf  # the time at which the next frame is due
    if from_file_start and container.start_time is not None:
        clock = container.start_time / 10**6
    for index, decoded in enumerate(_decode_frames(container, stream)):
        frame = _to_frame(decoded)
        if has_timestamps and decoded.time is not None:
            gap = decoded.time - clock
            if not -MAX_JITTER_SECONDS < gap < (max_gap if index else math.inf):
                clock = decoded.time
            elif gap >= MIN_GAP_SECONDS:
                yield from _silence(gap, like=frame)
                clock = decoded.time
        clock += frame.seconds
        yield frame


def _to_frame(decoded: Any) -> _Frame:
    array = _to_float(decoded.to_ndarray())
    if not decoded.format.is_planar:
        array = array.reshape(decoded.samples, -1).T
    return _Frame(array, decoded.sample_rate)


def _silence(seconds: float, like: _Frame) -> Iterator[_Frame]:
    """A block at a time, so that a wild timestamp meets the limits before it fills the memory."""
    num_samples = round(seconds * like.rate)
    for start in range(0, num_samples, BLOCK_SAMPLES):
        shape = len(like.channels), min(BLOCK_SAMPLES, num_samples - start)
        yield _Frame(np.zeros(shape, np.float32), like.rate)


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """As players do, it skips a few bad packets in the formats that have no index."""
    import av

    num_good = 0
    num_bad = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
            num_good += 1
        except av.InvalidDataError:
            if container.format.name not in UNINDEXED_FORMATS:
                raise
            num_bad += 1
    if num_bad > 2 + num_good / 10:
        raise ValueError(DAMAGED)


def _within_limits(frames: Iterable[_Frame], limits: MediaLimits) -> Iterator[_Frame]:
    """Checks the limits while decoding, since the header may be wrong."""
    num_samples = 0
    seconds = 0.0
    for frame in frames:
        num_samples += frame.num_samples
        seconds += frame.seconds
        limits.check_seconds(seconds)
        if num_samples > MAX_SAMPLES:
            raise ValueError(f"it has over {MAX_SAMPLES} samples")
        decode_listener.get()(frame.num_samples)
        yield frame


def _blocks(frames: Iterable[_Frame]) -> Iterator[np.ndarray]:
    """Joins frames into blocks of [channels, about BLOCK_SAMPLES]."""
    arrays: list[np.ndarray] = []
    num_samples = 0
    for frame in frames:
        arrays.append(frame.channels)
        num_samples += frame.num_samples
        if num_samples >= BLOCK_SAMPLES:
            yield np.concatenate(arrays, axis=1)
            arrays = []
            num_samples = 0
    if arrays:
        yield np.concatenate(arrays, axis=1)


def _to_float(array: np.ndarray) -> np.ndarray:
    """Integers are PCM, and are scaled to the range from -1 to 1."""
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype == np.uint8:
        return (array.astype(np.float32) - 128) / 128
    if array.dtype in (np.int16, np.int32):
        return array.astype(np.float32) / -np.iinfo(array.dtype).min
    raise ValueError(f"its samples must be floats, int16, int32 or uint8, not {array.dtype}")


def _to_mono(array: np.ndarray, rate: float) -> np.ndarray:
    """The shorter axis is the channels: soundfile puts them last, and librosa and torchaudio first."""
    if array.ndim == 1:
        return np.ascontiguousarray(array)
    if array.ndim != 2 or not 0 < min(array.shape) <= MAX_CHANNELS:
        raise ValueError(f"its array must be [samples], or that with an axis of channels, not {list(array.shape)}")
    channels = array.T if array.shape[1] < array.shape[0] else array
    blocks = np.split(channels, range(BLOCK_SAMPLES, channels.shape[1], BLOCK_SAMPLES), axis=1)
    return mix_down(blocks, rate)
