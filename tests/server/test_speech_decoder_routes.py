"""/v1/audio/transcriptions with Qwen3-ASR and Voxtral, which give no times and do not translate."""

import openai
import pytest

from tests.support.asking import sound
from tests.support.media_files import audio_file
from tests.support.servers import serving

RECITER = ("-m", "tests.support.command", "tests.support.reciter")


def transcribe(server, seconds, **fields):
    return server.client.audio.transcriptions.create(model=server.model, file=audio_file(*sound(seconds)), **fields)


def assert_refusals(server):
    with pytest.raises(openai.BadRequestError, match="gives no times"):
        transcribe(server, 2, response_format="srt")
    with pytest.raises(openai.BadRequestError, match="the language 'sw' is not one of this model's"):
        transcribe(server, 2, language="sw")
    with pytest.raises(openai.BadRequestError, match="does not translate"):
        server.client.audio.translations.create(model=server.model, file=audio_file(*sound(2)))


@pytest.mark.slow
def test_qwen3_asr_names_its_language_or_is_given_it(checkpoint_of):
    with serving(checkpoint_of("Qwen3Asr"), command=RECITER) as server:
        detected = transcribe(server, 2, response_format="verbose_json")
        assert (detected.text, detected.language) == ("heard system user assistant", "german")
        forced = transcribe(server, 2, language="fr", prompt="Zoé", response_format="verbose_json")
        assert (forced.text, forced.language) == ("heard system Zoé user assistant language French", "french")
        assert transcribe(server, 45).text == f"{detected.text} {detected.text}"
        assert_refusals(server)
        server.assert_idle()


@pytest.mark.slow
def test_voxtral_takes_a_language_and_no_prompt(checkpoint_of):
    with serving(checkpoint_of("Voxtral"), command=RECITER) as server:
        assert transcribe(server, 2).text == "heard"
        assert transcribe(server, 45, language="fr").text == "heard lang:fr heard lang:fr"
        with pytest.raises(openai.BadRequestError, match="takes no prompt"):
            transcribe(server, 2, prompt="Zoé")
        assert_refusals(server)
        server.assert_idle()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["Qwen3Asr", "Voxtral"])
def test_the_real_graphs_transcribe_with_no_compile(family, checkpoint_of):
    with serving(checkpoint_of(family)) as server:
        assert transcribe(server, 2.5, language="en", temperature=1).text
        server.assert_idle()
