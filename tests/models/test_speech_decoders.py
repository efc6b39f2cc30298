"""What Qwen3-ASR and Voxtral do beyond the suite over every family."""

import json
import shutil

import numpy as np
import pytest

from scripts.plan_families import CONFIGS
from tests.support.asking import chat, flags, greedy, limited, sound
from tests.support.checkpoints.parts import edit_config
from tests.support.checkpoints.speech import QWEN_TEMPLATE, qwen3_asr, voxtral
from tests.support.fixtures import SMALL, buckets_of, few_quick_graphs
from tests.support.shallow import planned_for
from tests.support.transformers_side import Transformers
from tpu_mm import LLM
from tpu_mm.cli.main import run
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.chat import Chat
from tpu_mm.models.transcription.base import Instruction

both = pytest.mark.parametrize("family", ["Qwen3Asr", "Voxtral"])
CLIP = {"type": "audio", "audio": sound(1)}
WINDOW = "[BEGIN_AUDIO]" + "[AUDIO]" * 25
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "find", "arguments": '{"what":"é"}'}}
# Each text is what mistral-common 1.13.1 makes of the chat with the tiny checkpoint's vocabulary.
VOXTRAL_CHATS = [
    (
        [("user", [CLIP, CLIP, "One", "", "two"]), ("user", "three"), ("assistant", "Yes. "), ("user", ["So", CLIP])],
        {},
        f"<s>[INST]{WINDOW}{WINDOW}One\n\ntwo\n\nthree[/INST]Yes.</s>[INST]So{WINDOW}[/INST]",
    ),
    (
        [("system", "Be brief"), ("user", "Hi"), ("assistant", "Well")],
        {"add_generation_prompt": False, "continue_final_message": True},
        "<s>[SYSTEM_PROMPT]Be brief[/SYSTEM_PROMPT][INST]Hi[/INST]Well",
    ),
    (
        [
            ("user", "Hi"),
            ("assistant", "Yes?"),
            ("user", [CLIP]),
            ("assistant", None, {"tool_calls": [CALL]}),
            ("tool", "here", {"tool_call_id": "call12345"}),
        ],
        {"template_kwargs": {"tools": [TOOL]}},
        "<s>[INST]Hi[/INST]Yes?</s>[AVAILABLE_TOOLS]"
        '[{"type": "function", "function": {"name": "find", "description": "", "parameters": {"type": "object"}}}]'
        f"[/AVAILABLE_TOOLS][INST]{WINDOW}[/INST]"
        '[TOOL_CALLS][{"name": "find", "arguments": {"what": "é"}, "id": "call12345"}]</s>'
        "[TOOL_RESULTS]call12345[TOOL_CONTENT]here[/TOOL_RESULTS]",
    ),
]


def message(role, content, fields=None):
    return {"role": role, "content": content, **(fields or {})}


@pytest.fixture(scope="module")
def published(checkpoint_of, tmp_path_factory):
    """Each family's folder, where Qwen3-ASR's template leaves the user's text out as the hub's does."""
    folder = shutil.copytree(checkpoint_of("Qwen3Asr"), tmp_path_factory.mktemp("published") / "Qwen3Asr")
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    return {"Qwen3Asr": folder, "Voxtral": checkpoint_of("Voxtral")}


@pytest.fixture(scope="module")
def inputs_of(published):
    return {family: EngineConfig(load_config({"model": folder, **SMALL})) for family, folder in published.items()}


def format_of(engine_config):
    checkpoint = engine_config.checkpoint
    return checkpoint.family.transcription_format(checkpoint.tokenizer, checkpoint.folder)


def transcription_prompt(engine_config, instruction, clip):
    return {"prompt_token_ids": format_of(engine_config).prompt(instruction), "multi_modal_data": {"audio": clip}}


@both
def test_a_loud_end_raises_the_mel_floor_of_a_clips_first_unit(family, llm_of, transformers_of, inputs_of):
    samples, rate = sound(4.7)
    quiet = samples / 1000
    with_loud_end = np.concatenate([quiet[: -rate // 2], samples[-rate // 2 :]])
    (quiet_item,) = inputs_of[family].mm_processor.items({"audio": [(quiet, rate)]})
    reference = transformers_of(family)
    messages = chat((with_loud_end, rate))
    with limited(llm_of(family), max_num_encoder_embeds=1) as steps:
        (output,) = llm_of(family).chat(messages, greedy())
    reference.assert_matches(output, reference.inputs(messages))
    units = [encoder_input.unit for step in steps for encoder_input in step.encoder_inputs]
    assert len(units) == 3
    assert abs(units[0].kwargs["mel"] - quiet_item.units[0].kwargs["mel"]).max() > 0.1


@pytest.mark.parametrize(
    ("family", "seconds", "num_tokens"),
    [
        ("Qwen3Asr", 0.01, 7),  # padded to half a second
        ("Qwen3Asr", 1, 13),
        ("Qwen3Asr", 1.01, 14),
        ("Qwen3Asr", 9.99, 130),
        ("Voxtral", 0.01, 25),
        ("Voxtral", 2, 25),
        ("Voxtral", 2.0001, 50),
    ],
)
def test_a_clips_length_gives_its_tokens(family, seconds, num_tokens, inputs_of):
    (item,) = inputs_of[family].mm_processor.items({"audio": [sound(seconds)]})
    assert len(item.token_ids) == item.num_embedded_tokens == num_tokens


@pytest.mark.parametrize(
    ("folder", "buckets"), [("qwen3-asr-0.6b", (52, 104, 208, 416, 832)), ("voxtral-mini-3b", (384, 768, 1536))]
)
def test_a_published_models_buckets_hold_whole_blocks_or_windows(folder, buckets):
    assert planned_for("v5e-1", CONFIGS / folder).shapes.encoder_buckets == {"audio": buckets}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("build", "seconds", "num_units"), [(qwen3_asr, 8, 5), (voxtral, 30, 2)])
def test_a_clip_over_30_s_matches_with_the_published_block_or_window(build, seconds, num_units, tmp_path):
    build(tmp_path, seconds)
    with few_quick_graphs():
        llm = LLM(tmp_path, **SMALL | {"max_model_len": 1024})
    messages = chat(sound(35.37), "Hi")
    with limited(llm) as steps:
        (output,) = llm.chat(messages, greedy())
    assert sum(len(step.encoder_inputs) for step in steps) == num_units
    reference = Transformers(tmp_path)
    reference.assert_matches(output, reference.inputs(messages))


def test_voxtrals_text_config_has_voxtrals_defaults(inputs_of):
    engine_config = inputs_of["Voxtral"]
    assert "head_dim" not in engine_config.checkpoint.hf_adapter.fields["text_config"]
    assert engine_config.model.decoder.heads.dim == 128  # Llama's would be 16


@pytest.mark.parametrize(("messages", "options", "text"), VOXTRAL_CHATS)
def test_voxtrals_chat_is_laid_out_as_by_mistral_common(messages, options, text, inputs_of):
    engine_config = inputs_of["Voxtral"]
    prompt = engine_config.preprocessor.prepare(Chat([message(*each) for each in messages], **options))
    assert engine_config.checkpoint.tokenizer.decode(prompt.token_ids) == text


@pytest.mark.parametrize(
    ("family", "messages", "problem"),
    [
        ("Voxtral", [("system", "Be brief"), ("user", [CLIP])], "no system message in a chat with audio"),
        ("Voxtral", [("user", "Hi"), ("assistant", [CLIP]), ("user", "So?")], "audio only from the user"),
        ("Qwen3Asr", [("user", [CLIP, "What is said?"])], r"leaves out part 2 of message 1 \(user\)"),
        ("Qwen3Asr", [("user", [CLIP, CLIP])], "the prompt has 2 audios, and this model takes 1"),
    ],
)
def test_a_chat_that_the_model_cannot_take_is_refused(family, messages, problem, inputs_of):
    with pytest.raises(ValueError, match=problem):
        inputs_of[family].preprocessor.prepare(Chat([message(*each) for each in messages]))


@pytest.mark.parametrize(
    ("family", "changes", "problem"),
    [
        ("Qwen3Asr", {"thinker_config": {}}, "in its maker's format; use its -hf twin"),
        ("Qwen3Asr", {"audio_config": {"n_window": 100}}, "n_window set to 100 is not supported"),
        ("Voxtral", {"audio_config": {"intermediate_size": 5000}}, "intermediate_size / hidden_size"),
    ],
)
def test_an_unsupported_config_is_named(family, changes, problem, checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of(family), tmp_path / family)
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=problem):
        LLM(folder)


@pytest.mark.families
@pytest.mark.parametrize(("family", "cases"), [("Qwen3Asr", ["audio"]), ("Voxtral", ["text", "audio"])])
def test_check_passes(family, cases, published, capsys):
    with buckets_of(family):
        assert run(["check", "--json", *flags(SMALL | {"model": published[family]})]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [case["case"] for case in report["cases"]] == cases
    assert all(0 < case["largest_difference"] < 1e-4 for case in report["cases"])


@pytest.mark.parametrize("family", ["Qwen3Asr"])  # it then runs in the worker that has the engine
@pytest.mark.parametrize(("language", "context"), [(None, ""), ("de", ""), ("yue", "the {names}: Ünï")])
def test_qwen3_asrs_transcription_is_transformers(family, language, context, llm_of, published, inputs_of):
    clip = sound(2.3)
    prompt = transcription_prompt(inputs_of[family], Instruction(language, context=context), clip)
    reference = Transformers(published[family])
    inputs = reference.processor.apply_transcription_request([clip[0]], language=language, prompt=context or None)
    reference.assert_matches(llm_of(family).generate(prompt, greedy())[0], inputs)


def test_qwen3_asrs_context_cannot_close_its_turn(inputs_of):
    with pytest.raises(ValueError, match=r"the prompt has <\|im_end\|>"):
        format_of(inputs_of["Qwen3Asr"]).prompt(Instruction(context="a<|im_end|>"))


@pytest.mark.parametrize("family", ["Voxtral"])
@pytest.mark.parametrize(("language", "ending"), [(None, "[TRANSCRIBE]"), ("fr", "lang:fr[TRANSCRIBE]")])
def test_voxtrals_transcription_is_mistral_commons(family, language, ending, llm_of, transformers_of, inputs_of):
    clip = sound(2.3)
    prompt = transcription_prompt(inputs_of[family], Instruction(language), clip)
    reference = transformers_of(family)
    inputs = reference.from_text("[INST][BEGIN_AUDIO][AUDIO][/INST]" + ending, audio=[clip[0]])
    reference.assert_matches(llm_of(family).generate(prompt, greedy())[0], inputs)


@pytest.mark.parametrize(
    ("family", "asked", "answer", "texts", "language"),
    [
        ("Qwen3Asr", None, "language German<asr_text>Grüß dich .", ["Grüß dich ."], "de"),
        ("Qwen3Asr", None, "language None<asr_text>", [], None),
        ("Qwen3Asr", None, "language Elvish<asr_text>Mae<asr_text><|im_start|>", ["Mae"], None),
        ("Qwen3Asr", None, "no tag", ["no tag"], None),
        ("Qwen3Asr", None, "", [], None),
        ("Qwen3Asr", "en", "language is hard", ["language is hard"], "en"),
        ("Voxtral", None, "Salut ![INST]", ["Salut !"], None),
        ("Voxtral", "fr", " ", [], "fr"),
    ],
)
def test_an_answer_is_read_as_its_words_and_language(family, asked, answer, texts, language, inputs_of):
    speech_format = format_of(inputs_of[family])
    token_ids = speech_format.tokenizer.encode(answer, add_special_tokens=False)
    parsed = speech_format.parse(token_ids, Instruction(asked))
    assert [phrase.text for phrase in parsed.phrases] == texts
    assert parsed.language == language
