"""The options that change a checkpoint's own settings, and those that follow from the model."""

import json
import shutil

import numpy as np
import pytest
import torch

from precompile.described import described
from tests.runner.test_shapes import CPU, V5E, shapes
from tests.support.asking import chat, film, greedy, photo
from tests.support.checkpoints.parts import edit_config, weights_in
from tests.support.fixtures import SMALL, few_quick_graphs
from tests.support.media_files import LOSSLESS, video_file
from tests.support.servers import FEW_OPTIONS
from tests.support.transformers_side import Transformers
from tpu_mm import LLM, SamplingParams
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.loader.checkpoint import Checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    return lambda family: shutil.copytree(checkpoint_of(family), tmp_path / family)


def checkpoint(folder, **options):
    return Checkpoint.of(load_config({"model": folder, **options}))


@pytest.mark.parametrize("is_old_file", [False, True])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 777.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 777.0}),
        ({"rope_scaling": {"type": "dynamic"}}, {"rope_type": "dynamic", "rope_theta": 777.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 777.0}),
        ({"rope_theta": 5.0}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 5.0}),
    ],
)
def test_rope_is_overridden_under_either_name_whichever_the_file_has(overrides, expected, is_old_file, copy_of):
    folder = copy_of("Qwen3")
    linear = {"rope_type": "linear", "factor": 2.0}
    if is_old_file:
        edit_config(folder, rope_parameters=None, rope_scaling=linear, rope_theta=777.0)
    else:
        edit_config(folder, rope_parameters=linear | {"rope_theta": 777.0})
    rope = checkpoint(folder, hf_overrides=overrides).config.rope_parameters
    assert {name: rope[name] for name in expected} == expected


def test_overrides_give_the_graphs_of_an_edited_file(checkpoint_of, copy_of):
    edited = copy_of("Llava")
    text_config = json.loads((edited / "config.json").read_text())["text_config"]
    edit_config(edited, text_config=text_config | {"max_position_embeddings": 100}, vision_feature_layer=-1)
    overrides = {"text_config": {"max_position_embeddings": 100}, "vision_feature_layer": -1}
    engine_config = EngineConfig(load_config({"model": checkpoint_of("Llava"), "hf_overrides": overrides}))
    assert engine_config.shapes.max_model_len == 100
    assert engine_config.checkpoint.graph_fields() == checkpoint(edited).graph_fields()


def test_the_decoders_fields_are_overridden_in_a_file_that_has_them_at_its_top(checkpoint_of):
    folder = checkpoint_of("Qwen25VL")
    assert "text_config" not in json.loads((folder / "config.json").read_text())
    expected = checkpoint(folder).config.text_config.to_dict() | {"max_position_embeddings": 100}
    for overrides in ({"max_position_embeddings": 100}, {"text_config": {"max_position_embeddings": 100}}):
        assert checkpoint(folder, hf_overrides=overrides).config.text_config.to_dict() == expected


def test_an_override_that_would_do_nothing_is_reported(checkpoint_of, log):
    for name in ("max_position_embeddings", "rope_theta"):
        with pytest.raises(ValueError, match=f'sets {name}, which this model has under "text_config"'):
            checkpoint(checkpoint_of("Llava"), hf_overrides={name: 9})
    checkpoint(checkpoint_of("Llama"), hf_overrides={"max_position_embeddings": 99, "max_positions": 9})
    assert log.messages == ["--hf-overrides sets max_positions, which is not a field of this model's config"]
    with pytest.raises(ValueError, match=r"config\.json, with --hf-overrides, of .*hidden_size"):
        checkpoint(checkpoint_of("Llama"), hf_overrides={"hidden_size": "wide"})
    with pytest.raises(ValueError, match=r"config\.json, with --hf-overrides, of"):
        EngineConfig(load_config({"model": checkpoint_of("Llama"), "hf_overrides": {"rope_theta": "high"}}))


def test_a_multimodal_model_runs_on_text_alone_under_its_decoders_name(checkpoint_of, scripted):
    options = {"language_model_only": True, "hf_overrides": {"architectures": ["Gemma4ForCausalLM"]}}
    llm = LLM(checkpoint_of("Gemma4Moe"), **FEW_OPTIONS, **options)
    assert llm.chat(chat("Hi"), greedy())[0].finished
    assert not llm._engine.engine_config.model_definition.towers
    with pytest.raises(ValueError, match="allows 0"):
        llm.chat(chat(photo("cat"), "Hi"))


@pytest.mark.parametrize(("family", "head"), [("Qwen3", "lm_head"), ("Llama", "embed_tokens")])
def test_a_head_has_the_rows_of_its_tokens(family, head, checkpoint_of):
    plain = checkpoint(checkpoint_of(family))
    rows = weights_in(plain)[f"decoder.{head}.weight"][plain.tokenizer.convert_tokens_to_ids(["y", "a", "n"])]
    overrides = {"architectures": [f"{family}ForSequenceClassification"], "method": "no_post_processing"}
    classifier = checkpoint(checkpoint_of(family), hf_overrides=overrides | {"classifier_from_token": ["y", "a", "n"]})
    np.testing.assert_array_equal(weights_in(classifier)["score.weight"], rows)
    reranker = checkpoint(checkpoint_of(family), hf_overrides=RERANKER | {"architectures": overrides["architectures"]})
    np.testing.assert_array_equal(weights_in(reranker)["score.weight"], rows[:1] - rows[2:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classifier_from_token": ["n", "yes indeed"]}, "'yes indeed', which is not one token"),
        ({"classifier_from_token": ["y"]}, "must have two tokens"),
        ({"classifier_from_token": "ny"}, "must be a list of tokens"),
        ({"is_original_qwen3_reranker": False}, "needs a method"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "name a classifier"),
    ],
)
def test_a_bad_head_is_refused(change, message, checkpoint_of):
    with pytest.raises(ValueError, match=message):
        checkpoint(checkpoint_of("Qwen3"), hf_overrides=RERANKER | change).weight_files()


@pytest.mark.slow
def test_a_reranker_scores_yes_against_no_as_transformers_does(checkpoint_of):
    with few_quick_graphs():
        llm = LLM(checkpoint_of("Qwen3"), **SMALL, runner="pooling", hf_overrides=RERANKER)
    reference = Transformers(checkpoint_of("Qwen3")).model
    no_and_yes = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
    for output in llm.score("Where is the cat?", ["The cat is in the rain.", "Rockets fly."]):
        with torch.no_grad():
            logits = reference(torch.tensor([output.prompt_token_ids])).logits[0, -1, no_and_yes]
        assert output.outputs.score == pytest.approx(logits.softmax(0)[1].item(), abs=1e-4)


@pytest.fixture
def opinionated(copy_of):
    folder = copy_of("Llama")
    settings = {"eos_token_id": [264, 7], "do_sample": False, "top_k": 3, "suppress_tokens": [5], "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_generation_settings_come_from_the_model_from_nowhere_or_from_a_folder(opinionated, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    defaults = {"auto": {"temperature": 0.0, "top_k": 3, "max_tokens": 9}, "vllm": {}, str(tmp_path): {"top_p": 0.5}}
    for choice, expected in defaults.items():
        settings = checkpoint(opinionated, generation_config=choice).generation_config
        assert (settings.defaults, settings.eos_token_ids) == (expected, (264, 7))
        assert bool(settings.biases) == (choice == "auto")


def test_whisper_keeps_its_rules_without_its_settings(checkpoint_of):
    folder = checkpoint_of("Whisper")
    rules = checkpoint(folder).generation_config.transcript_rules
    assert checkpoint(folder, generation_config="vllm").generation_config.transcript_rules == rules


def test_overrides_are_defaults_and_their_length_is_a_limit(opinionated, scripted):
    overrides = {"temperature": 0.5, "top_k": None, "presence_penalty": 1.5, "max_new_tokens": 4}
    llm = LLM(opinionated, **FEW_OPTIONS, override_generation_config=overrides)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, presence_penalty=1.5, max_tokens=4)
    assert [len(llm.generate("Hi", greedy(count))[0].outputs[0].token_ids) for count in (2, 20)] == [2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"override_generation_config": {"temprature": 1}}, "sets temprature, .* did you mean temperature?"),
        ({"override_generation_config": {"top_p": 7}}, "in --override-generation-config, top_p must be"),
        ({"override_generation_config": {"num_beams": 4}}, "with --override-generation-config sets num_beams"),
        ({"generation_config": "/no/such"}, "cannot read --generation-config's file /no/such/generation_config.json"),
    ],
)
def test_a_bad_generation_setting_stops_the_start(options, message, opinionated):
    with pytest.raises(ValueError, match=message):
        checkpoint(opinionated, **options)


def test_the_automatic_length_is_the_longest_that_fits():
    assert shapes(described("v5e-4"), max_model_len="auto").max_model_len == 32768
    length = shapes(V5E, layers=24, max_model_len="auto").max_model_len
    assert length < 32768 and shapes(V5E, layers=24, max_model_len=length).max_model_len == length
    with pytest.raises(ValueError, match="does not fit"):
        shapes(V5E, layers=24, max_model_len=length + 1024)


def test_the_automatic_length_on_a_cpu_is_what_the_cache_holds_or_the_default():
    bytes_a_token = 2 * 4096 * 4
    assert shapes(CPU, layers=1, max_model_len="auto").max_model_len == int(0.9 * 2**30 / bytes_a_token) // 16 * 16
    assert shapes(CPU, layers=4, max_model_len="auto").max_model_len == 8192


@pytest.mark.parametrize(
    ("video", "processor", "num_frames"),
    [
        ({"num_frames": 6}, {}, 6),
        ({"fps": 5}, {}, 10),
        ({"fps": 5, "num_frames": 4}, {}, 4),
        ({"fps": 5, "num_frames": 16}, {}, 10),
        ({"fps": 5}, {"num_frames": 8}, 8),
    ],
)
def test_media_io_kwargs_choose_a_videos_frames(video, processor, num_frames, checkpoint_of, scripted):
    clip = video_file(film("cat", 20, (56, 56))[0], 10, **LOSSLESS)
    llm = LLM(checkpoint_of("Qwen25VL"), **FEW_OPTIONS, media_io_kwargs={"video": video}, mm_processor_kwargs=processor)
    messages = [{"role": "user", "content": [{"type": "video", "video": clip}]}]

    def num_tokens(**options):
        return len(llm.chat(messages, greedy(1), mm_processor_kwargs=options)[0].prompt_token_ids)

    assert num_tokens(num_frames=num_frames - 2) < num_tokens() == num_tokens(num_frames=num_frames)
