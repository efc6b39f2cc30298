"""Pixels travel as uint8, and the encode graph makes of them exactly what transformers would have."""

import copy
import json
import math
import pickle
import shutil
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from precompile.graph import key_of
from tests.support.asking import film, greedy, photo
from tests.support.checkpoints import MODALITIES
from tests.support.fixtures import SMALL
from tests.support.tiers import slow_unless
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.inputs.base import ModalityProcessor
from tpu_mm.models.encoder_inputs.pixels import NORMALISATION
from tpu_mm.request import MultiModalItem
from tpu_mm.runner.graphs import tower_kwargs

CONFIGS = Path(__file__).parents[2] / "configs" / "models"
PUBLISHED = sorted(
    file.parent.name
    for file in CONFIGS.glob("*/preprocessor_config.json")
    if "image_processor_type" in file.read_text()
)
SEERS = [family for family, modalities in MODALITIES.items() if "image" in modalities]
SEEN = [(family, modality) for family in SEERS for modality in MODALITIES[family] if modality != "audio"]
QUICK = [  # each order of channels, in both modalities and both of transformers' backends
    *((family, "image") for family in ("Idefics3", "LlavaNext", "Pixtral", "Molmo2", "Fuyu")),
    *((family, "video") for family in ("LlavaOnevision", "Qwen25VL")),
]
SOURCES = {
    "image": [photo("cat", (131, 77)), photo("coffee", (23, 95))],
    "video": [film("cat", 3, (67, 45)), film("rocket", 1, (33, 59))],
}
UNEVEN = {"image_mean": [0.1, 0.45, 0.8], "image_std": [0.21, 0.33, 0.47]}  # these tell the channels apart
OPTIONS = [
    UNEVEN,
    UNEVEN | {"do_rescale": False},
    {"image_mean": 0.3, "image_std": 0.7, "rescale_factor": 0.0078},
    {"do_normalize": False},
    {"do_normalize": False, "do_rescale": False},
]
FAMILY_OPTIONS = {
    "Idefics3": {"do_image_splitting": False},
    "InternVL": {"crop_to_patches": False},
    "Gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16},
}


def configured(model, **options):
    return EngineConfig(load_config({"model": model, "mm_processor_cache_gb": 0, **SMALL, **options}))


@pytest.fixture(scope="module")
def engine_config_of(checkpoint_of):
    return cache(lambda family: configured(checkpoint_of(family)))


def edited(folder, copy_to, edit):
    """A copy of a checkpoint, after `edit` has changed its processor's settings."""
    file = shutil.copytree(folder, copy_to) / "processor_config.json"
    settings = json.loads(file.read_text())
    edit(settings)
    file.write_text(json.dumps(settings))
    return copy_to


def assert_exact(processor, make_items):
    """`make_items` takes a processor. All their units go in one batch, with a row of padding at its end."""
    in_floats = copy.copy(processor)
    in_floats.inputs = processor.layout
    name = processor.layout.pixels_kwarg
    expected = np.concatenate([unit.kwargs[name] for item in make_items(in_floats) for unit in item.units])
    units = [unit for item in make_items(processor) for unit in item.units]
    kwargs = {}
    for field in (name, NORMALISATION):
        arrays = [unit.kwargs[field] for unit in units]
        kwargs[field] = np.concatenate([*arrays, np.zeros_like(arrays[0][:1])])
    assert kwargs[name].dtype == np.uint8

    for_tower = jax.jit(partial(tower_kwargs, processor.inputs))(kwargs)
    assert list(for_tower) == [name]
    pixels = np.asarray(for_tower[name])
    np.testing.assert_array_equal(pixels[:-1], expected.astype(np.float32), strict=True)
    assert not pixels[-1].any()


def items_of(processor, options=({},)):
    sources = SOURCES[processor.modality]
    items = [processor.make_item(source, "it", {}) for source in sources[1:]]
    return items + [processor.make_item(sources[0], "it", each) for each in options]


@pytest.mark.parametrize("family", SEERS)
def test_every_familys_images_and_frames_are_uint8(family, engine_config_of):
    engine_config = engine_config_of(family)
    for modality, processor in engine_config.mm_processor.processors.items():
        if modality == "audio":
            continue
        assert processor.graphs in engine_config.shapes.uint8_encoders
        for unit in processor.make_item(SOURCES[modality][0], "it", {}).units:
            pixels = unit.kwargs[processor.layout.pixels_kwarg]
            assert pixels.dtype == np.uint8
            assert pixels.base is None and unit.kwargs[NORMALISATION].base is None
            assert pickle.loads(pickle.dumps(unit)).kwargs.keys() == unit.kwargs.keys()


@pytest.mark.parametrize(("family", "modality"), slow_unless(QUICK, SEEN))
def test_the_device_gives_transformers_values(family, modality, engine_config_of):
    options = [{}, *OPTIONS]
    if modality == "video" and family.startswith("MiniCPMV"):  # transformers fails if its frames stay uint8
        options.remove({"do_normalize": False, "do_rescale": False})
    if modality == "image" and family in FAMILY_OPTIONS:
        options.append(FAMILY_OPTIONS[family])
    assert_exact(engine_config_of(family).mm_processor.processors[modality], partial(items_of, options=options))


@pytest.mark.parametrize("family", ["Llava", "Chameleon"], ids=["torchvision", "Pillow"])
def test_so_it_does_for_every_level_in_both_backends(family, engine_config_of):
    processor = engine_config_of(family).mm_processor.processors["image"]
    _, side, _ = processor.layout.tile_shape
    levels = np.resize(np.arange(256, dtype=np.uint8), (math.ceil(256 / side**2), side, side))
    images = levels[..., None].repeat(3, axis=-1)
    options = [UNEVEN | {"rescale_factor": factor} for factor in (1 / 255, 1 / 127.5, 0.0078, 0.00392, 1 / 256)]
    assert_exact(processor, lambda each: [each.make_item(image, "it", one) for image in images for one in options])


def test_so_it_does_for_an_image_that_is_padded_beside_another(engine_config_of):
    processor = engine_config_of("LlavaOnevision").mm_processor.processors["image"]
    assert_exact(processor, lambda each: [each.make_item(SOURCES["image"][0], "it", UNEVEN, is_only_image=False)])


def test_so_it_does_for_llavas_processor_that_pads_with_the_mean(checkpoint_of, tmp_path):
    changes = {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    folder = edited(checkpoint_of("Llava"), tmp_path / "model", lambda each: each["image_processor"].update(changes))
    assert_exact(configured(folder).mm_processor.processors["image"], partial(items_of, options=[{}, UNEVEN]))


def test_so_it_does_for_settings_in_the_tokenizers_file(checkpoint_of, tmp_path):
    file = shutil.copytree(checkpoint_of("Llava"), tmp_path / "model") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | UNEVEN))
    assert_exact(configured(file.parent).mm_processor.processors["image"], items_of)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_so_it_does_for_the_published_processors(name, monkeypatch):
    """These folders have no tokenizer, so only the processor's part for the modality runs."""

    def process(processor, name, key, num_placeholders=1, **hf_kwargs):
        part = processor.hf_preprocessor
        media = hf_kwargs.get("videos") or [hf_kwargs["image"]]
        output = part(media, return_tensors="pt", **hf_kwargs[processor.options_keyword])
        if "images" in output:  # Fuyu's whole processor cuts the patches
            output["pixel_values"] = part.patchify_image(output["images"][0])[0]
        if "pixel_values" not in output:  # InternVL's whole processor gives frames under that name
            output["pixel_values"] = output["pixel_values_videos"]
        units = processor.layout.split({field: np.asarray(value) for field, value in output.items()})
        return MultiModalItem(processor.modality, key, tuple(units), np.zeros(0), np.zeros(0), processor.graphs)

    monkeypatch.setattr("tpu_mm.runner.shape_planner._check_host_memory", lambda *arguments: None)
    engine_config = configured(CONFIGS / name, max_model_len=None, max_num_batched_tokens=None)
    engine_config.checkpoint.processor = SimpleNamespace(tokenizer=SimpleNamespace(init_kwargs={}))
    monkeypatch.setattr(ModalityProcessor, "_process", process)
    monkeypatch.setattr(ModalityProcessor, "_check_item", lambda *arguments: None)
    for processor in engine_config.mm_processor.processors.values():
        assert_exact(processor, items_of)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_std": [1.0, 0.0, 1.0]}, "not finite"),
        ({"image_mean": float("nan")}, "not finite"),
        ({"do_normalize": False, "rescale_factor": 1e38}, "not finite"),
        ({"rescale_factor": 0.0}, "refused image 1"),
        ({"image_mean": [0.5, 0.5]}, "image_mean must be a number, or one for each of 3 channels"),
        ({"image_std": None}, "image_std must be a number"),
        ({"do_normalize": "false"}, "do_normalize must be true or false"),
        ({"do_pad": True, "pad_size": 64}, "set do_pad and pad_size in --mm-processor-kwargs"),
    ],
)
def test_options_that_the_device_cannot_follow_are_refused(options, message, engine_config_of):
    with pytest.raises(ValueError, match=message):
        list(engine_config_of("Llava").mm_processor.items({"image": SOURCES["image"]}, options))


@pytest.mark.parametrize("family", ["Idefics3", "Llava"])
def test_requests_in_one_batch_have_their_own_normalisation(family, llm_of, transformers_of, compiles):
    llm = llm_of(family)
    compiles.clear()
    image = SOURCES["image"][0]
    text = "<image> What is it?"
    options = [{}, UNEVEN, {"do_normalize": False}]
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}, "mm_processor_kwargs": each} for each in options]
    outputs = llm.generate(prompts, greedy(4))
    assert not compiles
    reference = transformers_of(family)
    for output, each in zip(outputs, options, strict=True):
        reference.assert_matches(output, reference.from_text(text, image=[image], **each))


def pixels_of(engine_config):
    (item,) = engine_config.mm_processor.items({"image": SOURCES["image"][:1]})
    assert list(item.units[0].kwargs) == ["pixel_values"]
    return item.units[0].kwargs["pixel_values"]


def test_padding_after_normalising_keeps_float32_and_changes_the_encoders_keys(engine_config_of, checkpoint_of):
    usual = engine_config_of("Llava")
    _, side, _ = usual.model.encoders["image"].tile_shape
    options = {"crop_size": side - 2, "do_pad": True, "pad_size": side}
    padded = configured(checkpoint_of("Llava"), mm_processor_kwargs=options)
    pixels = pixels_of(padded)
    assert pixels.dtype == np.float32
    assert not pixels[..., -2:].any()
    for one, other in zip(usual.graphs(), padded.graphs(), strict=True):
        is_same = key_of(one, usual.target) == key_of(other, padded.target)
        assert is_same != one.name.startswith("encode-image")


def test_a_family_from_another_package_keeps_float32(checkpoint_of, engine_config_of, monkeypatch):
    family = type("Added", (engine_config_of("Llava").checkpoint.family,), {})
    monkeypatch.setattr("tpu_mm.loader.checkpoint.family_of", lambda *arguments: family)
    assert pixels_of(configured(checkpoint_of("Llava"))).dtype == np.float32


def test_an_unknown_processor_keeps_float32_in_graphs_of_its_own(checkpoint_of, tmp_path):
    changes = {"image_processor_type": "DeiTImageProcessor", "do_center_crop": False}
    folder = edited(checkpoint_of("InternVL"), tmp_path / "model", lambda each: each["image_processor"].update(changes))
    shapes = configured(folder).shapes
    assert {"image", "video"} <= shapes.encoder_buckets.keys()
    assert shapes.uint8_encoders == {"video"}
