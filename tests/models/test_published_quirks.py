"""Checkpoints whose own files, or whose defaults in transformers, would make another model than the published one."""

import json
import shutil

import numpy as np
import pytest
from transformers.models.auto import tokenization_auto

from tests.support.asking import film, photo
from tests.support.checkpoints.parts import edit_config
from tests.support.fixtures import SMALL
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.errors import CheckpointError
from tpu_mm.inputs.video import load_video
from tpu_mm.loader.checkpoint import Checkpoint


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    return lambda family: shutil.copytree(checkpoint_of(family), tmp_path / family)


def model_of(folder):
    checkpoint = Checkpoint(str(folder))
    return checkpoint.family(checkpoint.config)


def test_internvls_frames_take_the_images_size_mean_and_deviation(copy_of):
    """InternVL3.5's video config has 384 pixels and CLIP's statistics, and its tower takes 448 and ImageNet's."""
    file = copy_of("InternVL") / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["image_processor"] |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    settings["video_processor"]["size"] = {"height": 24, "width": 24}
    file.write_text(json.dumps(settings))
    media = EngineConfig(load_config({"model": file.parent, **SMALL})).mm_processor

    image = photo("cat", (90, 60))
    frame, tile = media.items({"video": [[image]], "image": [image]}, {"crop_to_patches": False})
    assert frame.modality == "video"
    np.testing.assert_equal(frame.units[0].kwargs, tile.units[0].kwargs)


def test_glm_ocr_takes_frames_at_the_rate_that_is_asked_for(checkpoint_of):
    """Its processor would take 6 a second."""
    media = EngineConfig(load_config({"model": checkpoint_of("GlmOcr"), **SMALL})).mm_processor
    frames, metadata = film("cat", 20, (56, 56), fps=10)
    video = load_video((frames, metadata | {"do_sample_frames": True}), "it")
    (chosen,) = media.processors["video"].arguments(video, "it", {"fps": 2})["videos"]
    np.testing.assert_array_equal(chosen, frames[::5])


def test_paddleocr_plans_for_its_own_head_without_the_weights(copy_of):
    folder = copy_of("PaddleOCRVL")
    (folder / "model.safetensors").unlink()
    assert model_of(folder).decoder.lm_head


@pytest.mark.parametrize("family", ["Mistral3", "Ministral3"])
def test_mistrals_tokenizer_does_not_depend_on_mistral_common(family, checkpoint_of, monkeypatch):
    """As if that package were installed, and the checkpoint had its tekken.json."""

    def use_mistral_format(name, mistral_format=None, **_):
        return mistral_format is not False

    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", use_mistral_format)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, family.lower(), "MistralCommonBackend")
    assert Checkpoint(str(checkpoint_of(family))).tokenizer.backend_tokenizer.token_to_id("the")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Mistral3", {"vision_feature_layer": [-1, -2]}, "vision_feature_layer must be a number"),
        ("Mistral3", {"vision_config": {"model_type": "siglip_vision_model"}}, "the tower siglip_vision_model"),
        ("Ministral3", {"rope_parameters": {"rope_type": "default"}}, "needs llama_4_scaling_beta"),
    ],
)
def test_a_value_that_is_not_honoured_is_refused(family, changes, message, copy_of):
    folder = copy_of(family)
    edit_config(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        model_of(folder)
