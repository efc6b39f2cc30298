"""Audio in any form is the same samples."""

import base64
import io

import av
import numpy as np
import pytest
import torch

from tests.support.asking import PHOTOS
from tests.support.media_files import audio_file
from tpu_mm.config.options import Config
from tpu_mm.inputs.audio import load_audio
from tpu_mm.inputs.base import MediaLimits
from tpu_mm.inputs.fetch import read_url


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32)


def heard(source):
    return load_audio(source, "audio 1").resampled(16000)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000.0, 96000, 12345.6])
def test_any_rate_is_resampled(rate):
    samples = heard((tone(rate), rate))
    assert abs(len(samples) - 8000) <= 1
    np.testing.assert_allclose(samples[200:7800], tone(16000)[200:7800], atol=1e-3)


def test_what_the_models_rate_cannot_hold_is_removed_and_not_folded_down():
    assert np.abs(heard((np.sin(2 * np.pi * 10000 * np.arange(48000) / 48000), 48000))[200:-200]).max() < 1e-3


@pytest.mark.parametrize(
    ("container", "codec", "error"),
    [
        ("wav", "pcm_f32le", 1e-6),
        ("wav", "pcm_s16le", 1e-4),
        ("wav", "pcm_s24le", 1e-6),
        ("wav", "pcm_u8", 1e-2),
        ("flac", "flac", 1e-4),
        ("mp3", "libmp3lame", 0.05),
        ("ogg", "libopus", 0.05),
        ("webm", "libopus", 0.05),
        ("ipod", "aac", 0.05),
    ],
)
def test_a_stereo_file_sounds_like_its_samples(container, codec, error, tmp_path):
    (path := tmp_path / "sound").write_bytes(
        audio_file([1.5 * tone(48000), 0.5 * tone(48000)], 48000, container, codec)
    )
    for source in path, path.read_bytes():
        np.testing.assert_allclose(heard(source)[800:7200], tone(16000)[800:7200], atol=error + 1e-5)


def test_every_form_of_array():
    plain, pcm = tone(16000), np.rint(tone(16000) * 2**15).astype(np.int16)
    both = np.stack([plain, plain])
    arrays = plain.astype(float), plain.tolist(), torch.from_numpy(plain), pcm, pcm.astype(np.int32) << 16, both, both.T
    for source in plain, [plain, 16000], *((array, np.int64(16000)) for array in arrays):
        np.testing.assert_allclose(heard(source), plain, atol=2**-15)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty, cut short, or not in a known audio format"),
        (b"just some words" * 99, "not in a known audio format"),
        (PHOTOS / "cat.jpg", "it has no audio"),
        (PHOTOS / "none.wav", "No such file"),
        (audio_file(tone(8000), 8000, "flac", "flac")[:-900], "damaged or cut short"),
        ("speech.wav", "it is a str"),
        ((np.zeros(0), 16000), "no samples"),
        ((np.zeros(9), 0), "its sampling rate is 0"),
        ((np.full(9, np.nan), 16000), "not finite"),
        ((np.zeros((99, 99)), 16000), r"not \[99, 99\]"),
        ((np.arange(9), 16000), "not int64"),
        (torch.ones(12, 96), "audio takes no embeddings"),
        ((tone(8000) * 2**15, 8000), "floats must go from -1 to 1"),
        ((8000, tone(8000)), "in that order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_named(source, message):
    with pytest.raises(ValueError, match=f"^cannot read audio 1: .*{message}"):
        heard(source)


@pytest.mark.parametrize(
    "length", [0, 1, 4096, 2**24 - 1, 10**8, 999_999_999, 1_234_567_890, 2 * 10**9, 0x7FFFF000, 2**32 - 1]
)
def test_a_recorder_that_could_not_write_the_length_has_not_cut_the_file(length):
    whole = audio_file(tone(16000), 16000, "wav", "pcm_s16le")
    place = whole.index(b"data") + 4
    streamed = whole[:place] + length.to_bytes(4, "little") + whole[place + 4 :]
    np.testing.assert_array_equal(load_audio(streamed, "audio 1", MediaLimits(seconds=1)).samples, heard(whole))


def test_a_stand_in_for_the_count_of_samples_is_not_held_against_the_limit():
    data = bytearray(audio_file(tone(16000), 16000))
    for place in data.index(b"fact") + 8, data.index(b"data") + 4:
        data[place : place + 4] = (2 * 10**9).to_bytes(4, "little")
    np.testing.assert_array_equal(load_audio(bytes(data), "audio 1", MediaLimits(seconds=1)).samples, tone(16000))


@pytest.mark.parametrize("tail", [b"LIST" + (40000).to_bytes(4, "little"), b"ID3\3\0"])
def test_long_tags_after_a_wavs_samples_are_not_heard(tail):
    whole = audio_file(tone(16000), 16000, "wav", "pcm_s16le")
    np.testing.assert_array_equal(heard(whole + tail + b"x" * 40000), heard(whole))


@pytest.mark.parametrize("gains", [[1, -1], [1, -0.8], [0.5, -1], [1, -1, 1, 1, -1, -1]], ids=str)
def test_an_inverted_channel_does_not_cancel_the_others(gains):
    channels = np.outer(gains, tone(16000))
    for source in audio_file(channels, 16000), (channels, 16000), (channels.T, 16000):
        np.testing.assert_allclose(heard(source), np.abs(gains).mean() * tone(16000), atol=1e-6)


def test_unrelated_or_silent_channels_are_averaged():
    for other in tone(16000)[::-1] ** 2, -tone(8000, 1), np.zeros(8000):
        np.testing.assert_allclose(heard(([tone(16000), other], 16000)), (tone(16000) + other) / 2, atol=1e-6)


def test_a_long_file_is_mixed_down_whole():
    long = tone(48000, 25)
    np.testing.assert_array_equal(load_audio(audio_file([long, -long], 48000), "audio 1").samples, long)


def from_url(data, kind):
    return heard(read_url(f"data:{kind};base64,{base64.b64encode(data).decode()}", "audio 1", Config()))


@pytest.mark.parametrize(
    ("kind", "coding", "rate", "channels"),
    [
        ("audio/pcm;rate=24000", "s16le", 24000, 1),
        ("audio/pcm", "s16le", 24000, 1),
        ("Audio/PCM; Rate=44100; channels=2", "s16le", 44100, 2),
        ("audio/L16;rate=16000;channels=2", "s16be", 16000, 2),
        ("audio/basic", "mulaw", 8000, 1),
        ("audio/pcmu", "mulaw", 8000, 1),
        ("audio/pcma", "alaw", 8000, 1),
    ],
)
def test_bare_samples_are_read_by_their_type(kind, coding, rate, channels):
    bare, whole = (audio_file([tone(rate)] * channels, rate, form, f"pcm_{coding}") for form in (coding, "caf"))
    np.testing.assert_array_equal(from_url(bare, kind), heard(whole))


@pytest.mark.parametrize("container", ["au", "wav"])
def test_a_header_wins_over_the_type(container):
    data = audio_file(tone(16000), 16000, container, "pcm_mulaw")
    np.testing.assert_array_equal(from_url(data, "audio/basic"), heard(data))


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (b"", "audio/basic", "no samples"),
        (b"abc", "audio/pcm", "cut short"),
        (b"ab", "audio/pcm;rate=0", "rate in its"),
        (b"ab", "audio/L16", "rate in its"),
        (b"ab", "audio/pcm;samplerate=16000", "unknown parameter samplerate"),
        (b"abcd", "audio/pcm;rate=16000;bits=32", "unknown parameter bits"),
    ],
)
def test_bad_bare_samples_are_named(data, kind, message):
    with pytest.raises(ValueError, match=f"^cannot read audio 1: .*{message}"):
        from_url(data, kind)


def test_stray_bytes_and_tags_after_or_between_mp3s_are_skipped():
    whole = audio_file(tone(16000, 1), 16000, "mp3", "libmp3lame")
    for tail in (b"\0", b"\0" * 2000, b"LYRICSBEGIN000011LYRICS200TAG" + b" " * 125, whole):
        np.testing.assert_array_equal(heard(whole + tail)[:15000], heard(whole)[:15000])
    assert len(heard(whole + whole)) > 31000


@pytest.mark.parametrize(
    "form",
    [("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("caf", "pcm_s16be"), ("w64", "pcm_s16le"), ("wav", "pcm_s16le")],
)
def test_a_cut_file_that_states_its_length_is_named(form):
    whole = audio_file(tone(16000), 16000, *form, **({"rf64": "always"} if form[0] == "wav" else {}))
    assert len(heard(whole)) == 8000
    with pytest.raises(ValueError, match="cut short"):
        heard(whole[:9000])


def with_length(wav, length):
    place = wav.index(b"data") + 4
    return wav[:place] + length.to_bytes(4, "little") + wav[place + 4 :]


@pytest.mark.parametrize("length", [700_000, 10**6, 2**20, 5 * 10**6, 5 * 10**7, 2 * 10**8, 100 * 2**20])
def test_a_long_wav_is_read_to_its_end_on_either_side_of_its_stand_in(length):
    whole = audio_file(tone(16000, 35), 16000, "wav", "pcm_s16le")
    np.testing.assert_array_equal(heard(with_length(whole, length)), heard(whole))


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("aiff", "pcm_s16be", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"live": "1"}),
        ("ipod", "aac", {}),
    ],
)
def test_files_that_were_joined_are_heard_one_after_the_other(container, codec, options):
    parts = [audio_file(gain * tone(16000), 16000, container, codec, **options) for gain in (1, 0.5, 0.25)]
    expected = np.concatenate([load_audio(part, "audio 1").samples for part in parts])
    np.testing.assert_array_equal(load_audio(b"".join(parts), "audio 1").samples, expected)


def test_joined_wavs_may_be_streamed_and_differ_in_rate_and_count_together_against_the_limit():
    data = b"".join(with_length(audio_file(tone(rate), rate), 2**32 - 1) for rate in (16000, 8000, 48000))
    assert len(heard(data)) == 24000
    with pytest.raises(ValueError, match="over the limit"):
        load_audio(data, "audio 1", MediaLimits(seconds=1))


@pytest.mark.parametrize("start", [8100, 2**20 - 2000])
@pytest.mark.parametrize("gain", [0.1, 1])
def test_a_channel_that_is_inverted_midway_is_heard_without_a_click(start, gain):
    left = np.sin(np.arange(start + 16000, dtype=float) / 20).astype(np.float32)
    left[start:] *= gain
    right = np.concatenate([left[:start], -left[start:]])
    mono = heard((np.stack([left, right]), 16000))
    for part in np.s_[: start - 500], np.s_[start + 500 :]:
        np.testing.assert_allclose(mono[part], left[part], atol=1e-6)
    assert np.abs(np.delete(np.diff(mono), start - 1)).max() < 0.06


def test_stereo_that_is_out_of_phase_only_for_moments_is_averaged():
    beating = np.sin(2 * np.pi * np.outer([440, 443], np.arange(48000)) / 16000)
    np.testing.assert_allclose(heard((beating, 16000)), beating.mean(0), atol=1e-6)


@pytest.mark.parametrize(("container", "codec"), [("webm", "libopus"), ("matroska", "pcm_s16le")])
def test_a_gap_in_the_timestamps_is_silence(container, codec):
    with av.open(data := io.BytesIO(), "w", container) as file:
        stream = file.add_stream(codec, 48000, layout="mono")
        for second in 0, 11:
            frame = av.AudioFrame.from_ndarray(tone(48000, 1)[None], "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 48000 * second
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    samples = heard(data.getvalue())
    assert len(samples) == pytest.approx(12 * 16000, abs=200)
    assert not samples[17000:175000].any() and samples[-15000:].std() > 0.3
    with pytest.raises(ValueError, match="over the limit"):
        load_audio(data.getvalue(), "audio 1", MediaLimits(seconds=5))


def test_timestamps_that_follow_from_a_wrong_bit_rate_are_no_gaps():
    assert len(heard(audio_file(tone(16000, 2), 16000, "avi", "libmp3lame"))) < 2.3 * 16000
