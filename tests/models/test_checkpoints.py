"""Checkpoints as they lie on the hub or come from save_pretrained, and broken ones."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import BUILDERS
from tests.support.checkpoints.parts import weights_of
from tpu_mm import LLM
from tpu_mm.models.checkpoint import Checkpoint


@pytest.fixture
def copy_of(checkpoint_of, tmp_path):
    return lambda family: shutil.copytree(checkpoint_of(family), tmp_path / family)


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", [family for family in BUILDERS if family != "Ultravox"])
@pytest.mark.parametrize("original_format", [True, False])
def test_save_pretrained_names_load_like_published_ones(
    family, original_format, checkpoint_of, transformers_of, tmp_path
):
    transformers_of(family).model.save_pretrained(tmp_path, save_original_format=original_format)
    np.testing.assert_equal(weights_of(tmp_path), weights_of(checkpoint_of(family)))


@pytest.mark.parametrize("family", BUILDERS)
def test_every_parameter_knows_its_published_name(family, checkpoint_of):
    checkpoint = Checkpoint(str(checkpoint_of(family)))
    model = checkpoint.family(checkpoint.config)
    stored = {file.prefix + each.name for file in checkpoint.weight_files() for each in file.tensors()}
    assert {model.all_names.published(name) for name, _ in model.named_parameters()} <= stored


def test_glm4vs_first_config_with_the_decoder_at_the_top_is_the_same_model(copy_of, checkpoint_of):
    config = json.loads((path := (folder := copy_of("Glm4v")) / "config.json").read_text())
    path.write_text(json.dumps(config.pop("text_config") | config))
    assert "text_config" not in path.read_text()
    flat, nested = (Checkpoint(str(each)) for each in (folder, checkpoint_of("Glm4v")))
    assert torch.equal(*(each.family(each.config).decoder.variant.rotaries[0].rates for each in (flat, nested)))
    np.testing.assert_equal(weights_of(folder), weights_of(checkpoint_of("Glm4v")))


@pytest.mark.parametrize(
    ("family", "part", "name"),
    [
        ("Idefics3", "vision_config", "idefics3"),
        ("Qwen3VL", "text_config", "qwen3_vl"),
        ("Gemma3", "text_config", "gemma3"),
    ],
)
def test_a_part_may_carry_the_whole_models_type(family, part, name, copy_of, checkpoint_of):
    """As SmolVLM's tower does on the hub."""
    config = json.loads(((folder := copy_of(family)) / "config.json").read_text())
    edit_config(folder, **{part: config[part] | {"model_type": name}})
    np.testing.assert_equal(weights_of(folder), weights_of(checkpoint_of(family)))


def test_ultravoxs_decoder_may_be_beside_it_inside_it_or_partly_replaced(copy_of, checkpoint_of):
    folder, expected = copy_of("Ultravox"), weights_of(checkpoint_of("Ultravox"))
    edit_config(folder, text_model_id="./text")
    np.testing.assert_equal(weights_of(folder), expected)

    edit_tensors(folder, lambda tensors: tensors.update({"language_model.model.norm.weight": torch.ones(96)}))
    np.testing.assert_equal(weights_of(folder), expected | {"decoder.norm.weight": np.ones(96)})

    decoder = {f"language_model.{name}": x for name, x in load_file(folder / "text" / "model.safetensors").items()}
    edit_tensors(folder, lambda tensors: tensors.update(decoder))
    edit_config(folder, text_model_id=None, text_config=json.loads((folder / "text" / "config.json").read_text()))
    shutil.rmtree(folder / "text")
    np.testing.assert_equal(weights_of(folder), expected)


@pytest.mark.parametrize("stored", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_float_type_loads(stored, dtype, copy_of):
    folder, name = copy_of("Llama"), "model.layers.0.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({key: value.to(stored) for key, value in tensors.items()}))
    expected = load_file(folder / "model.safetensors")[name].to(getattr(torch, dtype)).float()
    loaded = weights_of(folder, dtype)["decoder.layers.0.mlp.up_proj.weight"]
    assert loaded.dtype.name == dtype
    np.testing.assert_array_equal(loaded.astype(np.float32), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("Llama", "model.norm.weight"),
        ("Idefics3", "lm_head.weight"),
        ("Idefics3", "model.text_model.layers.1.mlp.up_proj.weight"),
        ("Idefics3", "model.vision_model.encoder.layers.2.self_attn.out_proj.bias"),
        ("Idefics3", "model.connector.modality_projection.proj.weight"),
        ("Qwen2VL", "visual.blocks.1.attn.qkv.weight"),
        ("Qwen2VL", "visual.merger.mlp.2.bias"),
        ("Glm4v", "model.language_model.layers.1.mlp.gate_up_proj.weight"),
        ("Qwen2Audio", "audio_tower.layers.0.fc1.weight"),
    ],
)
def test_missing_tensor_is_named(family, name, copy_of):
    edit_tensors(folder := copy_of(family), lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"lacks tensors that \\w+ needs: {name}$"):
        LLM(folder)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layers.0.adapter.weight": torch.ones(2)}, "does not use: model.layers.0.adapter.weight"),
        ({"model.norm.weight": torch.ones(7)}, r"model.norm.weight has shape \[7\], but config.json implies \[96\]"),
        ({"model.norm.weight": torch.ones(96, dtype=torch.int8)}, "model.norm.weight is I8, not a float type"),
        ({"lm_head.weight": torch.ones(270, 96)}, "lm_head.weight differs"),
    ],
)
def test_wrong_tensor_is_named(tensors, message, copy_of):
    edit_tensors(folder := copy_of("Llama"), lambda stored: stored.update(tensors))
    with pytest.raises(ValueError, match=message):
        LLM(folder)


def test_listed_extras_are_skipped(copy_of, checkpoint_of):
    def add(tensors):
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    edit_tensors(folder := copy_of("Llama"), add)
    np.testing.assert_equal(weights_of(folder), weights_of(checkpoint_of("Llama")))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Llama", {"architectures": ["MllamaForConditionalGeneration"]}, "architecture MllamaForConditionalGeneration"),
        ("Llama", {"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ("Llama", {"hidden_act": "mish"}, "activation mish"),
        ("Llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "rope type proportional"),
        ("Llava", {"vision_config": {"model_type": "dinov2"}}, "tower dinov2"),
        ("PaliGemma", {"text_config": {"model_type": "gemma2", "sliding_window": 16}}, "must fit the window of 16"),
        ("Ultravox", {"audio_latency_block_size": 100}, "audio_latency_block_size set in config.json is not supported"),
        ("Ultravox", {"audio_config": {"model_type": "wav2vec2"}}, "audio tower wav2vec2"),
        ("Ultravox", {"text_model_id": None, "text_config": {"model_type": "gemma2"}}, "Ultravox with gemma2"),
        ("Ultravox", {"text_model_id": "../gone"}, "names another checkpoint, but the model /.*/gone is not a folder"),
        ("Llava", {"text_config": {"model_type": "phi3"}}, "decoder phi3"),
    ],
)
def test_unsupported_model_is_named(family, changes, message, copy_of):
    edit_config(folder := copy_of(family), **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00003.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_missing_or_damaged_file_is_named(name, fault, copy_of):
    path = (folder := copy_of("Llava")) / name
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=name.removesuffix(".index.json")):
        LLM(folder)


@pytest.mark.parametrize(
    ("family", "pattern", "message"),
    [
        ("Llava", "tokenizer*", "cannot read the processor"),
        ("Llava", "*processor_config.json", "cannot read the image processor"),
        ("Llama", "tokenizer.json", "tokenizer"),
    ],
)
def test_missing_tokenizer_or_processor_is_named_before_any_compile(family, pattern, message, copy_of, compiles):
    for path in (folder := copy_of(family)).glob(pattern):
        path.unlink()
    with pytest.raises(ValueError, match=message):
        LLM(folder)
    assert compiles == []


def test_a_quantised_companion_is_refused(copy_of):
    edit_config((folder := copy_of("Ultravox")) / "text", quantization_config={"bits": 4})
    edit_config(folder, text_model_id="./text")
    with pytest.raises(ValueError, match=r"names another checkpoint, but .*text is quantised"):
        Checkpoint(str(folder))


def test_mistrals_own_format_is_refused_with_its_twin(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(ValueError, match="such as mistral-community/pixtral-12b"):
        LLM(tmp_path)


def test_missing_folder_is_named():
    with pytest.raises(ValueError, match="/no/such/model is not a folder"):
        LLM("/no/such/model")
