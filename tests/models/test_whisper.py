"""Whisper: its prompts, the rules for its tokens, and the clips that its requests hold."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from scripts.plan_families import CONFIGS
from tests.support.asking import SPEECH, assert_same, chat, flags, greedy, limited, photo, sound
from tests.support.checkpoints.parts import weights_of
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.shallow import planned_for
from tests.support.whisper_side import START, TIMED, UNTIMED, heard
from tpu_mm import LLM, SamplingParams
from tpu_mm.cli.main import run
from tpu_mm.distributed.serialization import decode_message, encode_message
from tpu_mm.engine.transcriber import check_params
from tpu_mm.kernels.backend import TPU, XLA_KERNELS
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.padded_window import INPUT_FEATURES, PaddedWindow
from tpu_mm.models.transcription.whisper import WhisperFormat
from tpu_mm.runner.memory_plan import cache_shares
from tpu_mm.sampling_params import StructuredOutputsParams
from tpu_mm.transcripts import TranscriptionParams

FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
CLIPS = [sound(2.53), sound(30, start=0.5), sound(0.001, start=1), sound(11, start=2)]
EARLIER_TEXT = " words that came before this window"
NUM_TOKENS = 30
UNTIL_THE_END = greedy(NUM_TOKENS, ignore_eos=False)
# Our prompt, and the settings from which transformers writes the same.
CASES = [
    (TIMED, {"language": "en", "return_timestamps": True}),
    (UNTIMED, {"language": "en"}),
    (f"{START}<|fr|><|translate|>", {"language": "fr", "task": "translate", "return_timestamps": True}),
    (f"{START}<|de|><|transcribe|><|notimestamps|>", {"language": "de"}),
]
PROMPTS = [heard(text, clip) for (text, _), clip in zip(CASES, CLIPS, strict=True)]


def rules_of(llm):
    return llm._engine.engine_config.checkpoint.generation_config.transcript_rules


def num_encoded(steps):
    return sum(len(step.encoder_inputs) for step in steps)


def assert_cases_match(outputs, reference):
    for output, clip, (_, settings) in zip(outputs, CLIPS, CASES, strict=True):
        reference.assert_matches(output, clip, NUM_TOKENS, **settings)


@pytest.fixture
def llm(llm_of):
    return llm_of("Whisper")


@pytest.fixture
def reference(transformers_of):
    return transformers_of("Whisper")


@pytest.fixture
def scripted_llm(scripted, checkpoint_of):
    return LLM(checkpoint_of("Whisper"), **SMALL)


def test_a_batch_with_and_without_timestamps_matches_transformers_and_never_waits_for_the_host(
    llm, reference, compiles
):
    compiles.clear()
    with limited(llm, max_num_batched_tokens=5) as steps:
        outputs = llm.generate(PROMPTS, UNTIL_THE_END)
    assert compiles == []
    assert not any(step.constrained for step in steps)
    assert any(min(step.num_scheduled_tokens) == 1 < max(step.num_scheduled_tokens) for step in steps if step.slots)
    assert_cases_match(outputs, reference)
    is_timestamp = np.array(outputs[0].outputs[0].token_ids) >= rules_of(llm).first_timestamp_id
    assert (is_timestamp[:-1] & is_timestamp[1:]).any() and not is_timestamp.all()  # a phrase ends, and one starts


def test_earlier_text_is_no_part_of_the_transcript(llm, reference):
    earlier_ids = reference.processor.get_prompt_ids(EARLIER_TEXT.strip(), return_tensors="pt")
    (output,) = llm.generate(heard(f"<|startofprev|>{EARLIER_TEXT}{TIMED}", CLIPS[0]), UNTIL_THE_END)
    reference.assert_matches(output, CLIPS[0], NUM_TOKENS, prompt_ids=earlier_ids, **CASES[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("timed", [True, False])
def test_an_english_only_model_starts_its_transcript_after_the_start_token(timed, llm_of, transformers_of):
    text = START if timed else f"{START}<|notimestamps|>"
    (output,) = llm_of("WhisperEnglish").generate(heard(text, CLIPS[0]), UNTIL_THE_END)
    transformers_of("WhisperEnglish").assert_matches(output, CLIPS[0], NUM_TOKENS, return_timestamps=timed)


@pytest.mark.parametrize("text", [START, f"{START}<|de|>"])
def test_no_rule_binds_an_answer_that_must_finish_its_own_header(text, llm, reference):
    (output,) = llm.generate(heard(text, CLIPS[0]), greedy(NUM_TOKENS))
    token_ids = output.outputs[0].token_ids
    assert token_ids == reference.logprobs(output, CLIPS[0]).argmax(-1).tolist()
    assert set(token_ids) & set(rules_of(llm).suppress_tokens)


def test_a_request_that_names_its_tokens_gets_no_rule(llm, reference):
    no_speech = [rules_of(llm).no_speech_token_id]
    choice = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["yes"]))
    listed, chosen = llm.generate([heard(TIMED, CLIPS[0])] * 2, [greedy(2, allowed_token_ids=no_speech), choice])
    assert listed.outputs[0].token_ids == no_speech * 2
    reference.assert_same_logprobs(listed, CLIPS[0])
    assert chosen.outputs[0].text == "yes"


def test_the_language_is_detected_as_in_transformers_and_the_clip_is_encoded_once(llm, reference):
    probe = greedy(1, allowed_token_ids=list(rules_of(llm).language_token_ids), logprobs=20)
    with limited(llm) as steps:
        (detected,) = llm.generate(heard(START, CLIPS[0]), probe)
        llm.generate(heard(TIMED, CLIPS[0]), SamplingParams(n=3, max_tokens=2))
    assert detected.outputs[0].token_ids == reference.model.detect_language(reference.features(CLIPS[0])).tolist()
    reference.assert_same_logprobs(detected, CLIPS[0])
    assert num_encoded(steps) == 1


def test_a_prompt_that_holds_the_start_of_a_transcript_goes_on_by_the_rules(llm):
    whole = llm.generate(PROMPTS[0], greedy(NUM_TOKENS))[0]
    token_ids = whole.outputs[0].token_ids
    rules = rules_of(llm)
    cuts = [cut for cut in range(1, NUM_TOKENS - 2) if token_ids[cut] not in rules.begin_suppress_tokens]
    prompts = [PROMPTS[0] | {"prompt_token_ids": whole.prompt_token_ids + token_ids[:cut]} for cut in cuts]
    for cut, output in zip(cuts, llm.generate(prompts, greedy(2)), strict=True):
        assert output.outputs[0].token_ids == token_ids[cut : cut + 2]


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_rules_go_on_after_preemption_in_another_slot_on_any_host(temperature, llm, monkeypatch):
    prompts = [heard(TIMED, clip) for clip in CLIPS]
    params = greedy(60, temperature=temperature, seed=1, repetition_penalty=1.1)
    expected = llm.generate(prompts, params)
    runner = llm._engine.core.executor
    update_states = runner._update_states
    monkeypatch.setattr(runner, "_update_states", lambda step: update_states(decode_message(encode_message(step))))
    with limited(llm, num_kv_pages=5, num_encoder_pages=3) as steps:
        assert_same(llm.generate(prompts, params), expected)
    resumed = [new for step in steps for new in step.new_requests if len(new.token_ids) > new.num_prompt_tokens]
    assert len(resumed) >= 3
    for output in expected:
        times = [token for token in output.outputs[0].token_ids if token >= rules_of(llm).first_timestamp_id]
        assert len(times) > 2 and times == sorted(times)


def test_two_clips_share_no_page_of_a_long_prompt(llm, reference):
    text = f"<|startofprev|>{EARLIER_TEXT}{UNTIMED}"
    num_cached = []
    for clip in CLIPS[0], CLIPS[3], CLIPS[0]:
        (output,) = llm.generate(heard(text, clip), greedy(2))
        reference.assert_same_logprobs(output, clip)
        num_cached.append(output.num_cached_tokens)
    assert num_cached == [0, 0, 32]


def checked(folder, capsys, *words):
    with few_quick_graphs():
        status = run(["check", "--json", *flags(SMALL | {"model": folder}), *words])
    return status, json.loads(capsys.readouterr().out)["cases"]


def test_check_compares_a_transcript_with_timestamps_and_one_without(llm, checkpoint_of, capsys, monkeypatch):
    status, cases = checked(checkpoint_of("Whisper"), capsys)
    assert (status, [case["case"] for case in cases]) == (0, ["audio", "audio with timestamps"])
    assert all(0 < case["largest_difference"] < 1e-4 and case["same_top_token"] == 1 for case in cases)

    split = PaddedWindow.split
    monkeypatch.setattr(  # subtly wrong audio
        PaddedWindow, "split", lambda self, mel: split(self, {INPUT_FEATURES: np.roll(mel[INPUT_FEATURES], 2)})
    )
    status, cases = checked(checkpoint_of("Whisper"), capsys, f"--audio={SPEECH}")
    assert (status, [case["case"] for case in cases]) == (1, ["audio 1", "audio 1 with timestamps"])


@pytest.mark.slow
def test_check_passes_an_english_only_model_in_bfloat16(checkpoint_of, capsys):
    status, cases = checked(checkpoint_of("WhisperEnglish"), capsys, "--dtype=bfloat16")
    assert status == 0 and all(case["transformers_bfloat16"] for case in cases)


def test_warmup_transcribes_the_sample(scripted, checkpoint_of, capsys):
    assert run(["warmup", "--model", str(checkpoint_of("Whisper"))]) == 0
    assert "it answered an audio request" in capsys.readouterr().out


def test_every_form_of_vllms_prompts_gives_one_answer(scripted_llm):
    audio = {"multi_modal_data": {"audio": CLIPS[0]}}
    token_ids = scripted_llm.get_tokenizer().convert_tokens_to_ids([START, "<|en|>"])
    prompts = [
        heard(f"{START}<|en|>", CLIPS[0]),
        heard("<|en|>", [CLIPS[0]]),
        {"prompt_token_ids": token_ids} | audio,
        {"encoder_prompt": {"prompt": ""} | audio, "decoder_prompt": f"{START}<|en|>"},
        {"encoder_prompt": audio, "decoder_prompt": {"prompt_token_ids": token_ids}, "mm_processor_kwargs": {}},
        heard(f"{START}<|en|>", CLIPS[3]),
        {"encoder_prompt": audio, "decoder_prompt": None},
    ]
    *outputs, other_clip, bare = scripted_llm.generate(prompts, greedy())
    assert outputs[0].prompt_token_ids == token_ids
    assert_same(outputs, outputs[:1] * 5)
    assert other_clip.outputs[0].token_ids != outputs[0].outputs[0].token_ids
    assert bare.prompt_token_ids == token_ids[:1]


def test_bad_prompts_are_refused_by_their_cause(scripted_llm):
    audio = {"multi_modal_data": {"audio": SPEECH}}
    refusals = {
        "audio 1 lasts 30.01 s, .* at most 30 s in a prompt; use tpu-mm transcribe": heard(TIMED, sound(30.01)),
        "lasts 31.00 s": heard(TIMED, (np.zeros(31 * 8000), 8000)),
        "the prompt has no audio": TIMED,
        r"has <\|xx\|>, which is not one of this model's tokens": heard(f"{START}<|xx|>", CLIPS[0]),
        r"earlier text follows <\|startofprev": heard(f"<|prev|>Hi{TIMED}", CLIPS[0]),
        "the prompt has 2 audios, and this model takes 1": heard(TIMED, CLIPS[:2]),
        "has an image, but this model takes only": {"prompt": TIMED, "multi_modal_data": {"image": photo("cat")}},
        "it has 301 tokens, and --max-model-len is 256": heard("x" * 300, CLIPS[0]),
        "the encoder takes only audio": {"encoder_prompt": {"prompt": "Hi"} | audio, "decoder_prompt": TIMED},
        "encoder_prompt must be a dict": {"encoder_prompt": "Hi", "decoder_prompt": TIMED},
        "decoder_prompt has multi_modal_data": {"encoder_prompt": audio, "decoder_prompt": {"prompt": TIMED} | audio},
        "takes no prompt beside it": {"encoder_prompt": audio, "prompt": TIMED},
    }
    for message, prompt in refusals.items():
        with pytest.raises(ValueError, match=message):
            scripted_llm.generate([prompt], greedy())
    for messages in chat("Hi"), chat(CLIPS[0], "What is said?"):
        with pytest.raises(ValueError, match="transcribes speech, and takes no chat; use tpu-mm transcribe"):
            scripted_llm.chat(messages, chat_template="{{ messages }}")
    assert scripted_llm.generate(heard(TIMED, (np.zeros(30 * 44100), 44100)), greedy())[0].finished


def test_an_engine_that_takes_no_audio_is_refused(checkpoint_of):
    with pytest.raises(ValueError, match="--limit-mm-per-prompt allows no audio"):
        LLM(checkpoint_of("Whisper"), limit_mm_per_prompt={"audio": 0})


def test_an_old_fine_tune_that_names_no_token_has_the_same_rules(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("WhisperEnglish"), tmp_path / "model")
    expected = Checkpoint(str(folder)).generation_config.transcript_rules
    path = folder / "generation_config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | dict.fromkeys(["no_timestamps_token_id", "is_multilingual"])))
    assert Checkpoint(str(folder)).generation_config.transcript_rules == expected
    path.write_text(json.dumps(settings | {"no_timestamps_token_id": 50363}))
    with pytest.raises(ValueError, match="has a bad no_timestamps_token_id"):
        Checkpoint(str(folder))


def test_save_pretrained_names_load_like_published_ones(checkpoint_of, reference, tmp_path):
    reference.model.save_pretrained(tmp_path)
    np.testing.assert_equal(weights_of(tmp_path), weights_of(checkpoint_of("Whisper")))


def test_turbo_holds_a_window_for_every_request_on_one_v5e_chip():
    engine_config = planned_for("v5e-1", CONFIGS / "whisper-large-v3-turbo")
    shapes = engine_config.shapes
    assert (shapes.max_model_len, shapes.num_encoder_pages) == (448, shapes.max_num_seqs)
    assert [share.layers for share in cache_shares(shapes, tp_size=1)] == [4, 4]
    assert len(shapes.transcript_rules.language_token_ids) == 100


def test_turbo_is_not_asked_to_translate(scripted_llm, checkpoint_of):
    tokenizer = scripted_llm.get_tokenizer()
    assert WhisperFormat(tokenizer, checkpoint_of("Whisper")).translates
    with pytest.raises(ValueError, match="does not translate"):
        check_params(WhisperFormat(tokenizer, CONFIGS / "whisper-large-v3-turbo"), TranscriptionParams(translate=True))


def test_fp8_halves_the_audios_cache_though_the_paged_kernel_takes_no_twenty_heads_in_it():
    def bytes_per_request(**options):
        shapes = planned_for("v5e-1", CONFIGS / "whisper-large-v3-turbo", **options).shapes
        return [share.bytes_per_request for share in cache_shares(shapes, tp_size=1)]

    text_bytes, audio_bytes = bytes_per_request()
    assert bytes_per_request(kv_cache_dtype="fp8") == [text_bytes, audio_bytes // 2]


@pytest.mark.slow
def test_matches_transformers_over_four_devices_in_the_tpu_layout(checkpoint_of, reference, monkeypatch, compiles):
    """As a TPU runs it with --kernels xla, warm-up too."""
    monkeypatch.setattr("tpu_mm.kernels.backend.CPU", replace(TPU, kernel_set=XLA_KERNELS))
    with few_quick_graphs():
        llm = LLM(checkpoint_of("Whisper"), **FEW_GRAPHS, dtype="float32", tensor_parallel_size=4)
    compiles.clear()
    outputs = llm.generate(PROMPTS, UNTIL_THE_END)
    assert compiles == []
    assert_cases_match(outputs, reference)
