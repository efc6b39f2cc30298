"""DeepSeek-OCR 2's two sizes of input, its options, and its prompt where the checkpoint has no chat template."""

import json
import shutil

import pytest

from tests.support.asking import chat, greedy, limited, photo
from tests.support.checkpoints.deepseek import TILE, VIEW
from tests.support.checkpoints.parts import edit_config
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import CheckpointError, RequestError
from tpu_mm.inputs.chat import Chat

FAMILY = "DeepseekOcr2"
TWO_TILES = chat(photo("cat", (400, 200)), "Hi")
TILE_SIZE = {"height": TILE, "width": TILE}


@pytest.fixture
def folder(checkpoint_of, tmp_path):
    return shutil.copytree(checkpoint_of(FAMILY), tmp_path / "model")


def configured(folder):
    return EngineConfig(load_config({"model": folder}))


@pytest.mark.families
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reference_options", "sides"),
    [
        ({}, {}, [TILE, TILE, VIEW]),
        ({"size": TILE_SIZE}, {}, [TILE] * 3),
        ({"crop_to_patches": False}, {"size": TILE_SIZE}, [TILE]),
    ],
    ids=["tiles", "small view", "no tiles"],
)
def test_each_square_is_encoded_at_its_own_size(options, reference_options, sides, llm_of, transformers_of):
    llm = llm_of(FAMILY)
    reference = transformers_of(FAMILY)
    with limited(llm) as steps:
        (output,) = llm.chat(TWO_TILES, greedy(2), mm_processor_kwargs=options)
    assert [each.unit.kwargs["pixel_values"].shape[-1] for step in steps for each in step.encoder_inputs] == sides
    reference.assert_matches(output, reference.inputs(TWO_TILES, **options, **reference_options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_size": 208}, f"compiled for a tile_size of {TILE}"),
        ({"size": {"height": 208, "width": 208}}, "compiled for a size of"),
        ({"crop_to_patches": False, "size": {"height": VIEW, "width": VIEW}}, "without crop_to_patches, size must be"),
    ],
)
def test_a_size_that_has_no_queries_is_refused(options, message, checkpoint_of):
    with pytest.raises(RequestError, match=message):
        list(configured(checkpoint_of(FAMILY)).mm_processor.items({"image": [photo("cat")]}, options))


def test_without_a_template_a_chat_is_the_published_prompt(folder, transformers_of):
    (folder / "chat_template.jinja").unlink()
    image = photo("cat", (60, 40))
    prompt = configured(folder).preprocessor.prepare(Chat(chat(image, "Free OCR.")))
    assert prompt.token_ids == transformers_of(FAMILY).from_text("<image>\nFree OCR.", [image])["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("text_config.topk_method", "group_limited_greedy"),
        ("text_config.mlp_layer_types", None),
        ("vision_config.sam_config.use_rel_pos", False),
        ("vision_config.sam_config.image_size", 128),
        ("vision_config.encoder_config.use_sliding_window", True),
    ],
)
def test_a_value_that_is_not_honoured_is_refused(path, value, folder):
    *parents, name = path.split(".")
    config = section = json.loads((folder / "config.json").read_text())
    for parent in parents:
        section = section[parent]
    section[name] = value
    edit_config(folder, **config)
    with pytest.raises(CheckpointError, match=name):
        configured(folder)
