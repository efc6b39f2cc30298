"""Images and frames keep the size that their processor publishes, as far as the context allows. Nothing is compiled."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from PIL import Image

from tests.support.asking import chat, photo
from tests.support.checkpoints import MODALITIES
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.chat import Chat

PUBLISHED = {  # the hub's longest_edge for images, and for video
    "Qwen2VL": (12845056, 12845056),
    "Qwen25VL": (12845056, 12845056),
    "Qwen3VL": (16777216, 25165824),
    "Glm4v": (9633792, 47040000),
    "Pixtral": (1024, None),
}
A4 = 2480, 3508  # at 300 dots an inch
native = pytest.mark.parametrize("family", PUBLISHED)
watchers = pytest.mark.parametrize("family", [family for family in PUBLISHED if PUBLISHED[family][1]])


@pytest.fixture(scope="module")
def engine_config_of(checkpoint_of, tmp_path_factory):
    """A tiny model with the hub's sizes, and as many positions as those need."""

    @cache
    def folder_of(family):
        folder = shutil.copytree(checkpoint_of(family), tmp_path_factory.mktemp("published") / family)
        config, settings = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("config", "processor_config")
        )
        config.get("text_config", config)["max_position_embeddings"] = 32768
        for processor, edge in zip(("image_processor", "video_processor"), PUBLISHED[family]):
            if edge:
                settings[processor]["size"]["longest_edge"] = edge
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "processor_config.json").write_text(json.dumps(settings))
        return folder

    return lambda family, **options: EngineConfig(load_config({"model": folder_of(family), **options}))


def blank(width, height):
    return Image.new("RGB", (width, height), "white")


def clip(frames, width, height):
    return np.zeros((frames, height, width, 3), np.uint8), {"fps": 2}


def prepared(engine_config, *content, **options):
    return engine_config.preprocessor.prepare(Chat(chat(*content), mm_processor_kwargs=options))


def num_embeds(prompt):
    return [placeholder.item.num_embeds for placeholder in prompt.placeholders]


def transformers_ids(engine_config, image):
    processor, messages = engine_config.checkpoint.processor, chat(image, "Hi")
    (token_ids,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    return list(map(int, token_ids))


@pytest.mark.parametrize(
    ("family", "expected"), [("Qwen25VL", 125 * 89), ("Qwen3VL", 110 * 78), ("Glm4v", 93 * 65), ("Pixtral", 64 * 46)]
)
def test_an_a4_scan_has_its_published_size_by_default(family, expected, engine_config_of):
    engine_config = engine_config_of(family)
    prompt = prepared(engine_config, blank(*A4), "Hi")
    assert num_embeds(prompt) == [expected] and prompt.token_ids == transformers_ids(engine_config, blank(*A4))
    engine_config.limits.check(prompt, 1000)


@pytest.mark.parametrize("family", [family for family in MODALITIES if "image" in MODALITIES[family]])
def test_no_family_gives_its_processor_a_size_of_our_own(family, checkpoint_of):
    engine_config = EngineConfig(load_config({"model": checkpoint_of(family), "max_model_len": 64}))
    processor = engine_config.mm_processor.processors["image"]
    for name, value in processor.options({}).items():
        published = getattr(processor.hf_preprocessor, name)
        assert value == (dict(published) if name == "size" else published)


@native
@pytest.mark.parametrize("size", [(700, 500), (1000, 130)])
def test_an_image_is_scaled_only_once_the_prompt_does_not_fit(family, size, engine_config_of):
    whole = transformers_ids(engine_config_of(family), blank(*size))
    assert prepared(engine_config_of(family, max_model_len=len(whole) + 1), blank(*size), "Hi").token_ids == whole
    scaled = prepared(engine_config_of(family, max_model_len=len(whole)), blank(*size), "Hi").token_ids
    assert 0.6 * len(whole) < len(scaled) <= len(whole) - len(whole) // 8


@native
def test_only_the_large_images_give_way_to_each_other_and_to_the_text(family, engine_config_of):
    engine_config, small = engine_config_of(family, max_model_len=2048), photo("cat", (160, 120))
    prompt = prepared(engine_config, blank(1600, 1200), small, blank(1600, 1200), "a" * 600)
    first, second, third = (placeholder.item for placeholder in prompt.placeholders)
    assert 1500 < len(prompt.token_ids) <= 2048 - 256 and first.num_embeds == third.num_embeds
    assert second.key == prepared(engine_config, small).placeholders[0].item.key


@native
def test_scaled_ids_can_be_given_again(family, engine_config_of):
    engine_config, image = engine_config_of(family, max_model_len=1024), blank(1600, 1200)
    for words in range(1, 66, 8):
        token_ids = prepared(engine_config, image, "a" * words).token_ids
        again = engine_config.preprocessor.prepare(
            {"prompt_token_ids": token_ids, "multi_modal_data": {"image": image}}
        )
        assert again.token_ids == token_ids


@native
def test_a_sliver_is_scaled_too(family, engine_config_of):
    assert len(prepared(engine_config_of(family, max_model_len=200), blank(5000, 2)).token_ids) < 200


@pytest.mark.parametrize(("max_pixels", "bucket", "length"), [(1280 * 28 * 28, 1280, 8192), (10**9, 18432, 18432)])
def test_the_default_length_follows_the_users_size_up_to_the_published(max_pixels, bucket, length, engine_config_of):
    shapes = engine_config_of("Qwen25VL", mm_processor_kwargs={"max_pixels": max_pixels}).shapes
    assert (shapes.encoder_buckets["image"][-1], shapes.max_model_len) == (bucket, length)


def test_a_size_that_the_user_set_is_kept_or_refused(engine_config_of):
    engine_config, options = engine_config_of("Qwen25VL", max_model_len=1024), {"max_pixels": 600 * 28 * 28}
    assert num_embeds(prepared(engine_config, blank(1200, 800), **options)) == [600]
    with pytest.raises(ValueError, match="the prompt is too long"):
        prepared(engine_config, blank(1200, 800), blank(1200, 800), **options)


@pytest.mark.parametrize(
    "options", [{"encoder_cache_size": 512}, {"disable_chunked_mm_input": True, "max_num_batched_tokens": 512}]
)
def test_an_image_fits_the_encoder_cache_or_the_step_that_the_user_set(options, engine_config_of):
    engine_config = engine_config_of("Qwen25VL", **options)
    prompt = prepared(engine_config, blank(1200, 800))
    assert 450 < num_embeds(prompt)[0] <= 512
    engine_config.limits.check(prompt, 1)


@watchers
def test_frames_have_their_published_size_by_default(family, engine_config_of):
    engine_config, (frames, known) = engine_config_of(family), clip(4, 1920, 1080)
    theirs = engine_config.checkpoint.processor.video_processor(videos=[frames], do_sample_frames=False)
    assert num_embeds(prepared(engine_config, (frames, known))) == [int(theirs["video_grid_thw"].prod()) // 4]


@watchers
def test_videos_and_images_share_the_context(family, engine_config_of):
    engine_config, large, small = engine_config_of(family, max_model_len=2048), clip(4, 1280, 720), clip(2, 112, 112)
    for media in [large], [large, large], [large, blank(1600, 1200)], [small, large], [small, blank(1600, 1200)]:
        assert 1400 < len(prepared(engine_config, *media, "a" * 200).token_ids) < 2048 - 200
