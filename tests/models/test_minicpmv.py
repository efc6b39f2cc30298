"""What MiniCPM-V has beyond the common suite: numbered items, a canvas of positions, and a choice of encoder."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.vision_utils import get_vision_nearest_position_ids

from tests.support.asking import chat, film, greedy, photo
from tests.support.checkpoints.parts import edit_config
from tests.support.fixtures import SMALL, few_quick_graphs
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.multimodal import check_processor_options
from tpu_mm.inputs.video import load_video
from tpu_mm.loader.checkpoint import Checkpoint
from tpu_mm.models.encoder_inputs.slices import TABLE_ROWS

PUBLISHED = Path(__file__).parents[2] / "configs" / "models" / "minicpm-v-4.6"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
both = pytest.mark.parametrize("family", ["MiniCPMV46", "MiniCPMV47"])


def configured(model, **options):
    return EngineConfig(load_config({"model": model, "max_model_len": 2048, **options}))


@pytest.fixture(scope="module")
def engine_config_of(checkpoint_of):
    return cache(lambda family: configured(checkpoint_of(family)))


def prepared(engine_config, text, options=None, **media):
    prompt = {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}
    return engine_config.preprocessor.prepare(prompt)


@both
@pytest.mark.parametrize("options", [{}, {"use_image_id": False}])
def test_items_are_numbered_by_their_place_and_cached_once(family, options, engine_config_of, transformers_of):
    """Videos are counted apart from images, and only by 4.6. The eleventh image has two digits."""
    text = f"{IMAGE}{VIDEO} and {IMAGE * 10}{VIDEO}"
    media = {"image": [photo("cat", (60, 40))] * 11, "video": [film("cat", 1, (60, 40))] * 2}
    prompt = prepared(engine_config_of(family), text, options, **media)
    assert prompt.token_ids == transformers_of(family).from_text(text, **media, **options)["input_ids"][0].tolist()
    assert len({placeholder.item.key for placeholder in prompt.placeholders}) == 2


def test_an_image_that_changes_its_place_is_not_served_its_old_number(llm_of, transformers_of):
    llm, reference = llm_of("MiniCPMV46"), transformers_of("MiniCPMV46")
    cat, rocket = photo("cat", (140, 90)), photo("rocket", (60, 40))
    for messages in chat(cat, rocket, "Hi"), chat(rocket, cat, "Hi"), chat(cat, cat, "Hi"):
        reference.assert_matches(llm.chat(messages, greedy(2))[0], reference.inputs(messages))


@pytest.mark.parametrize(
    "text",
    [
        f"{IMAGE}{IMAGE}{VIDEO}",
        f"A {IMAGE}\n\n{IMAGE}\nb\n{VIDEO}\n",
        f"\n{VIDEO}\n{IMAGE}</slice><image>\nc{IMAGE}\n\nd",
    ],
    ids=["nothing between", "newlines", "typed brackets"],
)
@pytest.mark.parametrize("mode", ["16x", "4x"])
@pytest.mark.parametrize("use_image_id", [True, False])
def test_the_canvas_has_transformers_positions(text, mode, use_image_id, checkpoint_of, transformers_of):
    """The images have 2 x 3 slices and 3 x 1, and each frame has 1 x 2."""
    options = {"downsample_mode": mode, "use_image_id": use_image_id, "images_kwargs": {"max_slice_nums": 6}}
    media = {"image": [photo("cat", (330, 210)), photo("coffee", (90, 300))], "video": [film("cat", 2, (170, 70))]}
    prompt = prepared(configured(checkpoint_of("MiniCPMV47"), mm_processor_kwargs=options), text, **media)

    reference = transformers_of("MiniCPMV47")
    inputs = reference.from_text(text, **media, **options)
    assert len(inputs["target_sizes"]) == 7 + 4 and len(inputs["target_sizes_videos"]) == 2 * 3
    expected, _ = reference.model.model.get_rope_index(**inputs, downsample_mode=mode)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()
    np.testing.assert_array_equal(prompt.positions, expected[:, 0])


def test_a_newline_generated_after_an_image_is_no_prefix_for_one_that_is_typed(llm_of, transformers_of):
    """A typed one lies on the image's canvas, and a generated one after it."""
    llm, reference, image = llm_of("MiniCPMV47"), transformers_of("MiniCPMV47"), photo("cat", (60, 40))
    (newline,) = llm.get_tokenizer().encode("\n")
    media = {"multi_modal_data": {"image": image}}
    llm.generate({"prompt": IMAGE} | media, greedy(40, allowed_token_ids=[newline]))
    text = IMAGE + "\n" * 40 + "Hi"
    llm.generate({"prompt": text} | media, greedy(1))  # a hit needs the recurrent state that this saves
    (output,) = llm.generate({"prompt": text} | media, greedy(2))
    assert output.num_cached_tokens
    reference.assert_matches(output, reference.from_text(text, image=[image]))


def test_the_position_tables_rows_are_rounded_as_in_float32(engine_config_of):
    (item,) = engine_config_of("MiniCPMV46").mm_processor.items({"image": [photo("coffee", (90, 200))]})
    rows = np.unique(item.units[0].kwargs[TABLE_ROWS] // 40)
    theirs = get_vision_nearest_position_ids(torch.tensor([[20, 1]]), 40) // 40
    assert rows.tolist() == theirs.tolist() != list(range(0, 40, 2))


@pytest.mark.slow
@pytest.mark.families
def test_4x_skips_the_towers_merger(checkpoint_of, transformers_of):
    options = {"downsample_mode": "4x"}
    with few_quick_graphs():
        llm = LLM(checkpoint_of("MiniCPMV47"), **SMALL, mm_processor_kwargs=options)
    reference = transformers_of("MiniCPMV47")
    chats = [chat(photo("coffee", (90, 200)), "Hi"), chat(film("cat", 2, (60, 40)), photo("cat", (50, 50)), "Hi")]
    for output, messages in zip(llm.chat(chats, greedy()), chats, strict=True):
        reference.assert_matches(output, {**reference.inputs(messages, **options), **options})


def test_4x_is_another_encoder(engine_config_of, checkpoint_of):
    usual = engine_config_of("MiniCPMV46")
    detailed = configured(checkpoint_of("MiniCPMV46"), mm_processor_kwargs={"downsample_mode": "4x"})
    assert usual.checkpoint.graph_fields() != detailed.checkpoint.graph_fields()
    for engine_config, other in (usual, "4x"), (detailed, "16x"):
        with pytest.raises(ValueError, match=r"downsample_mode is .* set it at start"):
            prepared(engine_config, IMAGE, {"downsample_mode": other}, image=photo("cat"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"downsample_mode": "8x"}, "downsample_mode must be 16x or 4x"),
        ({"images_kwargs": {"downsample_mode": "4x"}}, "at the top of --mm-processor-kwargs"),
        ({"stack_frames": 3}, "stack_frames is not supported"),
        ({"patch_size": 4}, "patch_size must be the tower's, 8"),
        ({"size": {"longest_edge": 64}}, "ignores size; use scale_resolution"),
        ({"max_slice_nums": 0}, "max_slice_nums must be a whole number above 0"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(options, message, checkpoint_of):
    with pytest.raises(ValueError, match=message):
        configured(checkpoint_of("MiniCPMV46"), mm_processor_kwargs=options)


def test_a_client_may_ask_for_less_and_not_for_more(engine_config_of):
    mm_processor = engine_config_of("MiniCPMV46").mm_processor
    less = {"max_slice_nums": 1, "scale_resolution": 64, "use_image_id": False, "max_num_frames": 4}
    check_processor_options(mm_processor, less, ["image", "video"])
    for name in ("max_slice_nums", "scale_resolution"):
        with pytest.raises(ValueError, match=f"{name} may be at most"):
            check_processor_options(mm_processor, {name: 1000}, ["image"])


@pytest.mark.parametrize(
    "fields",
    [
        {"merger_times": 2},
        {"merge_kernel_size": [1, 4]},
        {"insert_layer_id": 3},
        {"downsample_mode": "8x"},
        {"drop_vision_last_layer": True},
        {"newline_id": None},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_config_that_cannot_be_followed_is_refused(fields, checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("MiniCPMV47"), tmp_path / "model")
    edit_config(folder, **fields)
    checkpoint = Checkpoint(str(folder))
    with pytest.raises(ValueError, match=next(iter(fields))):
        checkpoint.family(checkpoint.config)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 10, 20, 30]),
        ({"fps": 2}, [0, 5, 10, 15, 20, 25, 30, 35]),
        ({"fps": 0.5}, [0, 20]),
        ({"fps": 50}, list(range(40))),
        ({"max_num_frames": 2}, [0, 39]),
    ],
)
def test_a_frame_is_taken_each_second_unless_the_options_say_otherwise(options, expected, engine_config_of):
    processor = engine_config_of("MiniCPMV46").mm_processor.processors["video"]
    frames, _ = film("cat", 40, (16, 16))
    video = load_video((frames, {"fps": 10, "do_sample_frames": True}), "it")
    (metadata,) = processor.arguments(video, "it", options)["videos_kwargs"]["video_metadata"]
    assert metadata.frames_indices == expected


def test_a_long_video_loses_frames_by_what_their_slices_take(engine_config_of):
    frames, _ = film("cat", 100, (160, 120))
    video = frames, {"fps": 1, "do_sample_frames": True}
    for options in {}, {"max_slice_nums": 1}:
        prompt = prepared(engine_config_of("MiniCPMV46"), VIDEO, options, video=video)
        assert 0.4 * 2048 < len(prompt.token_ids) < 0.6 * 2048


@pytest.mark.parametrize(("mode", "bucket"), [("16x", 80), ("4x", 288)])
def test_the_published_bucket_holds_a_crop_of_any_shape_up_to_a_slivers(mode, bucket):
    processor = configured(PUBLISHED, mm_processor_kwargs={"downsample_mode": mode}).mm_processor.processors["image"]
    sizes = []
    for long_side in range(1000, 16001, 7):
        for size in (1000, long_side), (long_side, 1000):
            height, width = processor.hf_preprocessor.find_best_resize(size, 448, 14, mode)
            sizes.append(height * width // (14 * processor.layout.merge_size) ** 2)
    assert bucket - 16 < max(sizes) <= bucket == processor.largest_bucket
