"""The transcription pipeline, on a scripted Whisper that hears beeps."""

import asyncio
from contextlib import closing

import pytest

from tests.support import listener
from tests.support.listener import beep, phrases_of, recording, spelled
from tests.support.scripted import start_runner
from tpu_mm import AsyncEngineArgs, AsyncLLM
from tpu_mm.engine.transcriber import Transcriber
from tpu_mm.errors import MediaError, RequestError
from tpu_mm.transcripts import TranscriptionParams, WindowFailed

MAX_NUM_SEQS = 4


@pytest.fixture(scope="module")
def engine_of(checkpoint_of):
    engines = {}

    def start(family):
        if family not in engines:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("tpu_mm.engine.core.start_runner", start_runner)
                if family.startswith("Whisper"):
                    patch.setattr("tests.support.scripted.Script", listener.Listener)
                options = {"max_num_seqs": MAX_NUM_SEQS, "max_model_len": 448, "enable_v1_multiprocessing": False}
                engines[family] = AsyncLLM.from_engine_args(AsyncEngineArgs(str(checkpoint_of(family)), **options))
        return engines[family]

    yield start
    for engine in engines.values():
        engine.shutdown()


@pytest.fixture
def transcribe(engine_of):
    def run(file, family="Whisper", **params):
        async def whole():
            with closing(await Transcriber(engine_of(family)).start(file, "it", TranscriptionParams(**params))) as job:
                return await job.whole()

        return asyncio.run(whole())

    return run


class OpenWindows:
    """Stands for the server's metrics, and counts the prompts that are in the engine."""

    def __init__(self):
        self.count = 0
        self.most = 0

    def record_step(self, engine_index, num_tokens):
        pass

    def watch(self, engine_index, stats):
        self.count += 1
        self.most = max(self.most, self.count)
        return self.on_delta

    def on_delta(self, delta):
        self.count -= bool(delta.finish_reason)


def test_a_long_recording_comes_out_whole_with_its_times(transcribe, engine_of, monkeypatch):
    script = [7, *phrases_of(30), 70, *phrases_of(50, seed=1), 5]
    samples, phrases = beep(script)
    engine = engine_of("Whisper")
    monkeypatch.setattr(engine, "stat_logger", open_windows := OpenWindows())
    transcript = transcribe(recording(*script))
    assert transcript.text == spelled(*script)
    assert (transcript.language, transcript.seconds) == ("english", len(samples) / listener.RATE)
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([time for phrase in phrases for time in (phrase.start, phrase.end)], abs=0.04)
    assert len({segment.window_start for segment in transcript.segments}) > 10
    assert 1 < open_windows.most <= MAX_NUM_SEQS + 1
    assert engine.input_config.mm_processor.cache.get.cache_info().currsize == 0


@pytest.mark.parametrize("letter", [listener.STOPS, listener.BREAKS_OFF])
def test_no_word_is_lost_or_doubled_where_the_model_stops_early(letter, transcribe):
    script = [phrase + letter * (index % 3 == 1) for index, phrase in enumerate(phrases_of(16))]
    transcript = transcribe(recording(*script))
    assert transcript.text == spelled(*script)
    starts = [phrase.start for phrase in beep(script)[1]]
    assert [segment.start for segment in transcript.segments] == pytest.approx(starts, abs=0.04)


def test_an_answer_that_reaches_the_limit_on_tokens_loses_nothing(transcribe, monkeypatch):
    monkeypatch.setattr("tpu_mm.models.transcription.whisper.WhisperFormat.max_tokens", 40)
    for script in (phrases_of(7), ["".join(phrases_of(7))]):
        assert transcribe(recording(*script)).text == spelled(*script)


def test_a_window_that_loops_or_is_unsure_is_tried_again_hotter(transcribe):
    script = ["abc", 30, "de" + listener.LOOPS, 30, "fg" + listener.UNSURE]
    transcript = transcribe(recording(*script))
    assert transcript.text == spelled(*script)
    assert [segment.temperature for segment in transcript.segments] == [0, 0.4, 0.2]
    assert [each.temperature for each in transcribe(recording(*script), temperature=0.3).segments] == [0.3, 0.5, 0.3]


def test_the_forced_timestamp_does_not_make_a_short_answer_unsure(transcribe):
    (segment,) = transcribe(recording("a")).segments
    num_tokens = len(segment.token_ids) + 3
    assert segment.avg_logprob == pytest.approx(-0.25 * (num_tokens - 1) / num_tokens)


def test_silence_and_noise_give_no_text(transcribe):
    silent = transcribe(recording(65))
    assert (silent.segments, silent.seconds, silent.language) == ([], 65, None)
    assert transcribe(recording("abc", 30, "de" + listener.NOISE, 30, "fg")).text == "a b c f g"


def test_the_first_window_that_is_sure_gives_the_language(transcribe):
    german, french = listener.GERMAN, listener.FAINTLY_FRENCH
    file = recording("ab" + listener.NOISE, 30, "c" + french, 30, "d" + german, 30, "ef")
    detected = transcribe(file)
    assert (detected.text, detected.language) == (f"c {french} d! {german}! e! f!", "german")
    assert transcribe(recording(*[french, 30] * 3, german)).language == "french"
    assert transcribe(file, language="auto").language == "german"
    for language in ("en", "English", "en-US", "en_GB"):
        assert transcribe(file, language=language).text == f"c {french} d {german} e f"
    translated = transcribe(recording("a" + german), translate=True)
    assert (translated.text, translated.language) == (f"A! {german.upper()}!", "english")


def test_every_window_gets_the_prompt(transcribe):
    assert transcribe(recording("ab", 30, "cd"), prompt="Hi.").text == "Hi. a b Hi. c d"
    assert "first" not in transcribe(recording("ab"), prompt=" ".join(["first", *phrases_of(99)]), temperature=1).text


def test_a_window_that_always_loops_is_tried_without_the_prompt(transcribe):
    assert transcribe(recording("ab"), prompt="word " * 30).text == "a b"


def test_an_english_only_model(transcribe):
    transcript = transcribe(recording("ab" + listener.GERMAN), "WhisperEnglish")
    assert (transcript.text, transcript.language) == (f"a b {listener.GERMAN}", "english")


@pytest.mark.parametrize("family", ["Qwen3Asr", "Voxtral"])
def test_a_model_with_no_times_gives_a_segment_for_each_window(family, transcribe, monkeypatch):
    monkeypatch.setattr("tpu_mm.models.transcription.base.TranscriptionFormat.max_tokens", 9)
    transcript = transcribe(recording("a", 30, "b"), family, language="de", temperature=1, seed=0)
    assert transcript.text and (transcript.has_times, transcript.language) == (False, "german")
    assert [segment.start for segment in transcript.segments] == pytest.approx([0, 30.5], abs=0.2)
    with pytest.raises(RequestError, match="gives no times"):
        transcribe(recording("a"), family, needs_times=True)


@pytest.mark.parametrize(
    ("family", "params", "cause"),
    [
        ("Whisper", {"language": "Germen"}, "'Germen' is not one of this model's: de, en, fr; did you mean german"),
        ("Whisper", {"language": "trench"}, "de, en, fr$"),
        ("Whisper", {"prompt": "a <|translate|>"}, r"has <\|translate\|>, which is one of the model's own"),
        ("Whisper", {"temperature": float("nan")}, "temperature must be from 0 to 1"),
        ("WhisperEnglish", {"language": "de"}, "not one of this model's: en"),
        ("WhisperEnglish", {"translate": True}, "does not translate"),
    ],
)
def test_what_the_model_cannot_do_is_refused(family, params, cause, transcribe):
    with pytest.raises(RequestError, match=cause):
        transcribe(recording("a"), family, **params)


def test_a_recording_that_fails_or_is_closed_costs_the_others_nothing(engine_of, monkeypatch, caplog):
    script = phrases_of(20)
    flac = recording(*phrases_of(50), container="flac", codec="flac")
    files = [recording(*script), flac[: len(flac) * 9 // 10], recording(*script, listener.NOT_FINITE)]
    monkeypatch.setattr(engine_of("Whisper"), "stat_logger", open_windows := OpenWindows())

    async def run():
        transcriber = Transcriber(engine_of("Whisper"))

        async def whole(file):
            with closing(await transcriber.start(file, "it", TranscriptionParams())) as job:
                return await job.whole()

        with closing(await transcriber.start(recording(*script * 3), "it", TranscriptionParams())) as abandoned:
            await anext(abandoned.windows())
        return await asyncio.gather(*map(whole, files), return_exceptions=True)

    good, cut, failed = asyncio.run(run())
    assert good.text == spelled(*script)
    assert isinstance(cut, MediaError) and "cut short" in str(cut)
    assert isinstance(failed, WindowFailed) and "not finite" in str(failed)
    assert open_windows.count == 0 and "never retrieved" not in caplog.text


def test_a_short_clip_does_not_wait_for_long_recordings(engine_of, monkeypatch):
    monkeypatch.setattr("tpu_mm.engine.recordings.MAX_LONG_RECORDINGS", 1)

    async def run():
        transcriber = Transcriber(engine_of("Whisper"))
        long_file = recording(*phrases_of(200))
        with closing(await transcriber.start(long_file, "it", TranscriptionParams())) as long:
            await anext(long.windows())
            with closing(await transcriber.start(recording("abc"), "it", TranscriptionParams())) as short:
                assert (await short.whole()).text == "a b c"
            return len(long.stats)

    assert asyncio.run(run()) < 2 * 18  # it has over 24 windows, each of which runs twice
