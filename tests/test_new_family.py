"""Follows docs/new-family.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from precompile.graph import source_digest
from tests.support.asking import flags, run_command
from tests.support.checkpoints.parts import TOWER_NAMES, VISION, save, text_config
from tests.support.fixtures import SMALL
from tpu_mm import LLM
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig

PAGE = (Path(__file__).parents[1] / "docs" / "new-family.md").read_text()
FEW_GRAPHS = SMALL | {"max_num_batched_tokens": 4, "max_num_seqs": 1}


@pytest.fixture(scope="module")
def model(checkpoint_of, tmp_path_factory):
    processor, llava = (each.from_pretrained(checkpoint_of("Llava")) for each in (hf.AutoProcessor, hf.AutoConfig))
    sizes = {name: getattr(llava.vision_config, name) for name in ("image_size", "patch_size")}
    config = hf.VipLlavaConfig(
        vision_config=VISION | sizes,
        text_config=text_config(processor.tokenizer),
        image_token_index=processor.image_token_id,
        vision_feature_layers=[-2, 1, -4],
    )
    folder = tmp_path_factory.mktemp("vip")
    save(folder, hf.VipLlavaForConditionalGeneration, config, processor, TOWER_NAMES)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where the page's package is installed."""
    project = tmp_path_factory.mktemp("project")
    site = tmp_path_factory.mktemp("site")
    for name, text in re.findall(r"^`([\w.]+)`.*\n\n```\w+\n((?s:.*?))```", PAGE, re.MULTILINE):
        (project / name).write_text(text)
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, project], check=True)
    return site


@pytest.mark.slow
def test_the_pages_family_matches_transformers(model, site):
    with pytest.raises(ValueError, match="VipLlavaForConditionalGeneration, which is not supported"):
        LLM(model)
    done = run_command("check", "--json", *flags(FEW_GRAPHS | {"model": model}), PYTHONPATH=str(site))
    assert done.returncode == 0, done.stderr
    assert [case["case"] for case in json.loads(done.stdout)["cases"]] == ["text", "one image", "two images"]


@pytest.mark.slow
def test_an_edit_to_its_source_changes_the_graphs_keys(model, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    engine_config = EngineConfig(load_config({"model": model}))
    before = engine_config.graphs()[0].key
    with (site / "vip_llava.py").open("a") as file:
        file.write("EDITED = True\n")
    source_digest.cache_clear()  # as in a new process
    assert engine_config.graphs()[0].key != before


@pytest.mark.parametrize(
    ("value", "message"),
    [("absent:Family", "cannot load .*No module named 'absent'"), ("json:dumps", "not a subclass")],
)
def test_a_broken_entry_point_is_named_and_costs_other_models_nothing(
    value, message, model, checkpoint_of, tmp_path, monkeypatch
):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "entry_points.txt").write_text(f"[tpu_mm.families]\nVipLlavaForConditionalGeneration = {value}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=message):
        LLM(model)
    assert EngineConfig(load_config({"model": checkpoint_of("Llava")})).graphs()
