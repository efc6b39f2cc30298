"""A job that needs a package which is not installed says in one sentence what to install."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from precompile.extras import PACKAGES
from tests.support.asking import flags
from tests.support.chips import on_tpu_vm
from tests.support.fixtures import SMALL
from tests.support.without_libtpu import MISSING
from tpu_mm import LLM
from tpu_mm.cli.main import run

ROOT = Path(__file__).parents[2]


def advice(extra):
    return f"needs {PACKAGES[extra]}: run pip install 'tpu-mm[{extra}]', or scripts/setup {extra} in a checkout"


@pytest.fixture
def no_extras(monkeypatch):
    def version(package, real=metadata.version):
        return real("no-such-package" if package in PACKAGES.values() else package)

    monkeypatch.setattr(metadata, "version", version)


def test_the_main_install_has_none_of_them_and_setup_knows_each():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() == {*PACKAGES, "dev"}
    assert not [each for each in project["dependencies"] if "[" in each or each.startswith(tuple(PACKAGES.values()))]
    done = subprocess.run([ROOT / "scripts/setup", "gpu"], capture_output=True, text=True)
    assert done.returncode == 2
    assert set(re.findall(r"\w+", done.stderr.partition("the extras are")[2])) == {*PACKAGES, "dev", "and"}


@pytest.mark.parametrize(
    ("words", "extra"),
    [
        (["precompile", "--target=v5e-4"], "tpu"),
        (["generate", "--config=gs://bucket/serve.yaml", "Hi"], "gcs"),
        (["generate", "--model=gs://bucket/model", "Hi"], "gcs"),
        (["batch", "-i", "gs://bucket/in.jsonl", "-o", "out.jsonl"], "gcs"),
        (["batch", "-i", "in.jsonl", "-o", "out.jsonl", "--replicas=2"], "ray"),
        (["bench", "--output=report"], "bench"),
    ],
)
def test_a_command_names_the_extra_before_it_does_any_work(words, extra, no_extras, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(words) == 1
    out, err = capsys.readouterr()
    assert re.fullmatch(f"tpu-mm: error: .* {re.escape(advice(extra))}\n", err)
    assert (out, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(("chips", "platforms"), [(4, ""), (4, "tpu,cpu"), (0, "tpu")])
def test_a_tpu_without_libtpu_is_never_left_for_the_cpu(chips, platforms, no_extras, monkeypatch):
    monkeypatch.setattr("precompile.target.tpu_chips", lambda: chips)
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    with pytest.raises(RuntimeError, match=re.escape(advice("tpu"))):
        LLM("/no/such/model")


@pytest.mark.slow
@pytest.mark.skipif(not MISSING, reason="libtpu is installed")
def test_a_tpu_vm_asks_for_libtpu_and_compiles_on_its_cpu_only_when_told_to(checkpoint_of, tmp_path):
    options = SMALL | {"model": checkpoint_of("Llava"), "max_num_batched_tokens": 1, "max_num_seqs": 1}
    words = "-m", "tpu_mm", "warmup", *flags(options), f"--bundle-dir={tmp_path / 'bundle'}"
    command = [*on_tpu_vm("v6e", tmp_path), sys.executable, *words]
    plain = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    plain["PYTHONWARNINGS"] = "ignore:Transparent hugepages"  # JAX's advice about this machine's kernel
    refused = subprocess.run(command, env=plain, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr == f"tpu-mm: error: running on this machine's TPU {advice('tpu')}\n"
    told = subprocess.run(command, env=plain | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert "compiling graph" in told.stderr and "it answered an image request" in told.stdout, told.stderr
