"""A recording is decoded as a stream, and cut at its pauses."""

import io
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
import soxr

import tpu_mm
from tests.support.listener import RATE, beep, phrases_of
from tests.support.media_files import audio_file
from tpu_mm.errors import MediaError
from tpu_mm.inputs.audio import load_audio
from tpu_mm.inputs.base import DEFAULT_LIMITS, MediaLimits
from tpu_mm.inputs.windows import Recording, Window, cut_at_pauses

SPEECH = load_audio(Path(tpu_mm.__file__).parent / "sounds/speech.wav", "speech").resampled(RATE)


def windows_of(file, limits=DEFAULT_LIMITS):
    return Recording(file, "it", limits, RATE).windows()


def noise(seconds, level, slope=0.0):
    """A slope of 0.5 is pink, and one of 1 is brown."""
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(round(seconds * RATE)))
    samples = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)), 20 * seconds) ** slope)
    return (samples * level / samples.std()).astype(np.float32)


@pytest.mark.parametrize("noise_level", [0, 0.03])
def test_every_sample_is_in_one_window_and_every_cut_is_between_phrases(noise_level):
    samples, phrases = beep(phrases_of(40))
    samples += noise(len(samples) / RATE, noise_level)
    windows = list(cut_at_pauses(np.array_split(samples, 77), RATE))
    assert np.array_equal(np.concatenate([window.samples for window in windows]), samples)
    assert [window.start for window in windows[1:]] == [window.end for window in windows[:-1]]
    assert [window.is_last for window in windows] == [False] * (len(windows) - 1) + [True]
    assert len(windows) > 4 and all(18 <= window.seconds <= 30 for window in windows[:-1])
    for window in windows[:-1]:
        assert not any(phrase.start - 0.1 < window.end < phrase.end + 0.1 for phrase in phrases)
    assert [window.end for window in cut_at_pauses([samples], RATE)] == [window.end for window in windows]


@pytest.mark.parametrize(("num_samples", "num_windows"), [(1, 1), (30 * RATE, 1), (30 * RATE + 1, 2)])
def test_sound_with_no_pause_is_cut_only_if_it_must_be(num_samples, num_windows):
    windows = list(cut_at_pauses([noise(31, 0.1)[:num_samples]], RATE))
    assert len(windows) == num_windows and sum(len(window.samples) for window in windows) == num_samples


def test_a_stream_gives_the_samples_of_the_whole_file():
    """It has several blocks, a channel that is inverted, and a second file with another rate joined to it."""
    high = soxr.resample(np.tile(SPEECH, 25), RATE, 44100)
    first, second = audio_file(np.stack([high, -high]), 44100), audio_file(SPEECH, RATE)
    streamed = np.concatenate([window.samples for window in windows_of(first + second)])
    whole = np.concatenate([load_audio(first, "it").resampled(RATE), SPEECH])
    assert len(streamed) == len(whole) and np.abs(streamed - whole).max() < 1e-5


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_sound_that_starts_after_the_picture_keeps_its_time(container):
    data = io.BytesIO()
    with av.open(data, "w", container) as file:
        picture = file.add_stream("mpeg4", rate=5, width=16, height=16)
        sound = file.add_stream("aac", RATE, layout="mono")
        for _ in range(5 * 15):
            file.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        frame = av.AudioFrame.from_ndarray(noise(2, 0.1)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 12 * RATE
        file.mux([*sound.encode(frame), *sound.encode(), *picture.encode()])
    (window,) = windows_of(data.getvalue())
    assert np.flatnonzero(np.abs(window.samples) > 0.1)[0] / RATE == pytest.approx(12, abs=0.05)
    assert len(load_audio(data.getvalue(), "it").samples) < 3 * RATE  # a chat's clip has no times


def test_a_phrase_is_not_given_the_pause_beside_it():
    samples, (first, second, third) = beep(["abcde", 15, "fghij", "k"])
    window = Window(samples, RATE, 0)
    assert window.narrowed_to_sound(0, second.start + 0.3) == pytest.approx((0, first.end + 0.4), abs=0.1)
    assert window.narrowed_to_sound(first.end, second.end) == pytest.approx((second.start - 0.4, second.end), abs=0.1)
    for times in [(0, second.end), (third.start, third.end), (5, 9)]:
        assert window.narrowed_to_sound(*times) == times


def test_memory_does_not_follow_the_length(tmp_path):
    peaks = []
    for minutes in (4, 10):
        (path := tmp_path / "long.wav").write_bytes(audio_file(np.tile(noise(60, 0.1), minutes), RATE, codec="pcm_u8"))
        tracemalloc.start()
        seconds = sum(window.seconds for window in windows_of(path))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert seconds == pytest.approx(60 * minutes)
    assert peaks[1] < 1.1 * peaks[0]


def test_a_streams_faults_are_named():
    with pytest.raises(MediaError, match="--max-media-seconds"):
        list(windows_of(audio_file(noise(5, 0.1), RATE), MediaLimits(seconds=4)))
    with pytest.raises(MediaError, match="not finite"):
        list(windows_of(audio_file(np.full(99, np.nan), RATE)))


@pytest.mark.parametrize(
    "samples",
    [
        np.zeros(20 * RATE),
        np.full(RATE, 0.5),
        noise(0.5, 2**-15),
        noise(30, 0.05),
        noise(30, 0.05, slope=0.5),
        noise(30, 0.05, slope=1),
        0.1 * np.sin(2 * np.pi * 150 * np.arange(9 * RATE) / RATE) + noise(9, 1e-4),
    ],
    ids=["zeros", "an offset", "dither", "hiss", "pink", "brown", "hum"],
)
def test_what_never_changes_is_silence(samples):
    assert Window(samples.astype(np.float32), RATE, 0).without_silent_edges() is None


@pytest.mark.parametrize(("gain", "noise_share"), [(1, 0), (0.005, 0), (1, 1)], ids=["clear", "faint", "in noise"])
def test_only_the_silence_around_speech_is_dropped(gain, noise_share):
    samples = gain * np.pad(SPEECH, (10 * RATE, 10 * RATE - len(SPEECH)))
    kept = Window(samples + noise(20, noise_share * SPEECH.std()), RATE, 0).without_silent_edges()
    spoken = 10 + np.flatnonzero(np.abs(SPEECH) > 0.01) / RATE
    assert 9.4 < kept.start < spoken[0] and spoken[-1] < kept.end < 12.6
    assert Window(gain * SPEECH, RATE, 0).without_silent_edges().seconds == len(SPEECH) / RATE
