"""tpu-mm transcribe, on a scripted Whisper that hears beeps."""

import json

import numpy as np
import pytest

from tests.support import listener
from tests.support.asking import flags, sound
from tests.support.fixtures import two_buckets
from tests.support.listener import phrases_of, recording, spelled
from tests.support.media_files import audio_file
from tpu_mm.cli import transcribe as command
from tpu_mm.cli.main import run

SCRIPT = phrases_of(18)


@pytest.fixture
def transcribe(checkpoint_of, scripted, capsys, monkeypatch, tmp_path):
    """Returns the status, the output and the errors. The working directory has long.wav and short.flac."""
    monkeypatch.setattr("tests.support.scripted.Script", listener.Listener)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.wav").write_bytes(recording(*SCRIPT))
    (tmp_path / "short.flac").write_bytes(recording("ab", container="flac", codec="flac"))

    def start(*words, family="Whisper"):
        model = checkpoint_of(family)
        capsys.readouterr()
        return run(["transcribe", *words, f"--model={model}"]), *capsys.readouterr()

    return start


def test_it_prints_the_text_and_its_progress(transcribe, log, monkeypatch):
    monkeypatch.setattr(command, "PROGRESS_LINE_SECONDS", 0)
    assert transcribe("long.wav")[:2] == (0, spelled(*SCRIPT) + "\n")
    seconds = round(len(listener.beep(SCRIPT)[0]) / listener.RATE)
    progress = [message for message in log.messages if message.startswith("audio: ")]
    assert len(set(progress)) > 2 and progress[-1] == f"audio: {seconds}/{seconds} s"

    monkeypatch.setattr(command, "logs_to_terminal", lambda: True)
    _, out, err = transcribe("short.flac", "long.wav", "--format=json", "--language=de", "--translate")
    first, second = map(json.loads, out.splitlines())
    assert (first["file"], first["text"], second["file"]) == ("short.flac", "A! B!", "long.wav")
    assert "Audio: 100%" in err


def test_a_bad_file_is_reported_and_the_others_are_written(transcribe, tmp_path):
    (tmp_path / "cut.wav").write_bytes(recording("abc")[:-99])
    (tmp_path / "nan.wav").write_bytes(recording(listener.NOT_FINITE))
    status, out, err = transcribe(
        "cut.wav", "nan.wav", "short.flac", "none.mp3", "long.wav", "--format=srt", "-o", "a/b"
    )
    assert (status, out) == (2, "")
    assert "cut.wav: it is damaged or cut short" in err and "none.mp3: No such file" in err and "nan.wav: the" in err
    assert sorted(path.name for path in (tmp_path / "a/b").iterdir()) == ["long.srt", "short.srt"]
    assert (tmp_path / "a/b/short.srt").read_text() == "1\n00:00:00,000 --> 00:00:00,680\na b\n\n"


def test_a_transcript_that_cannot_be_written_costs_no_other(transcribe, tmp_path):
    (tmp_path / "out/long.txt").mkdir(parents=True)
    longest_name = "é" * 125
    (tmp_path / "short.flac").rename(f"{longest_name}.flac")
    status, _, err = transcribe("long.wav", f"{longest_name}.flac", "-o", "out")
    assert status == 2 and "cannot write long.txt in out" in err
    assert (tmp_path / f"out/{longest_name}.txt").read_text() == "a b\n"


def test_it_replaces_a_transcript_in_a_bucket(transcribe, gcs):
    gcs.put("texts/short.txt", b"old")
    assert transcribe("short.flac", "-o", "gs://bucket/texts", "--initial-prompt=Hi.")[0] == 0
    assert gcs.bucket.blob("texts/short.txt").download_as_bytes() == b"Hi. a b\n"


def test_what_cannot_be_done_is_refused_before_the_engine_starts(transcribe, monkeypatch):
    monkeypatch.setattr("tpu_mm.engine.core.start_runner", None)
    for (status, _, err), cause in [
        (transcribe("long.wav", "--language=xx"), "the language 'xx'"),
        (transcribe("long.wav", "--temperature=3"), "temperature must be from 0 to 1"),
        (transcribe("long.wav", "long.mp3", "-o", "out"), "would both be written to long.txt"),
        (transcribe("long.wav", "-o", "long.srt"), "-o names a folder"),
        (transcribe("none.wav"), "No such file"),
        (transcribe("long.wav", family="Llama"), "is not a speech model"),
        (transcribe("long.wav", "--format=srt", family="Qwen3Asr"), "gives no times"),
    ]:
        assert status == 2 and cause in err


def test_the_default_model_suits_the_device(monkeypatch, capsys):
    def chosen(*words):
        assert run(["transcribe", "a.wav", *words]) == 2
        return capsys.readouterr().err.split()[-1]

    def name_the_model(config):
        raise command.OptionError(config.model)

    monkeypatch.setattr(command, "open_core", name_the_model)
    assert chosen() == chosen("--translate") == "openai/whisper-base"
    monkeypatch.setattr(command, "find_host_chips", lambda: "four chips")
    assert (chosen(), chosen("--translate")) == ("openai/whisper-large-v3-turbo", "openai/whisper-large-v3")
    monkeypatch.setenv("TPU_MM_MODEL", "org/own")
    assert chosen() == "org/own"


@pytest.mark.slow
def test_whisper_tiny_hears_speech_where_it_is_and_nothing_in_between(tmp_path, capsys, monkeypatch):
    """The hiss has a thump in it, so that the model must judge that window."""
    speech, rate = sound(2.1)
    starts = [3, 41, 110]
    samples = np.random.default_rng(0).normal(0, 1e-3, 115 * rate)
    samples[75 * rate : 75 * rate + rate // 10] *= 50
    for start in starts:
        samples[start * rate : start * rate + len(speech)] += speech
    (file := tmp_path / "talk.wav").write_bytes(audio_file(samples, rate))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    sizes = flags({"max_model_len": 448, "max_num_batched_tokens": 16, "max_num_seqs": 4})
    with two_buckets():
        assert run(["transcribe", str(file), "--model=openai/whisper-tiny", "--format=verbose_json", *sizes]) == 0
    reply = json.loads(capsys.readouterr().out)
    assert (reply["language"], reply["duration"]) == ("english", 115)
    assert [segment["start"] for segment in reply["segments"]] == pytest.approx(starts, abs=0.6)
    assert all(segment["text"].startswith(" The ca") for segment in reply["segments"])
