"""What is Gemma 4's own: token budgets, long audio, per-layer embeddings, shared caches and its published sizes."""

import json
import shutil

import numpy as np
import pytest

from precompile.compile import lower_graph
from precompile.cost import work_of
from scripts.plan_families import CONFIGS
from tests.support.asking import chat, film, photo, sound
from tests.support.checkpoints.parts import edit_config
from tests.support.media_files import video_file
from tests.support.shallow import few_layers, planned_for
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import CheckpointError
from tpu_mm.inputs.chat import Chat
from tpu_mm.inputs.multimodal import check_processor_options
from tpu_mm.inputs.video import load_video
from tpu_mm.models.registry import family_of

E2B = CONFIGS / "gemma-4-e2b"
SQUARE = photo("cat", (50, 50))


def configured(folder, **options):
    return EngineConfig(load_config({"model": folder, "max_model_len": 2048, **options}))


def embeds_of_units(engine_config, *content):
    prompt = engine_config.preprocessor.prepare(Chat(chat(*content)))
    return [unit.num_embeds for placeholder in prompt.placeholders for unit in placeholder.item.units]


def edit_part(folder, part, **changes):
    fields = json.loads((folder / "config.json").read_text())[part]
    edit_config(folder, **{part: fields | changes})


@pytest.fixture
def copy(checkpoint_of, tmp_path):
    return shutil.copytree(checkpoint_of("Gemma4E"), tmp_path / "model")


@pytest.fixture(scope="module")
def engine_config(checkpoint_of):
    return configured(checkpoint_of("Gemma4E"))


def test_audio_past_thirty_seconds_gets_another_window(engine_config, transformers_of):
    messages = chat(sound(31), "Hi")
    prompt = engine_config.preprocessor.prepare(Chat(messages))
    inputs = transformers_of("Gemma4E").inputs(messages)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    units = prompt.placeholders[0].item.units
    assert [unit.num_embeds for unit in units] == [750, 25]
    for unit, mel in zip(units, inputs["input_features"], strict=True):
        np.testing.assert_array_equal(unit.kwargs["mel"][:-1], mel[: 4 * unit.num_embeds - 1])
    with pytest.raises(ValueError, match=r"audio 1 lasts 90 s, .* --max-model-len \(2048\)"):
        embeds_of_units(engine_config, sound(90))


def test_media_take_a_lower_budget_only_if_the_prompt_would_not_fit(copy):
    file = copy / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"]["max_soft_tokens"] = 280
    settings["video_processor"]["max_soft_tokens"] = 140
    file.write_text(json.dumps(settings))
    engine_config = configured(copy, max_model_len=640)
    assert embeds_of_units(engine_config, *[SQUARE] * 2) == [256] * 2
    assert embeds_of_units(engine_config, *[SQUARE] * 3) == [121] * 3
    assert embeds_of_units(engine_config, *[SQUARE] * 5) == [64] * 5
    assert embeds_of_units(engine_config, film("cat", 3, (50, 50))) == [121] * 3
    assert embeds_of_units(engine_config, film("cat", 4, (50, 50))) == [64] * 4

    check_processor_options(engine_config.mm_processor, {"max_soft_tokens": 140}, ["image"])
    with pytest.raises(ValueError, match="max_soft_tokens may be at most 280 here"):
        check_processor_options(engine_config.mm_processor, {"max_soft_tokens": 560}, ["image"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_soft_tokens": 100}, "max_soft_tokens must be one of 70, 140, 280, 560, 1120"),
        ({"max_soft_tokens": 280}, "compiled for 128; .* raise max_soft_tokens"),
        ({"pooling_kernel_size": 2}, "pooling_kernel_size is 2, and the model takes only 3"),
        ({"size": {"height": 48, "width": 48}}, "does not read size; set max_soft_tokens"),
        ({"do_resize": False}, "each side must be a multiple of 12 pixels"),
    ],
)
def test_options_that_the_tower_cannot_follow_are_refused(options, message, engine_config):
    with pytest.raises(ValueError, match=message):
        list(engine_config.mm_processor.items({"image": [photo("cat", (40, 40))]}, options))


@pytest.mark.parametrize(
    ("num_frames", "options", "expected"),
    [(12, {}, [0, 3, 6, 9]), (3, {}, [0, 1, 2]), (12, {"fps": 1}, [0, 2, 4, 6, 8, 10]), (3, {"fps": 9}, [0, 1, 2])],
)
def test_a_file_gives_the_checkpoints_count_of_frames_or_those_of_a_rate(num_frames, options, expected, engine_config):
    video = load_video(video_file(film("cat", num_frames, (64, 64))[0], 2), "it")
    arguments = engine_config.mm_processor.processors["video"].arguments(video, "it", options)
    assert arguments["videos_kwargs"]["video_metadata"][0].frames_indices == expected


def test_audio_stays_causal_beside_bidirectional_frames(copy):
    edit_part(copy, "text_config", use_bidirectional_attention="vision")
    prompt = configured(copy).preprocessor.prepare(Chat(chat(sound(1), film("cat", 2, (50, 50)))))
    assert [end - start for start, end in prompt.atomic_spans] == [64, 64]


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("text_config", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention set to all"),
        ("text_config", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "intermediate_size in per_layer_config"),
        ("text_config", {"num_kv_shared_layers": 5}, "leaves layer 0 no earlier sliding_attention layer"),
        ("text_config", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input below vocab_size"),
        ("text_config", {"layer_types": ["linear_attention", *["full_attention"] * 4]}, "type linear_attention"),
        ("vision_config", {"num_key_value_heads": 1}, "num_key_value_heads set to 1"),
        ("audio_config", {"attention_context_right": 2}, "attention_context_right set to 2"),
    ],
)
def test_a_config_that_we_do_not_follow_is_refused_by_name(part, changes, message, copy):
    edit_part(copy, part, **changes)
    with pytest.raises(CheckpointError, match=message):
        configured(copy)


def test_the_unified_model_is_refused():
    with pytest.raises(CheckpointError, match=r"takes media with no tower.*; use google/gemma-4-E4B-it"):
        family_of("it", {"architectures": ["Gemma4UnifiedForConditionalGeneration"]})


def test_the_per_layer_table_is_split_and_a_step_does_not_read_it():
    layout = planned_for("v5e-4", E2B).layout
    table_bytes = layout.bytes_per_device("bfloat16", ["decoder.per_layer.table.weight"])
    assert 4 * table_bytes == 2 * 262_144 * 35 * 256
    decoder_bytes = layout.bytes_per_device("bfloat16", [name for name in layout.tensors if name.startswith("decoder")])
    assert layout.bytes_per_token("bfloat16") == decoder_bytes - table_bytes


@pytest.mark.slow
def test_layers_that_share_a_cache_run_one_token_of_each_request(tmp_path, lowering_process):
    def prefill_flops(num_shared):
        folder = few_layers(E2B, tmp_path)
        layer_types = ["sliding_attention", "full_attention"] * (1 + num_shared // 2)
        layers = {"layer_types": layer_types, "num_hidden_layers": len(layer_types), "num_kv_shared_layers": num_shared}
        edit_part(folder, "text_config", **layers)
        engine_config = planned_for("v5e-4", folder)
        graph = next(graph for graph in engine_config.graphs() if graph.name == "decode-2048")
        return work_of(lower_graph(graph, engine_config.target, lowering_process), graph.kernel_work).product_flops

    # On all 2,048 tokens, and not on 128, the two wider layers would more than double it.
    assert 1 < prefill_flops(num_shared=2) / prefill_flops(num_shared=0) < 1.2
